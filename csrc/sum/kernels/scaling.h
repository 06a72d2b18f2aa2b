#pragma once

#include <cstddef>

#include "wire/types.h"

// The arithmetic around a sum. Counts are in elements, and nothing has to be aligned.
namespace bps {

// `to` may be `from`. Integers are truncated toward zero, and stop at the ends of their range.
void scale(DType dtype, std::size_t count, const std::byte* from, std::byte* to, double factor);

// What an integer is sent as, so that the sum over any job cannot wrap.
struct Widened {
  DType dtype;
  std::size_t bytes;  // for one element; a 64-bit integer takes two values
};
Widened widened(DType dtype);
void widen(DType dtype, std::size_t count, const std::byte* from, std::byte* to);

// From widened sums to factor * sum / members, truncated toward zero. Exact if `factor` is 1.
void narrow_to_mean(DType dtype, std::size_t count, const std::byte* from, std::byte* to,
                    std::size_t members, double factor);

}  // namespace bps
