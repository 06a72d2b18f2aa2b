#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace bps {

// A process of the job. Workers come first, so a worker's id is its rank.
using PeerId = std::uint32_t;

enum class DType : std::uint8_t {
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kBool,
};

struct DTypeInfo {
  std::string_view name;  // as NumPy spells it
  std::size_t bytes;
};

inline constexpr std::array<DTypeInfo, 15> kDTypes{{
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
    {"bool", 1},
}};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }

constexpr bool is_floating(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kComplex128;
}

constexpr bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

enum class Collective : std::uint8_t {
  kAudit,  // compares a checksum, without a verdict
  kAllreduce,
  kBroadcast,
  kAllgather,
  kAlltoall,
  kReducescatter,
  kJoin,
  // A rank makes the rest alone. These three are for weights that the servers hold.
  kSeed,     // returns its input, which is the initial value if this rank is the first member
  kUpdate,   // adds its input, and returns the weights
  kSettle,   // as kSeed; then returns the weights once every member has settled or is gone
  kPublish,  // returns its input, and shows it to the others
  kFetch,    // returns what a random other member has published last
};

// What a caller asks a reduction for. The numbers are Horovod's.
enum class Operation : std::uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct };

// What a shard does with the payloads of a slot.
enum class Reduction : std::uint8_t {
  kSum,
  kCopy,  // one member gives a payload, and its exact bits are the result
  kMin,
  kMax,
  kProduct,
};

}  // namespace bps
