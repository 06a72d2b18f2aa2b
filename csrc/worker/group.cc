#include "worker/group.h"

#include <algorithm>

#include "common/text.h"
#include "wire/descriptor.h"

namespace bps {
namespace {

constexpr std::int32_t kUnknownSet = -3;  // Horovod's answer

}  // namespace

Group::Group(std::uint32_t serial, std::vector<PeerId> members, const Layout& layout,
             const Membership& job)
    : serial(serial),
      members(std::move(members)),
      position(static_cast<std::size_t>(std::ranges::find(this->members, job.self.id) -
                                        this->members.begin())),
      placement(layout.placement),
      weight_servers(layout.weight_servers),
      tree(layout.nodes, job.self.id, job.workers) {
  const auto in_tree = [this](PeerId rank) { return tree.has(rank); };
  if (position == this->members.size() || tree.size() != this->members.size() ||
      !std::ranges::all_of(this->members, in_tree)) {
    throw Error(Code::kInvalid, "the nodes must list every member once");
  }
  if (serial != 0 && tree.size() > kMaxListedRanks) {
    throw Error(Code::kInvalid, cat("a process set has at most ", kMaxListedRanks, " ranks"));
  }
  for (const Share& share : placement.shares()) {
    if (share.shard >= job.peers.size() || (share.shard < job.workers && !in_tree(share.shard))) {
      throw Error(Code::kInvalid, "a shard is neither a member nor a server");
    }
  }
  const auto is_server = [&](const Share& share) {
    return share.shard >= job.workers && share.shard < job.peers.size();
  };
  if (weight_servers && !std::ranges::all_of(weight_servers->shares(), is_server)) {
    throw Error(Code::kInvalid, "only servers can hold weights");
  }
}

void Directory::add(std::int32_t id, std::size_t size, std::shared_ptr<Group> group) {
  const std::scoped_lock lock(mutex_);
  entries_[id] = {size, std::move(group)};
}

void Directory::remove(std::int32_t id) {
  const std::scoped_lock lock(mutex_);
  entries_.erase(id);
}

std::shared_ptr<Group> Directory::group(std::int32_t id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) {
    throw Error(Code::kInvalid,
                "the process set is not registered; give it to init() or "
                "add_process_set() on every rank");
  }
  if (!found->second.group) {
    throw Error(Code::kInvalid, cat("rank ", place_[0], " is not a member of process set ", id,
                                    "; only members call its collectives (see included())"));
  }
  return found->second.group;
}

std::vector<std::shared_ptr<Group>> Directory::groups() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Group>> all;
  for (const auto& [id, entry] : entries_) {
    if (entry.group) all.push_back(entry.group);
  }
  return all;
}

void Directory::set_place(std::int32_t rank, std::int32_t local_rank, std::int32_t local_size) {
  const std::scoped_lock lock(mutex_);
  place_ = {rank, local_rank, local_size};
}

std::int32_t Directory::answer(Query query, std::int32_t id) const {
  const std::scoped_lock lock(mutex_);
  if (query == Query::kRank || query == Query::kLocalRank || query == Query::kLocalSize) {
    return place_[static_cast<std::size_t>(query)];
  }
  const auto found = entries_.find(id);
  if (found == entries_.end()) return kUnknownSet;
  const auto& [size, group] = found->second;
  return static_cast<std::int32_t>(query == Query::kSize ? size : std::size_t{group != nullptr});
}

}  // namespace bps
