#include "sum/arbiter.h"

#include <algorithm>

#include "common/text.h"

namespace bps {
namespace {

// How many ranks, or camps of them, a message spells out.
constexpr std::size_t kMostNamed = 4;

}  // namespace

void Arbiter::on_describe(PeerId from, const Message& message) {
  const Header& header = message.header;
  const Descriptor descriptor = Descriptor::decode(message.payload.text());
  const auto [entry, is_new] = rounds_.try_emplace(header.key);
  Round& round = entry->second;
  if (is_new) {
    round.began = Clock::now();
    round.present.resize(mesh_.membership().workers);
  }
  if (round.present[from]) throw ProtocolError("two descriptors for one round");
  round.present[from] = true;
  ++round.arrived;
  round.flags |= header.flags;

  const auto camp = std::ranges::find(round.camps, header.signature, &Camp::signature);
  if (camp == round.camps.end()) {
    round.camps.push_back({header.signature, descriptor, {from}});
  } else {
    camp->ranks.push_back(from);
  }
  if (decide(header.key, round)) rounds_.erase(entry);
}

void Arbiter::cancel(PeerId from, const Key& key) {
  const auto entry = rounds_.find(key);
  if (entry == rounds_.end() || !entry->second.present[from]) return;
  Round& round = entry->second;
  round.present[from] = false;
  for (Camp& camp : round.camps) std::erase(camp.ranks, from);
  std::erase_if(round.camps, [](const Camp& camp) { return camp.ranks.empty(); });
  if (--round.arrived == 0) rounds_.erase(entry);
}

void Arbiter::on_leaving(PeerId rank) {
  leavers_.insert(rank);
  std::erase_if(rounds_, [this](const auto& entry) { return decide(entry.first, entry.second); });
}

bool Arbiter::decide(const Key& key, const Round& round) {
  Header verdict{.kind = Kind::kVerdict, .key = key};
  std::string reason;
  if (round.arrived < round.present.size()) {
    reason = blame_leavers(round.title(), [&](PeerId rank) { return !round.present[rank]; });
    if (reason.empty()) return false;
    verdict.code = Code::kPeerLost;
  } else if (round.camps.size() > 1 || (round.flags & kObjection) != 0) {
    reason = describe_camps(round);
    verdict.code = round.camps.size() > 1 ? Code::kMismatch : Code::kInvalid;
    verdict.flags = round.flags & kNewEpoch;
  }
  const Message message =
      reason.empty() ? Message{.header = verdict} : text_message(verdict, std::move(reason));
  for (const Camp& camp : round.camps) {
    for (const PeerId rank : camp.ranks) mesh_.send(rank, message);
  }
  return true;
}

void Arbiter::tick(Clock::time_point now) {
  const Milliseconds timeout = mesh_.membership().timeout;
  for (const auto& [key, round] : rounds_) {
    if (now - round.began < timeout) continue;
    std::vector<PeerId> missing;
    for (PeerId rank = 0; rank < round.present.size(); ++rank) {
      if (!round.present[rank]) missing.push_back(rank);
    }
    mesh_.abort({Code::kTimeout,
                 cat(round.title(), " waited ", in_seconds(timeout), " for ", name_all(missing),
                     ". Every rank must make the same calls; if one is only slow, raise "
                     "BYTEPS_TIMEOUT")});
    return;
  }
}

std::string Arbiter::left_without(const std::string& title,
                                  const std::vector<PeerId>& missing) const {
  return cat(title, " cannot complete: ", name_all(missing),
             " left the job without submitting it. Every rank must make the same calls, and take "
             "the same number of steps");
}

std::string Arbiter::name_all(const std::vector<PeerId>& ranks) const {
  if (ranks.size() > kMostNamed) return list_ranks(ranks);
  std::string text;
  for (const PeerId rank : ranks) text += cat(text.empty() ? "" : " and ", mesh_.label(rank));
  return text;
}

std::string Arbiter::describe_camps(const Round& round) {
  // Every run should give the same text, whoever arrived first.
  std::vector<Camp> camps = round.camps;
  std::ranges::sort(camps, {}, [](const Camp& camp) { return std::ranges::min(camp.ranks); });
  std::string text =
      cat(camps.size() > 1 ? "Mismatched calls for " : "", camps.front().descriptor.title, ": ");
  for (std::size_t index = 0; index < std::min(camps.size(), kMostNamed); ++index) {
    text += cat(index == 0 ? "" : "; ", list_ranks(camps[index].ranks), " ",
                camps[index].descriptor.action);
  }
  if (camps.size() > kMostNamed) text += cat("; and ", camps.size() - kMostNamed, " more variants");
  if ((round.flags & kObjection) == 0) text += ". Every rank must make the same call";
  return text;
}

}  // namespace bps
