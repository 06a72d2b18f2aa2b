#pragma once

#include <cstddef>

#include "wire/types.h"

namespace bps {

// The same slice of every member's float32 or float64 tensor, end to end and aligned. They merge
// as a binary tree: at level l, slice k + 2^l into slice k, for each k that 2^(l+1) divides.
struct AdasumSlices {
  DType dtype;
  std::byte* data;
  std::size_t length;   // of one slice, in elements
  std::size_t members;  // a power of two

  // The products of a level are a·b, a·a and b·b for each of its pairs, as doubles.
  std::size_t product_bytes(unsigned level) const;
  void write_products(unsigned level, std::byte* products) const;
  // Needs the products over the whole tensors.
  void merge(unsigned level, const std::byte* products) const;
};

}  // namespace bps
