#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/buffer.h"
#include "common/status.h"
#include "wire/descriptor.h"
#include "wire/types.h"

namespace bps {

inline constexpr std::size_t kMaxNameBytes = 1024;
inline constexpr std::size_t kMaxDimensions = 64;

struct Outcome {
  Status status;
  Buffer output;
  std::vector<std::int64_t> shape;
  // The rows that came from each member, or that each took from a reducescatter. Of a join, the
  // member that came last.
  std::vector<std::int64_t> counts;
};

// One tensor's exchange, as a caller asks for it. Every framework enters the engine through this.
struct Request {
  std::string name;    // pairs it with the other ranks', round by round
  std::string label;   // only for messages
  std::string detail;  // whatever else the ranks must agree on, in words
  Collective collective = Collective::kAllreduce;
  Operation operation = Operation::kSum;
  double prescale = 1;
  double postscale = 1;
  Codec codec;
  PeerId root = 0;
  std::int32_t process_set = 0;
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;
  // The rows for each member, in an alltoall or a reducescatter. Empty shares them out evenly.
  std::vector<std::int64_t> splits;
  std::int32_t priority = 0;  // lower goes first
  // Unless it is 0, it takes the place of BYTEPS_TIMEOUT. The home goes by that of the rank that
  // comes first, and each rank also keeps to its own.
  std::uint32_t timeout_ms = 0;
  // For an allgather that stands for a sum: a rank that has joined gives it no rows.
  bool allows_absent = false;
  // For a join: this rank has a model that it could afterwards bring level with the others'.
  bool can_catch_up = false;
  // The binding reports a failure with Horovod's classes and words. The engine ignores it.
  bool for_horovod = false;
  // A variable will keep the result as its storage, so the engine allocates it outside the pool.
  bool is_long_lived = false;

  // Set if its siblings depend on it: then a mismatch fails them all and restarts the rounds.
  bool has_siblings = false;
  // The run of a graph that it belongs to. Such an op must not overlap with its name's last round.
  std::optional<std::int64_t> step;
  // The function that its name was made from, if any. The ranks must be in the same run of it.
  std::string function;
  // Set if its caller cannot see a SIGINT while it waits: one then ends a long wait, and the job.
  bool interruptible = false;
  // What a thread that waits for it waits on, unless it is a framework's op. Only ever compared.
  const void* event = nullptr;
  // If not ok, why this rank cannot take part. All ranks then fail, and this one with that code.
  Status objection;

  // Both are on loan until `done`. If the collective keeps the shape they may be the same memory;
  // otherwise they must not overlap. Without an output the engine allocates one. It also does so if
  // the number of rows, which the other ranks decide, turns out not to fit the output.
  const std::byte* input = nullptr;
  Buffer output;

  // Called exactly once, on any thread, when nothing reads the input any more. It must not block.
  std::function<void(Outcome&&)> done;

  bool is_solo() const { return traits(collective).is_solo; }
  bool uses_servers() const { return traits(collective).uses_servers; }
  bool keeps_shape() const { return traits(collective).keeps_shape; }
  bool reduces() const { return traits(collective).reduces; }
  bool needs_counts() const { return traits(collective).needs_counts; }
  // In the whole tensor; from axis 1 on, in one row.
  std::size_t elements(std::size_t from_axis = 0) const;
  std::size_t bytes() const { return elements() * info(dtype).bytes; }
  // The rows for each of so many members.
  std::vector<std::int64_t> blocks(std::size_t members) const;

  // Why these ranks cannot run it.
  Status fault(std::span<const PeerId> members) const;
  std::string title() const;
  Descriptor describe(std::size_t members) const;
};

// Gives the first members one more if the rows do not divide.
std::vector<std::int64_t> share_out(std::size_t rows, std::size_t members);

}  // namespace bps
