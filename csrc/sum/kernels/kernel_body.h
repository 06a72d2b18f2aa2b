#pragma once

#include <cstdint>

#include "sum/kernels/kernel.h"

// The summation loop, written with the compiler's vector types and compiled once for each
// instruction set. It calls no inline library function, and each instruction set instantiates it
// with a private type, so the linker can never hand a wider set's code to a narrower one.
//
// An Isa has kBytes, the width of a register, and converts float16 with widen() and narrow().
namespace bps::kernel {

template <typename T, std::size_t kLanes>
struct VectorOf {
  using Type __attribute__((vector_size(kLanes * sizeof(T)))) = T;
};

template <typename T, std::size_t kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

// A format says how values are stored, and in what they are added.
template <typename Isa, typename T>
struct Plain {
  using Scalar = T;
  // These only wait for memory, and from there 64-byte vectors were 5% slower than 32-byte ones.
  using Stored = Vector<T, (Isa::kBytes < 32 ? Isa::kBytes : 32) / sizeof(T)>;
  using Sum = Stored;
  static Sum widen(Stored stored) { return stored; }
  static Stored narrow(Sum sum) { return sum; }
};

template <typename Isa>
struct Float16 {
  using Scalar = float;
  using Stored = Vector<std::uint16_t, Isa::kBytes / 4>;
  using Sum = Vector<float, Isa::kBytes / 4>;
  static Sum widen(Stored stored) { return Isa::widen(stored); }
  static Stored narrow(Sum sum) { return Isa::narrow(sum); }
};

template <typename Isa>
struct Bfloat16 {
  using Scalar = float;
  using Stored = Vector<std::uint16_t, Isa::kBytes / 4>;
  using Sum = Vector<float, Isa::kBytes / 4>;
  using Bits = Vector<std::uint32_t, Isa::kBytes / 4>;

  static Sum widen(Stored stored) {
    return __builtin_bit_cast(Sum, __builtin_convertvector(stored, Bits) << 16);
  }

  // Rounds to nearest, ties to even. A NaN here came from a bfloat16 or is the default one, so its
  // low half is zero and rounding leaves it a NaN.
  static Stored narrow(Sum sum) {
    const auto bits = __builtin_bit_cast(Bits, sum);
    return __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, Stored);
  }
};

struct Add {
  [[gnu::always_inline]] static auto of(auto a, auto b) { return a + b; }
};
struct Multiply {
  [[gnu::always_inline]] static auto of(auto a, auto b) { return a * b; }
};
// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
struct Least {
  [[gnu::always_inline]] static auto of(auto a, auto b) { return ((b < a) | (b != b)) ? b : a; }
};
struct Greatest {
  [[gnu::always_inline]] static auto of(auto a, auto b) { return ((b > a) | (b != b)) ? b : a; }
};
// NOLINTEND(misc-redundant-expression)

// Handles kVectors vectors from `offset` on, or the first `bytes` of one.
template <typename Format, std::size_t kVectors, typename Combine = Add, typename Scale>
[[gnu::always_inline]] inline void sum_vectors(const SumTask& task, std::size_t offset,
                                               std::size_t bytes, Scale scale) {
  using Stored = typename Format::Stored;
  const auto load = [&](const std::byte* source, std::size_t index) {
    Stored stored{};
    __builtin_memcpy(&stored, source + offset + (index * sizeof stored), bytes);
    return Format::widen(stored);
  };
  typename Format::Sum sums[kVectors];
#pragma GCC unroll 8
  for (std::size_t v = 0; v < kVectors; ++v) sums[v] = load(task.sources[0], v);
  for (std::size_t s = 1; s < task.source_count; ++s) {
#pragma GCC unroll 8
    for (std::size_t v = 0; v < kVectors; ++v)
      sums[v] = Combine::of(sums[v], load(task.sources[s], v));
  }
  Stored results[kVectors];
#pragma GCC unroll 8
  for (std::size_t v = 0; v < kVectors; ++v) results[v] = Format::narrow(scale(sums[v]));
  for (std::size_t d = 0; d < task.destination_count; ++d) {
    std::byte* const destination = task.destinations[d] + offset;
#pragma GCC unroll 8
    for (std::size_t v = 0; v < kVectors; ++v) {
      __builtin_memcpy(destination + (v * sizeof(Stored)), &results[v], bytes);
    }
  }
}

// One cache line of each array at a time: longer strides were up to a fifth slower from memory.
// Returns how far it came.
template <typename Format, typename Scale>
[[gnu::always_inline]] inline std::size_t sum_lines(const SumTask& task, Scale scale) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kStep = sizeof(typename Format::Stored);
  std::size_t offset = 0;
  for (; task.bytes - offset >= kLine; offset += kLine) {
    sum_vectors<Format, kLine / kStep>(task, offset, kStep, scale);
  }
  return offset;
}

// For two sources and a known number of destinations, whose addresses then stay in registers.
template <typename Format, std::size_t kDestinations, typename Scale>
std::size_t sum_pair(const SumTask& task, Scale scale) {
  const std::byte* const sources[] = {task.sources[0], task.sources[1]};
  std::byte* const destinations[] = {task.destinations[0], task.destinations[kDestinations - 1]};
  return sum_lines<Format>({task.dtype, task.bytes, sources, 2, destinations, kDestinations, 1},
                           scale);
}

