#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "wire/types.h"

namespace bps {

// Combines the sources in order, scales, and writes the result to every destination, in one pass.
// 16-bit floats accumulate in float32, and integers wrap. A destination may be one of the sources,
// but may not overlap one in part. Nothing has to be aligned.
struct SumTask {
  DType dtype;
  std::size_t bytes;
  const std::byte* const* sources;
  std::size_t source_count;  // at least one
  std::byte* const* destinations;
  std::size_t destination_count;
  double divisor;  // only for sums of floats, like `factor`; one of the two is 1
  Reduction reduction = Reduction::kSum;  // a NaN wins a minimum or a maximum
  double factor = 1;
};

// All kernels give the same bits, but for the payload of a NaN.
struct Kernel {
  std::string_view name;
  void (*sum)(const SumTask&);
};

// Those that this processor can run, the best first.
std::span<const Kernel> usable_kernels();

// Runs the best one, unaffected by the calling thread's floating-point mode.
void sum(const SumTask& task);

void sum_portable(const SumTask& task);
void sum_avx2(const SumTask& task);
void sum_avx512(const SumTask& task);

}  // namespace bps
