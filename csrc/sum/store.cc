#include "sum/store.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/text.h"
#include "sum/kernel.h"

namespace bps {
namespace {

constexpr Milestone kSettled{~std::uint32_t{0}, ~std::uint64_t{0}};

}  // namespace

void Store::on_push(PeerId from, Message&& message) {
  const Header& header = message.header;
  const PieceKey key{header.key.process_set, header.key.name, header.signature, header.piece};
  const bool settles = message.payload.empty();
  const bool seeds = !settles && header.reduction == Reduction::kCopy;
  roll_.present(key.process_set, from);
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
  if (seeds) {
    // A seed from a rank that was given up for lost may come after its successor's.
    if (is_new) std::memcpy(weights.bytes.data(), payload.data, payload.size);
    return push.slot.answer(mesh_, {});
  }

  weights.last_push = Clock::now();
  if (!settles && !mesh_.membership().max_staleness) return apply(weights, {&push, 1});
  const Milestone milestone = settles ? kSettled : roll_.milestone(key.process_set, from);
  Progress& progress = weights.progress[from];
  progress = {milestone, progress.first == milestone ? progress.second + 1 : 1};
  push.progress = progress;
  if (!settles && !payload.owner) payload = mesh_.pool().copy(payload);
  weights.held.push_back(std::move(push));
  release(key);
}

std::pair<Store::Progress, PeerId> Store::slowest(const PieceKey& key,
                                                  const Weights& weights) const {
  const PeerId asker = weights.held.front().rank();
  std::pair least{Progress{kSettled, 0}, asker};
  for (const PeerId rank : roll_.present(key.process_set, asker)) {
    Progress progress{roll_.milestone(key.process_set, rank), 0};
    if (const auto known = weights.progress.find(rank); known != weights.progress.end()) {
      progress = std::max(progress, known->second);
    }
    least = std::min(least, {progress, rank});
  }
  return least;
}

void Store::release(PieceKey key) {
  Weights& weights = pieces_.at(key);
  const Progress least = slowest(key, weights).first;
  const std::uint64_t lead = mesh_.membership().max_staleness.value_or(0);
  std::erase_if(weights.held, [this](const Held& each) { return !mesh_.is_open(each.rank()); });
  const auto must_wait = [&](const Held& each) {
    const auto& [milestone, updates] = each.progress;
    if (milestone == kSettled) return least.first != kSettled;
    return updates > lead && least < Progress{milestone, updates - lead};
  };
  const auto due = std::ranges::stable_partition(weights.held, must_wait);
  apply(weights, due);
  weights.held.erase(due.begin(), due.end());
  if (!weights.held.empty()) {
    blocked_.insert(key);
    return;
  }
  blocked_.erase(key);
  if (least.first == kSettled) pieces_.erase(key);
}

// All are added before any is answered, so that no answer shows a greater lead than is allowed.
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

// A wait may rightly be long while the slow rank still makes updates.
void Store::tick(Clock::time_point now) {
  const Milliseconds timeout = mesh_.membership().timeout;
  for (const PieceKey& key : blocked_) {
    const Weights& weights = pieces_.at(key);
    if (now - weights.last_push < timeout) continue;
    const Held& first = weights.held.front();
    const char* const remedy = first.progress.first == kSettled
                                   ? " to settle its weights too; if that is only slow"
                                   : " to catch up (see BYTEPS_MAX_STALENESS); if it is only slow";
    mesh_.abort({Code::kTimeout,
                 cat("rank ", first.rank(), " waited ", in_seconds(timeout), " for ",
                     mesh_.label(slowest(key, weights).second), remedy, ", raise BYTEPS_TIMEOUT")});
    return;
  }
}

void Store::clear() {
  blocked_.clear();
  pieces_.clear();
}

}  // namespace bps
