#include "sum/arbiter.h"

#include <algorithm>

#include "common/text.h"

namespace bps {
namespace {

// How many ranks, or variants of them, a message spells out.
constexpr std::size_t kMostNamed = 4;
constexpr std::size_t kMostShown = 8;

}  // namespace

void Arbiter::on_describe(PeerId from, const Message& message) {
  const Header& header = message.header;
  Descriptor descriptor = Descriptor::decode(message.payload.text());
  auto entry = rounds_.find(header.key);
  const bool is_new = entry == rounds_.end();
  if (is_new) entry = rounds_.emplace(header.key, open_round(descriptor, from)).first;
  Round& round = entry->second;
  if (!round.awaited[from]) throw ProtocolError("a descriptor that its round does not wait for");
  round.awaited[from] = false;
  --round.missing;
  if (!header.has(kUnprompted)) {
    round.latest = from;
    if (!is_new) lateness_[from].total += Clock::now() - round.began;
    ++lateness_[from].rounds;
  } else if (!header.has(kObjection)) {
    round.stand_ins.push_back(from);
  }
  round.flags |= header.flags;
  if (!descriptor.counts.empty()) round.counts[from] = descriptor.counts;

  const auto variant =
      std::ranges::find(round.variants, header.signature, &AgreeingRanks::signature);
  if (variant == round.variants.end()) {
    round.variants.push_back({header.signature, header.flags, std::move(descriptor), {from}});
  } else {
    variant->ranks.push_back(from);
  }
  if (decide(header.key, round)) {
    rounds_.erase(entry);
  } else if (is_new) {
    for (const PeerId rank : joined(header.key)) invite(rank, header.key, round);
  }
}

Arbiter::Round Arbiter::open_round(const Descriptor& descriptor, PeerId from) const {
  const std::uint32_t workers = mesh_.membership().workers;
  const bool everyone = descriptor.members.empty();
  Round round{.began = Clock::now(),
              .members = descriptor.members,
              .awaited = std::vector(workers, everyone),
              .missing = everyone ? workers : 0};
  for (const PeerId rank : descriptor.members) {
    if (rank >= workers || round.awaited[rank]) throw ProtocolError("an impossible process set");
    round.awaited[rank] = true;
    ++round.missing;
  }
  if (!round.awaited[from]) throw ProtocolError("a descriptor for a process set of others");
  return round;
}

void Arbiter::cancel(PeerId from, const Key& key) {
  const auto entry = rounds_.find(key);
  if (entry == rounds_.end()) return;
  Round& round = entry->second;
  for (AgreeingRanks& variant : round.variants) {
    if (std::erase(variant.ranks, from) == 0) continue;
    round.awaited[from] = true;
    ++round.missing;
  }
  std::erase_if(round.variants, [](const AgreeingRanks& variant) { return variant.ranks.empty(); });
  if (round.variants.empty()) rounds_.erase(entry);
}

void Arbiter::on_join(PeerId rank, const Key& key) {
  joins_[rank] = key;
  for (const auto& [waiting, round] : rounds_) {
    if (in_one_epoch(waiting, key)) invite(rank, waiting, round);
  }
}

std::vector<PeerId> Arbiter::joined(const Key& key) const {
  std::vector<PeerId> ranks;
  for (const auto& [rank, join] : joins_) {
    if (in_one_epoch(join, key)) ranks.push_back(rank);
  }
  return ranks;
}

void Arbiter::invite(PeerId rank, const Key& key, const Round& round) {
  if (!round.awaited[rank] || round.is_join()) return;
  const AgreeingRanks& variant = round.variants.front();
  mesh_.send(rank, text_message({.kind = Kind::kInvite,
                                 .flags = variant.flags,
                                 .key = key,
                                 .signature = variant.signature},
                                variant.descriptor.encode()));
}

void Arbiter::on_leaving(PeerId rank) {
  leavers_.insert(rank);
  std::erase_if(rounds_, [this](const auto& entry) { return decide(entry.first, entry.second); });
}

void Arbiter::on_loss(PeerId rank) {
  for (auto entry = rounds_.begin(); entry != rounds_.end();) cancel(rank, Key(entry++->first));
  on_leaving(rank);
}

bool Arbiter::decide(const Key& key, const Round& round) {
  Header verdict{.kind = Kind::kVerdict, .key = key};
  std::string reason;
  if (round.missing > 0) {
    reason = blame_leavers(round.first().title, [&](PeerId rank) { return round.awaited[rank]; });
    if (reason.empty()) return false;
    verdict.code = Code::kPeerLost;
  } else if (round.variants.size() > 1 || (round.flags & kObjection) != 0) {
    reason = describe_variants(round);
    verdict.code = round.variants.size() > 1 ? Code::kMismatch : Code::kInvalid;
    verdict.flags = round.flags & kNewEpoch;
  } else {
    approve(key, round);
    return true;
  }
  const Message message = text_message(verdict, std::move(reason));
  for (const AgreeingRanks& variant : round.variants) {
    for (const PeerId rank : variant.ranks) mesh_.send(rank, message);
  }
  return true;
}

// Sends the good verdict. It carries what only the home knows, which saves those ops an exchange of
// their own.
void Arbiter::approve(const Key& key, const Round& round) {
  const Header verdict{.kind = Kind::kVerdict, .key = key, .position = round.latest + 1};
  const AgreeingRanks& variant = round.variants.front();
  if (round.counts.empty() && !round.is_join()) {
    for (const PeerId rank : variant.ranks) mesh_.send(rank, {.header = verdict});
    return;
  }
  std::vector<PeerId> members = round.members;
  if (members.empty()) {
    members = variant.ranks;
    std::ranges::sort(members);
  }
  const auto counts_for = [&](std::size_t taker) {
    std::vector<std::int64_t> counts;
    for (const PeerId giver : members) {
      const auto given = round.counts.find(giver);
      if (given == round.counts.end() || taker >= given->second.size()) {
        throw ProtocolError("a descriptor that lacks its counts");
      }
      counts.push_back(given->second[taker]);
    }
    return text_message(verdict, encode_counts(counts));
  };
  Message message = round.is_join()
                        ? text_message(verdict, encode_counts(outcome_of_join(round, members)))
                        : counts_for(0);
  for (std::size_t taker = 0; taker < members.size(); ++taker) {
    if (variant.descriptor.outline.collective == Collective::kAlltoall) message = counts_for(taker);
    mesh_.send(members[taker], message);
  }
}

std::vector<std::int64_t> Arbiter::outcome_of_join(const Round& round,
                                                   const std::vector<PeerId>& members) {
  bool is_uneven = false;
  bool all_can_catch_up = true;
  for (const PeerId rank : members) {
    const auto given = round.counts.find(rank);
    if (given == round.counts.end() || given->second.size() != 2) {
      throw ProtocolError("a join that lacks its counts");
    }
    is_uneven = is_uneven || given->second[0] != round.counts.begin()->second.front();
    all_can_catch_up = all_can_catch_up && given->second[1] != 0;
  }
  return {std::ranges::find(members, round.latest) - members.begin(), is_uneven ? 1 : 0,
          all_can_catch_up ? 1 : 0};
}

void Arbiter::tick(Clock::time_point now) {
  for (const auto& [key, round] : rounds_) {
    const Deadline deadline(round.first().timeout_ms, mesh_.membership());
    // Never times a join out. The ranks that wait in it do that, since they know who is at work.
    if (now - round.began < deadline.timeout || round.is_join()) continue;
    mesh_.abort(
        {Code::kTimeout, cat(round.first().title, " waited ", in_seconds(deadline.timeout), " for ",
                             name_all(round.missing_ranks()),
                             ". Every rank must make the same calls; if one is only slow, raise ",
                             deadline.setting)});
    return;
  }
}

std::vector<PeerId> Arbiter::Round::missing_ranks() const {
  std::vector<PeerId> ranks;
  for (PeerId rank = 0; rank < awaited.size(); ++rank) {
    if (awaited[rank]) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<OpenRound> Arbiter::oldest_rounds(Clock::time_point now) const {
  std::multimap<Clock::time_point, Key> by_age;
  for (const auto& [key, round] : rounds_) {
    if (now - round.began >= kLongWait && !round.is_join()) by_age.emplace(round.began, key);
  }
  std::vector<OpenRound> oldest;
  for (const auto& [began, key] : by_age) {
    if (oldest.size() == kMostShown) break;
    const Round& round = rounds_.at(key);
    oldest.push_back({key_text(key), round.first().title,
                      std::chrono::duration<double>(now - began).count(), round.missing_ranks()});
  }
  return oldest;
}

std::string Arbiter::left_without(const std::string& title,
                                  const std::vector<PeerId>& missing) const {
  for (const PeerId rank : missing) {
    if (!mesh_.loss(rank).empty()) return cat(title, " cannot complete: ", mesh_.loss(rank));
  }
  return cat(title, " cannot complete: ", name_all(missing),
             " left the job without submitting it. Every rank must make the same calls, and take "
             "the same number of steps or call join()");
}

std::string Arbiter::name_all(const std::vector<PeerId>& ranks) const {
  if (ranks.size() > kMostNamed) return list_ranks(ranks);
  std::string text;
  for (const PeerId rank : ranks) text += cat(text.empty() ? "" : " and ", mesh_.label(rank));
  return text;
}

std::string Arbiter::describe_variants(const Round& round) {
  // Sorts the variants, so that every run gives the same text whoever arrived first.
  std::vector<AgreeingRanks> variants = round.variants;
  for (AgreeingRanks& variant : variants) {
    for (const PeerId rank : round.stand_ins) {
      if (variant.ranks.size() > 1) std::erase(variant.ranks, rank);
    }
  }
  std::ranges::sort(variants, {},
                    [](const AgreeingRanks& variant) { return std::ranges::min(variant.ranks); });
  std::string text = cat(variants.size() > 1 ? "Mismatched calls for " : "",
                         variants.front().descriptor.title, ": ");
  for (std::size_t index = 0; index < std::min(variants.size(), kMostNamed); ++index) {
    text += cat(index == 0 ? "" : "; ", list_ranks(variants[index].ranks), " ",
                variants[index].descriptor.action);
  }
  if (variants.size() > kMostNamed)
    text += cat("; and ", variants.size() - kMostNamed, " more variants");
  if ((round.flags & kObjection) == 0) text += ". Every rank must make the same call";
  return text;
}

}  // namespace bps
