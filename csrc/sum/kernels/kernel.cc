#include "sum/kernels/kernel.h"

#include <vector>

#include "sum/kernels/float_mode.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace bps {
namespace {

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
