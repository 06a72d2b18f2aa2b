#include "sum/weights/store.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/text.h"
#include "sum/kernels/kernel.h"

namespace bps {
namespace {

constexpr std::uint64_t kSettled = ~std::uint64_t{0};  // as a number of updates

}  // namespace

void Store::on_push(PeerId from, Message&& message) {
  const Header& header = message.header;
  const PieceKey key{header.key.process_set, header.key.name, header.signature, header.piece};
  if (header.solo == SoloAction::kFetch) throw ProtocolError("a fetch from a server");
  const bool settles = header.solo == SoloAction::kSettle;
  const bool seeds = header.solo == SoloAction::kSeed;
  progress_.present(key.process_set, from);
  const auto [entry, is_new] = pieces_.try_emplace(key);
  Weights& weights = entry->second;
  if (is_new) weights.bytes.resize(header.piece_bytes);
  if (weights.bytes.size() != header.piece_bytes) {
    throw ProtocolError("a piece that does not fit its weights");
  }
  Held push{{header,
             {{.present = true,
               .takes_result = header.has(kTakesResult) && !seeds,
               .from = from,
               .ticket = header.ticket,
               .payload = std::move(message.payload),
               .reply_to = std::move(message.reply_to)}}}};
  Buffer& payload = push.slot.parts.front().payload;
  if (seeds) return seed(weights, push, is_new);

  weights.seeder.reset();
  weights.last_push = Clock::now();
  const std::optional<std::uint64_t> lead = mesh_.membership().max_staleness;
  if (settles) {
    push.needs = weights.updates[from] = kSettled;
  } else if (lead) {
    const std::uint64_t number = ++weights.updates[from];
    push.needs = number - std::min(number, *lead);
    if (!payload.owner) payload = mesh_.pool().copy(payload);
  } else {
    return apply(weights, {&push, 1});
  }
  weights.held.push_back(std::move(push));
  release(key);
}

// Stores the initial value. If a seeder is lost half-way, its pieces and its successor's may come
// in either order, and the successor's win.
void Store::seed(Weights& weights, const Held& push, bool is_new) {
  const std::optional<PeerId> earlier = weights.seeder;
  if (is_new || (earlier && (!mesh_.is_open(*earlier) || push.rank() > *earlier))) {
    std::memcpy(weights.bytes.data(), push.slot.parts.front().payload.data, weights.bytes.size());
    weights.seeder = push.rank();
  }
  push.slot.answer(mesh_, {});
}

Store::UpdateCounts Store::update_counts(const PieceKey& key, const Weights& weights) const {
  UpdateCounts ranks;
  for (const PeerId rank : progress_.present(key.process_set, weights.held.front().rank())) {
    const auto known = weights.updates.find(rank);
    ranks.emplace_back(known == weights.updates.end() ? 0 : known->second, rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

std::optional<PeerId> Store::rank_to_wait_for(const Held& push, const UpdateCounts& ranks) const {
  for (const auto& [updates, rank] : ranks) {
    if (updates >= push.needs) break;
    if (push.needs == kSettled || !progress_.waits_for(rank, push.rank())) return rank;
  }
  return std::nullopt;
}

void Store::release(PieceKey key) {
  Weights& weights = pieces_.at(key);
  const UpdateCounts ranks = update_counts(key, weights);
  std::erase_if(weights.held, [this](const Held& each) { return !mesh_.is_open(each.rank()); });
  std::vector<Held> due;
  for (Held& push : std::exchange(weights.held, {})) {
    (rank_to_wait_for(push, ranks) ? weights.held : due).push_back(std::move(push));
  }
  // A rank that was passed while it waited need not make up for that. Its last update may only be
  // on its way, so that one is not written off.
  for (const Held& push : due) {
    for (const auto& [updates, rank] : ranks) {
      if (updates >= push.needs) break;
      weights.updates[rank] = std::max(weights.updates[rank], push.needs - 1);
    }
  }
  apply(weights, due);
  if (!weights.held.empty()) {
    blocked_.insert(key);
    return;
  }
  blocked_.erase(key);
  if (ranks.empty() || ranks.front().first == kSettled) pieces_.erase(key);
}

// Adds all the pushes before it answers any, so that no answer shows a greater lead than is
// allowed.
void Store::apply(Weights& weights, std::span<const Held> pushes) {
  std::byte* const sums = weights.bytes.data();
  const std::size_t size = weights.bytes.size();
  for (const Held& push : pushes) {
    const Buffer& change = push.slot.parts.front().payload;
    const std::array<const std::byte*, 2> sources{sums, change.data};
    if (!change.empty()) sum({push.slot.header.dtype, size, sources.data(), 2, &sums, 1, 1});
  }
  Buffer carried;
  for (const Held& push : pushes) {
    const Contribution& part = push.slot.parts.front();
    if (!part.reply_to.empty()) {
      std::memcpy(part.reply_to.data, sums, size);
    } else if (carried.empty()) {
      carried = mesh_.pool().copy({sums, size});
    }
    push.slot.answer(mesh_, carried);
  }
}

void Store::review() {
  for (const PieceKey& key : std::exchange(blocked_, {})) release(key);
}

// Times a held push out, counting from the piece's last push: a wait may rightly be long while the
// slow rank still makes updates.
void Store::tick(Clock::time_point now) {
  const Milliseconds timeout = mesh_.membership().timeout;
  for (const PieceKey& key : blocked_) {
    const Weights& weights = pieces_.at(key);
    if (now - weights.last_push < timeout) continue;
    const Held& first = weights.held.front();
    const std::optional<PeerId> late = rank_to_wait_for(first, update_counts(key, weights));
    if (!late) continue;
    const char* const remedy = first.needs == kSettled
                                   ? " to settle its weights too; if that is only slow"
                                   : " to catch up (see BYTEPS_MAX_STALENESS); if it is only slow";
    mesh_.abort(
        {Code::kTimeout, cat("rank ", first.rank(), " waited ", in_seconds(timeout), " for ",
                             mesh_.label(*late), remedy, ", raise BYTEPS_TIMEOUT")});
    return;
  }
}

void Store::clear() {
  blocked_.clear();
  pieces_.clear();
}

}  // namespace bps
