#include "sum/roll.h"

#include <algorithm>
#include <numeric>

#include "wire/descriptor.h"

namespace bps {
namespace {

std::vector<PeerId> members_in(const Message& message, std::uint32_t workers) {
  std::vector<PeerId> members;
  for (const std::int64_t rank : decode_counts(message.payload.text())) {
    if (std::cmp_greater_equal(rank, workers)) throw ProtocolError("an impossible process set");
    members.push_back(static_cast<PeerId>(rank));
  }
  if (!members.empty()) return members;
  members.resize(workers);
  std::iota(members.begin(), members.end(), PeerId{0});
  return members;
}

}  // namespace

void Roll::on_milestone(PeerId from, const Message& message) {
  const Header& header = message.header;
  Set& set = sets_[header.key.process_set];
  if (set.members.empty()) {
    set.members = members_in(message, mesh_.membership().workers);
    for (const PeerId rank : set.members) set.milestones[rank] = {};
  }
  const auto own = set.milestones.find(from);
  if (own == set.milestones.end()) throw ProtocolError("a milestone in a process set of others");
  own->second = {{header.key.epoch, header.key.round}, header.signature};
}

std::vector<PeerId> Roll::present(std::uint32_t process_set, PeerId asker) const {
  const auto set = sets_.find(process_set);
  if (set == sets_.end() || !set->second.milestones.contains(asker)) {
    throw ProtocolError("a request for a process set of others");
  }
  std::vector<PeerId> ranks = set->second.members;
  std::erase_if(ranks, [this](PeerId rank) { return !mesh_.is_open(rank); });
  return ranks;
}

bool Roll::waits_for(PeerId rank, PeerId other) const {
  const auto is_here = [this](PeerId member) { return mesh_.is_open(member); };
  return std::ranges::any_of(sets_, [&](const auto& entry) {
    const Set& set = entry.second;
    const auto own = set.milestones.find(rank);
    if (own == set.milestones.end()) return false;
    const auto is_awaited = [&](PeerId member) {
      const Milestone& theirs = set.milestones.at(member);
      // Once a member has gone, synchronous ops fail instead of waiting.
      return (own->second.settlements > theirs.settlements && is_here(member)) ||
             (own->second.synchronous > theirs.synchronous &&
              std::ranges::all_of(set.members, is_here));
    };
    // In a set without `other`, the member that is awaited may be waiting for it in turn.
    return set.milestones.contains(other) ? is_awaited(other)
                                          : std::ranges::any_of(set.members, is_awaited);
  });
}

}  // namespace bps
