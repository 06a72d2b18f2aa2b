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

// The values are DLPack's type codes.
enum class NumberKind : std::uint8_t {
  kSigned = 0,
  kUnsigned = 1,
  kFloat = 2,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
};

struct DTypeInfo {
  std::string_view name;  // as NumPy spells it
  std::size_t bytes;
  NumberKind kind;
};

inline constexpr std::array<DTypeInfo, 15> kDTypes{{
    {"uint8", 1, NumberKind::kUnsigned},
    {"uint16", 2, NumberKind::kUnsigned},
    {"uint32", 4, NumberKind::kUnsigned},
    {"uint64", 8, NumberKind::kUnsigned},
    {"int8", 1, NumberKind::kSigned},
    {"int16", 2, NumberKind::kSigned},
    {"int32", 4, NumberKind::kSigned},
    {"int64", 8, NumberKind::kSigned},
    {"float16", 2, NumberKind::kFloat},
    {"bfloat16", 2, NumberKind::kBfloat},
    {"float32", 4, NumberKind::kFloat},
    {"float64", 8, NumberKind::kFloat},
    {"complex64", 8, NumberKind::kComplex},
    {"complex128", 16, NumberKind::kComplex},
    {"bool", 1, NumberKind::kBool},
}};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }

constexpr bool is_floating(DType dtype) {
  const NumberKind kind = info(dtype).kind;
  return kind == NumberKind::kFloat || kind == NumberKind::kBfloat || kind == NumberKind::kComplex;
}

constexpr bool is_complex(DType dtype) { return info(dtype).kind == NumberKind::kComplex; }

// What a caller asks a reduction for. The numbers are Horovod's.
enum class Operation : std::uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct };

constexpr bool is_known(Operation operation) { return operation <= Operation::kProduct; }

constexpr bool is_sum_or_average(Operation operation) {
  return operation == Operation::kSum || operation == Operation::kAverage;
}

// What a shard does with the payloads of a slot.
enum class Reduction : std::uint8_t {
  kSum,
  kCopy,  // one member gives a payload, and its exact bits are the result
  kMin,
  kMax,
  kProduct,
};

}  // namespace bps
