#include "sum/kernels/kernel_body.h"

namespace bps {
namespace {

// Converts float16 with integer arithmetic, and lets float arithmetic handle the subnormals.
struct Portable {
  static constexpr std::size_t kBytes = 16;
  using Halves = kernel::Vector<std::uint16_t, 4>;
  using Floats = kernel::Vector<float, 4>;
  using Bits = kernel::Vector<std::uint32_t, 4>;

  static Floats floats(Bits bits) { return __builtin_bit_cast(Floats, bits); }
  static Bits bits(Floats floats) { return __builtin_bit_cast(Bits, floats); }

  static Floats widen(Halves halves) {
    const Bits half = __builtin_convertvector(halves, Bits);
    const Bits magnitude = half & 0x7fffU;
    const Bits normal = (magnitude << 13) + ((127U - 15U) << 23U);
    const Bits subnormal = bits(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    const Bits special = (magnitude << 13) | 0x7f800000U;
    const Bits wide = magnitude >= 0x7c00U ? special : (magnitude < 0x0400U ? subnormal : normal);
    return floats(wide | ((half & 0x8000U) << 16));
  }

  static Halves narrow(Floats values) {
    const Bits magnitude = bits(values) & 0x7fffffffU;
    const Bits rebased = magnitude - ((127U - 15U) << 23U);
    const Bits normal = (rebased + 0xfffU + ((rebased >> 13) & 1U)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, like float16's subnormals, so this addition rounds.
    const Bits subnormal = bits(floats(magnitude) + 0.5F) - 0x3f000000U;
    const Bits special = magnitude > 0x7f800000U ? Bits{} + 0x7e00U : Bits{} + 0x7c00U;
    const Bits half =
        magnitude >= 0x47800000U ? special : (magnitude < 0x38800000U ? subnormal : normal);
    return __builtin_convertvector(half | ((bits(values) >> 16) & 0x8000U), Halves);
  }
};

}  // namespace

void sum_portable(const SumTask& task) { kernel::sum_with<Portable>(task); }

}  // namespace bps
