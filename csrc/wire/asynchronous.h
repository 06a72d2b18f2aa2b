#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "wire/types.h"

// The payloads of the messages that only asynchronous mode sends. decode() throws ProtocolError.
namespace bps {

// How many of the ops that wait for all members of a process set a rank has begun.
struct Milestone {
  std::pair<std::uint32_t, std::uint64_t> synchronous;  // its epoch, and the count in that
  std::uint64_t settlements = 0;

  bool operator==(const Milestone&) const = default;
};

struct MilestoneReport {
  Milestone milestone;
  std::vector<PeerId> members;  // only in a rank's first report, and never for the whole job

  std::string encode() const;
  static MilestoneReport decode(std::string_view bytes);
};

// A worker is out of the job.
struct LossReport {
  PeerId worker = 0;
  std::string reason;

  std::string encode() const;
  static LossReport decode(std::string_view bytes);
};

}  // namespace bps
