#include "sum/roll.h"

#include <algorithm>
#include <numeric>

#include "wire/descriptor.h"

namespace bps {

void Roll::on_milestone(PeerId from, const Message& message) {
  const Key& key = message.header.key;
  Set& set = sets_[key.process_set];
  set.milestones[from] = {key.epoch, key.round};
  if (!set.members.empty()) return;
  const std::uint32_t workers = mesh_.membership().workers;
  for (const std::int64_t rank : decode_counts(message.payload.text())) {
    if (rank >= workers) throw ProtocolError("an impossible process set");
    set.members.push_back(static_cast<PeerId>(rank));
  }
  if (!set.members.empty()) return;
  set.members.resize(workers);
  std::iota(set.members.begin(), set.members.end(), PeerId{0});
}

std::vector<PeerId> Roll::present(std::uint32_t process_set, PeerId asker) const {
  const auto set = sets_.find(process_set);
  if (set == sets_.end() || std::ranges::count(set->second.members, asker) == 0) {
    throw ProtocolError("a request for a process set of others");
  }
  std::vector<PeerId> ranks = set->second.members;
  std::erase_if(ranks, [this](PeerId rank) { return !mesh_.is_open(rank); });
  return ranks;
}

Milestone Roll::milestone(std::uint32_t process_set, PeerId rank) const {
  const auto& milestones = sets_.at(process_set).milestones;
  const auto found = milestones.find(rank);
  return found == milestones.end() ? Milestone{} : found->second;
}

}  // namespace bps
