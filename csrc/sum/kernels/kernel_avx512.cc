#include <immintrin.h>

#include "sum/kernels/kernel_body.h"

namespace bps {
namespace {

// The unmasked conversions make GCC 12 warn about its own header.
struct Avx512 {
  static constexpr std::size_t kBytes = 64;
  static constexpr __mmask16 kAllLanes = 0xffff;
  using Halves = kernel::Vector<std::uint16_t, 16>;

  static __m512 widen(Halves halves) {
    return _mm512_maskz_cvtph_ps(kAllLanes, __builtin_bit_cast(__m256i, halves));
  }
  static Halves narrow(__m512 values) {
    return __builtin_bit_cast(Halves,
                              _mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

void sum_avx512(const SumTask& task) { kernel::sum_with<Avx512>(task); }

}  // namespace bps