// The task is a copy, so that the compiler knows that the stores leave it alone.
template <typename Format, typename Scale>
void sum_scaled(const SumTask task, Scale scale) {
  constexpr std::size_t kStep = sizeof(typename Format::Stored);
  const std::size_t pair_into = task.source_count == 2 ? task.destination_count : 0;
  std::size_t offset = pair_into == 1   ? sum_pair<Format, 1>(task, scale)
                       : pair_into == 2 ? sum_pair<Format, 2>(task, scale)
                                        : sum_lines<Format>(task, scale);
  for (; offset < task.bytes; offset += kStep) {
    const std::size_t left = task.bytes - offset;
    sum_vectors<Format, 1>(task, offset, left < kStep ? left : kStep, scale);
  }
}

template <typename Format>
void sum_unscaled(const SumTask& task) {
  sum_scaled<Format>(task, [](auto sum) { return sum; });
}

template <typename Format>
void sum_floats(const SumTask& task) {
  constexpr std::uint64_t kMantissa = (std::uint64_t{1} << 52U) - 1;
  using Scalar = typename Format::Scalar;
  const auto divisor = static_cast<Scalar>(task.divisor);
  if (task.divisor == 1 && task.factor == 1) {
    sum_unscaled<Format>(task);
  } else if ((__builtin_bit_cast(std::uint64_t, task.divisor) & kMantissa) == 0) {
    // The reciprocal of a power of two is exact.
    sum_scaled<Format>(task, [factor = static_cast<Scalar>(task.factor) / divisor](auto sum) {
      return sum * factor;
    });
  } else {
    sum_scaled<Format>(task, [divisor](auto sum) { return sum / divisor; });
  }
}

template <typename Format, typename Combine>
void combine_all(const SumTask task) {
  constexpr std::size_t kStep = sizeof(typename Format::Stored);
  const auto unscaled = [](auto result) { return result; };
  std::size_t offset = 0;
  for (; task.bytes - offset >= kStep; offset += kStep) {
    sum_vectors<Format, 1, Combine>(task, offset, kStep, unscaled);
  }
  if (offset < task.bytes)
    sum_vectors<Format, 1, Combine>(task, offset, task.bytes - offset, unscaled);
}

// Products are taken in `Wrapping`, since signed integers must not overflow.
template <typename Format, typename Wrapping = Format>
void combine(const SumTask& task) {
  switch (task.reduction) {
    case Reduction::kMin: return combine_all<Format, Least>(task);
    case Reduction::kMax: return combine_all<Format, Greatest>(task);
    default: return combine_all<Wrapping, Multiply>(task);
  }
}

template <typename Isa>
void combine_with(const SumTask& task) {
  switch (task.dtype) {
    case DType::kUint16: return combine<Plain<Isa, std::uint16_t>>(task);
    case DType::kUint32: return combine<Plain<Isa, std::uint32_t>>(task);
    case DType::kUint64: return combine<Plain<Isa, std::uint64_t>>(task);
    case DType::kInt8: return combine<Plain<Isa, std::int8_t>, Plain<Isa, std::uint8_t>>(task);
    case DType::kInt16: return combine<Plain<Isa, std::int16_t>, Plain<Isa, std::uint16_t>>(task);
    case DType::kInt32: return combine<Plain<Isa, std::int32_t>, Plain<Isa, std::uint32_t>>(task);
    case DType::kInt64: return combine<Plain<Isa, std::int64_t>, Plain<Isa, std::uint64_t>>(task);
    case DType::kFloat16: return combine<Float16<Isa>>(task);
    case DType::kBfloat16: return combine<Bfloat16<Isa>>(task);
    case DType::kFloat32: return combine<Plain<Isa, float>>(task);
    case DType::kFloat64: return combine<Plain<Isa, double>>(task);
    default: return combine<Plain<Isa, std::uint8_t>>(task);
  }
}

template <typename Isa>
void sum_with(const SumTask& task) {
  if (task.reduction != Reduction::kSum) return combine_with<Isa>(task);
  switch (task.dtype) {
    case DType::kBool:
    case DType::kUint8:
    case DType::kInt8: return sum_unscaled<Plain<Isa, std::uint8_t>>(task);
    case DType::kUint16:
    case DType::kInt16: return sum_unscaled<Plain<Isa, std::uint16_t>>(task);
    case DType::kUint32:
    case DType::kInt32: return sum_unscaled<Plain<Isa, std::uint32_t>>(task);
    case DType::kUint64:
    case DType::kInt64: return sum_unscaled<Plain<Isa, std::uint64_t>>(task);
    case DType::kFloat16: return sum_floats<Float16<Isa>>(task);
    case DType::kBfloat16: return sum_floats<Bfloat16<Isa>>(task);
    case DType::kFloat32:
    case DType::kComplex64: return sum_floats<Plain<Isa, float>>(task);
    case DType::kFloat64:
    case DType::kComplex128: return sum_floats<Plain<Isa, double>>(task);
  }
}

}  // namespace bps::kernel
