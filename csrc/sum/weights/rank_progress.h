#pragma once

#include <map>
#include <vector>

#include "transport/mesh.h"
#include "wire/asynchronous.h"

namespace bps {

// What a server knows of the members of each process set, in asynchronous mode.
class RankProgress {
 public:
  explicit RankProgress(const Mesh& mesh) : mesh_(mesh) {}

  void on_milestone(PeerId from, const Message& message);

  // Those that are still in the job, in order. Throws ProtocolError if `asker` is none of the set.
  std::vector<PeerId> present(std::uint32_t process_set, PeerId asker) const;
  // Whether `rank` is in an op that may be waiting for `other`, which then must not wait for it.
  // That ends by itself with the other's own milestone, so no news of a verdict can come too late.
  bool waits_for(PeerId rank, PeerId other) const;

 private:
  struct Set {
    std::vector<PeerId> members;
    std::map<PeerId, Milestone> milestones;  // of all members
  };

  const Mesh& mesh_;
  std::map<std::uint32_t, Set> sets_;
};

}  // namespace bps
