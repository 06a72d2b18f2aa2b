#include "sum/kernel.h"

#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace bps {
namespace {

// TensorFlow's threads, and libraries built with -ffast-math, flush subnormal numbers to zero. A
// sum must not depend on which thread happens to do it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (saved_ != kDefault) write(kDefault);
  }
  ~DefaultFloatMode() {
    if (saved_ != kDefault) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr unsigned kDefault = 0x1f80;
  static constexpr unsigned kStickyFlags = 0x3f;
  static unsigned read() { return _mm_getcsr() & ~kStickyFlags; }
  static void write(unsigned mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr unsigned kDefault = 0;
  static unsigned read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return static_cast<unsigned>(mode);
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr unsigned kDefault = 0;
  static unsigned read() { return kDefault; }
  static void write(unsigned /*mode*/) {}
#endif

  unsigned saved_ = read();
};

std::vector<Kernel> detect_kernels() {
  std::vector<Kernel> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    kernels.push_back({"avx512", sum_avx512});
  }
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (__builtin_cpu_supports("avx2") && (features & bit_F16C) != 0) {
    kernels.push_back({"avx2", sum_avx2});
  }
#endif
  kernels.push_back({"portable", sum_portable});
  return kernels;
}

}  // namespace

std::span<const Kernel> usable_kernels() {
  static const auto* const kernels = new std::vector(detect_kernels());  // may be needed at exit
  return *kernels;
}

void sum(const SumTask& task) {
  const DefaultFloatMode mode;
  usable_kernels().front().sum(task);
}

}  // namespace bps
