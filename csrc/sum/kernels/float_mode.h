#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace bps {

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

}  // namespace bps
