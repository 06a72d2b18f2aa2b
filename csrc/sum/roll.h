#pragma once

#include <map>
#include <vector>

#include "transport/mesh.h"

namespace bps {

// How many synchronous ops of a process set a rank has begun: its epoch, and the count in that. A
// rank that is further than another waits for it there, so the other must not wait in turn.
using Milestone = std::pair<std::uint32_t, std::uint64_t>;

// What a server knows of the members of each process set, in asynchronous mode.
class Roll {
 public:
  explicit Roll(const Mesh& mesh) : mesh_(mesh) {}

  void on_milestone(PeerId from, const Message& message);

  // Those that are still in the job, in order. Throws ProtocolError if `asker` is none of the set.
  std::vector<PeerId> present(std::uint32_t process_set, PeerId asker) const;
  Milestone milestone(std::uint32_t process_set, PeerId rank) const;

 private:
  struct Set {
    std::vector<PeerId> members;
    std::map<PeerId, Milestone> milestones;
  };

  const Mesh& mesh_;
  std::map<std::uint32_t, Set> sets_;
};

}  // namespace bps
