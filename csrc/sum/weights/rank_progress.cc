#include "sum/weights/rank_progress.h"

#include <algorithm>
#include <numeric>

namespace bps {
namespace {

// An empty list stands for the whole job.
std::vector<PeerId> checked_members(std::vector<PeerId> members, std::uint32_t workers) {
  for (const PeerId rank : members) {
    if (rank >= workers) throw ProtocolError("an impossible process set");
  }
  if (!members.empty()) return members;
  members.resize(workers);
  std::iota(members.begin(), members.end(), PeerId{0});
  return members;
}

}  // namespace

void RankProgress::on_milestone(PeerId from, const Message& message) {
  MilestoneReport report = MilestoneReport::decode(message.payload.text());
  Set& set = sets_[message.header.key.process_set];
  if (set.members.empty()) {
    set.members = checked_members(std::move(report.members), mesh_.membership().workers);
    for (const PeerId rank : set.members) set.milestones[rank] = {};
  }
  const auto own = set.milestones.find(from);
  if (own == set.milestones.end()) throw ProtocolError("a milestone in a process set of others");
  own->second = report.milestone;
}

std::vector<PeerId> RankProgress::present(std::uint32_t process_set, PeerId asker) const {
  const auto set = sets_.find(process_set);
  if (set == sets_.end() || !set->second.milestones.contains(asker)) {
    throw ProtocolError("a request for a process set of others");
  }
  std::vector<PeerId> ranks = set->second.members;
  std::erase_if(ranks, [this](PeerId rank) { return !mesh_.is_open(rank); });
  return ranks;
}

bool RankProgress::waits_for(PeerId rank, PeerId other) const {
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
