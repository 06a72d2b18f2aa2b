#include <immintrin.h>

#include "sum/kernels/kernel_body.h"

namespace bps {
namespace {

struct Avx2 {
  static constexpr std::size_t kBytes = 32;
  using Halves = kernel::Vector<std::uint16_t, 8>;

  static __m256 widen(Halves halves) {
    return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, halves));
  }
  static Halves narrow(__m256 values) {
    return __builtin_bit_cast(Halves, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

void sum_avx2(const SumTask& task) { kernel::sum_with<Avx2>(task); }

}  // namespace bps
