#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/buffer.h"
#include "common/status.h"
#include "wire/descriptor.h"
#include "wire/types.h"

namespace bps {

inline constexpr std::size_t kMaxNameBytes = 1024;
inline constexpr std::size_t kMaxDimensions = 64;

enum class Collective : std::uint8_t { kSum, kAverage, kBroadcast };

// One tensor's exchange, as a caller asks for it.
struct Request {
  std::string name;    // pairs it with the other ranks', round by round
  std::string label;   // only for messages
  std::string detail;  // whatever else the ranks must agree on, in words
  Collective collective = Collective::kSum;
  PeerId root = 0;
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;
  std::int32_t priority = 0;  // lower goes first

  // Set if its siblings depend on it: then a mismatch fails them all and restarts the rounds.
  bool has_siblings = false;
  // The run of a graph that it belongs to. Such an op must not overlap with its name's last round.
  std::optional<std::int64_t> step;
  // The function that its name was made from, if any. The ranks must be in the same run of it.
  std::string function;
  // If not empty, why this rank cannot take part. All ranks then fail with it.
  std::string objection;

  // Both are on loan until `done`. They may be the same memory, but not overlap in part.
  const std::byte* input = nullptr;
  Buffer output;

  // Called exactly once, on any thread, when nothing reads the input any more. It must not block.
  std::function<void(const Status&)> done;

  // Why a job of `workers` ranks cannot run it, or nothing.
  std::string fault(std::uint32_t workers) const;
  std::string title() const;
  Descriptor describe() const;
};

}  // namespace bps
