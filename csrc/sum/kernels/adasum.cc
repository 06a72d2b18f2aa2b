#include "sum/kernels/adasum.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "sum/kernels/float_mode.h"

namespace bps {
namespace {

struct Products {
  double ab = 0;
  double aa = 0;
  double bb = 0;
};

template <typename Visit>
void for_each_pair(const AdasumSlices& slices, unsigned level, Visit visit) {
  const DefaultFloatMode mode;
  const std::size_t distance = slices.length << level;
  for (std::size_t pair = 0; pair < slices.members >> (level + 1); ++pair) {
    const auto run = [&](auto* all) {
      auto* const a = all + (2 * pair * distance);
      visit(pair * sizeof(Products), a, a + distance);
    };
    if (slices.dtype == DType::kFloat32) {
      run(reinterpret_cast<float*>(slices.data));
    } else {
      run(reinterpret_cast<double*>(slices.data));
    }
  }
}

double coefficient(double dot, double squared_norm) {
  const bool is_zero = squared_norm < std::sqrt(std::numeric_limits<double>::min());
  return is_zero ? 1 : 1 - (dot / (2 * squared_norm));
}

}  // namespace

std::size_t AdasumSlices::product_bytes(unsigned level) const {
  return (members >> (level + 1)) * sizeof(Products);
}

void AdasumSlices::write_products(unsigned level, std::byte* products) const {
  for_each_pair(*this, level, [&](std::size_t offset, const auto* a, const auto* b) {
    Products sums;
    for (std::size_t index = 0; index < length; ++index) {
      const double x = a[index];
      const double y = b[index];
      sums = {sums.ab + (x * y), sums.aa + (x * x), sums.bb + (y * y)};
    }
    std::memcpy(products + offset, &sums, sizeof sums);
  });
}

void AdasumSlices::merge(unsigned level, const std::byte* products) const {
  for_each_pair(*this, level, [&]<typename T>(std::size_t offset, T* a, const T* b) {
    Products sums;
    std::memcpy(&sums, products + offset, sizeof sums);
    const double of_a = coefficient(sums.ab, sums.aa);
    const double of_b = coefficient(sums.ab, sums.bb);
    for (std::size_t index = 0; index < length; ++index) {
      a[index] = static_cast<T>((of_a * a[index]) + (of_b * b[index]));
    }
  });
}

}  // namespace bps
