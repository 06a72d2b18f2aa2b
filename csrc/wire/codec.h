#pragma once

#include <cstdint>
#include <string>

namespace bps {

// A compressed tensor is cut into partitions of this many values, whatever the job's shape.
inline constexpr std::size_t kPartitionValues = std::size_t{1} << 16U;

enum class Scheme : std::uint8_t {
  kNone,
  kWhole,  // for a tensor that is too small to compress, but needs the momentum
  kOneBit,
  kTopK,
  kRandomK,
  kDithering,
};

// What is remembered of a compressed tensor from one exchange to the next.
enum class MemoryPart : std::uint8_t {
  kNone,
  kTurns,  // for each partition, the 64-bit count of its exchanges, which seeds the random choices
  kVelocity,
  kNodeFeedback,
  kShardFeedback,
};

// How float32 values are compressed between a node and a global shard. It travels as it lies.
struct Codec {
  enum Option : std::uint8_t {
    kFeedback = 1U << 0U,  // what an encoding loses is added to the next
    kScaled = 1U << 1U,    // kOneBit: by the mean magnitude, instead of 1
    kNatural = 1U << 2U,   // kDithering: the levels are powers of two
    kL2 = 1U << 3U,        // kDithering: relative to the L2 norm, instead of the largest magnitude
    kWrites = 1U << 4U,    // with a `part`: it is replaced, instead of read
  };

  Scheme scheme = Scheme::kNone;
  std::uint8_t options = 0;
  // If set, the op sums nothing. It takes a tensor's route to read or write this part.
  MemoryPart part = MemoryPart::kNone;
  std::uint8_t unused = 0;
  float momentum = 0;
  double k = 0;  // values kept, or below 1 their share; or levels
  std::uint64_t seed = 0;
  // Tells apart the tensors that share a name, each with its own feedback. Ranks need not agree.
  std::uint64_t stream = 0;

  explicit operator bool() const { return scheme != Scheme::kNone; }
  bool has(Option option) const { return (options & option) != 0; }
  bool accesses_memory() const { return part != MemoryPart::kNone; }
  bool is_random() const { return scheme == Scheme::kRandomK || scheme == Scheme::kDithering; }
  std::size_t partition_bytes() const {
    return part == MemoryPart::kTurns ? sizeof(std::uint64_t) : kPartitionValues * sizeof(float);
  }
  bool is_valid() const;
  // Of a partition's values.
  std::size_t kept(std::size_t count) const;
  // All that the ranks must agree on.
  std::string in_words() const;
};
static_assert(sizeof(Codec) == 32, "a codec has no padding");

}  // namespace bps
