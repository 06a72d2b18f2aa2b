#include "sum/kernels/kernel.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

namespace bps {
namespace {

using Bytes = std::vector<std::byte>;

// A 16-bit float format, decoded by arithmetic and rounded by searching all its values, so that
// the reference shares no trick with the kernels.
class Narrow {
 public:
  explicit Narrow(int mantissa_bits) {
    const int bias = (1 << (14 - mantissa_bits)) - 1;
    const int infinity = (2 * bias + 1) << mantissa_bits;
    // The last entry is where infinity would be if the exponents went on.
    for (int bits = 0; bits <= infinity; ++bits) {
      const int exponent = bits >> mantissa_bits;
      const int fraction = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
      values_.push_back(std::ldexp(fraction, std::max(exponent, 1) - bias - mantissa_bits));
    }
  }

  float decode(std::uint16_t bits) const {
    const std::size_t magnitude = bits & 0x7fffU;
    const double special = magnitude + 1 == values_.size() ? INFINITY : NAN;
    const double value = magnitude + 1 < values_.size() ? values_[magnitude] : special;
    return static_cast<float>(bits >= 0x8000 ? -value : value);
  }

  float round(float value) const {
    if (std::isnan(value)) return value;
    const double size = std::min<double>(std::abs(value), values_.back());
    auto bits = static_cast<std::size_t>(std::ranges::lower_bound(values_, size) - values_.begin());
    if (bits > 0) {
      const double lean = (values_[bits] - size) - (size - values_[bits - 1]);
      if (lean > 0 || (lean == 0 && bits % 2 == 1)) --bits;
    }
    return std::copysign(decode(static_cast<std::uint16_t>(bits)), value);
  }

 private:
  std::vector<double> values_;
};

template <typename T>
bool same(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  }
  return a == b;
}

template <typename T>
T element(const std::byte* data, std::size_t index) {
  T value;
  std::memcpy(&value, data + (index * sizeof value), sizeof value);
  return value;
}

// Sums random bits at odd addresses, into a fresh buffer and into the first source.
template <typename Stored, typename Widen, typename Round>
void check_kernels(DType dtype, std::vector<double> divisors, Widen widen, Round round) {
  std::mt19937 random(static_cast<unsigned>(dtype));
  for (const Kernel& kernel : usable_kernels()) {
    for (unsigned trial = 0; trial < 60; ++trial) {
      const std::size_t count = trial == 0 ? 100000 : random() % 600;
      const std::size_t bytes = count * sizeof(Stored);
      const double divisor = divisors[trial % divisors.size()];
      std::vector<Bytes> inputs(1 + ((trial + 1) % 5), Bytes(bytes + 2));
      std::vector<const std::byte*> sources;
      for (Bytes& input : inputs) {
        std::ranges::generate(input, [&] { return static_cast<std::byte>(random()); });
        sources.push_back(&input[1]);
      }
      std::vector<decltype(widen(Stored{}))> expected(count);
      for (std::size_t index = 0; index < count; ++index) {
        auto total = widen(element<Stored>(sources[0], index));
        for (std::size_t s = 1; s < sources.size(); ++s) {
          total += widen(element<Stored>(sources[s], index));
        }
        expected[index] = round(total / static_cast<decltype(total)>(divisor));
      }

      Bytes fresh(bytes + 2, std::byte{7});
      const std::array destinations{&fresh[1], &inputs[0][1]};
      const std::size_t written = 1 + (trial / 20 % 2);
      kernel.sum(
          {dtype, bytes, sources.data(), sources.size(), destinations.data(), written, divisor});
      std::size_t wrong = 0;
      for (const std::byte* result : std::span(destinations.data(), written)) {
        for (std::size_t index = 0; index < count; ++index) {
          wrong += !same(widen(element<Stored>(result, index)), expected[index]);
        }
      }
      INFO(std::string(kernel.name), " ", std::string(info(dtype).name), ", trial ", trial);
      REQUIRE(wrong == 0);
      REQUIRE((fresh.front() == std::byte{7} && fresh.back() == std::byte{7}));
    }
  }
}

template <typename T>
void check_plain(DType dtype, std::vector<double> divisors = {1}) {
  check_kernels<T>(
      dtype, std::move(divisors), [](T value) { return value; },
      [](auto value) { return static_cast<T>(value); });
}

TEST_CASE("kernel: integers wrap") {
  check_plain<std::uint8_t>(DType::kInt8);
  check_plain<std::uint16_t>(DType::kUint16);
  check_plain<std::uint32_t>(DType::kInt32);
  check_plain<std::uint64_t>(DType::kInt64);
}

template <typename T>
void check_combined(DType dtype, Reduction reduction, T left, T right, T expected) {
  const std::vector<T> lefts(101, left);
  const std::vector<T> rights(101, right);
  const std::array sources{reinterpret_cast<const std::byte*>(lefts.data()),
                           reinterpret_cast<const std::byte*>(rights.data())};
  for (const Kernel& kernel : usable_kernels()) {
    std::vector<T> results(101);
    auto* const destination = reinterpret_cast<std::byte*>(results.data());
    kernel.sum({dtype, 101 * sizeof(T), sources.data(), 2, &destination, 1, 1, reduction});
    CHECK(std::ranges::all_of(results, [&](T result) { return same(result, expected); }));
  }
}

TEST_CASE("kernel: minima and maxima mind the sign and keep a NaN, and products wrap") {
  check_combined<std::int8_t>(DType::kInt8, Reduction::kMin, 3, -4, -4);
  check_combined<std::uint64_t>(DType::kUint64, Reduction::kMax, ~0ULL, 1, ~0ULL);
  check_combined<std::int32_t>(DType::kInt32, Reduction::kProduct, 1 << 30, -6, INT32_MIN);
  check_combined<std::uint16_t>(DType::kFloat16, Reduction::kMax, 0xc000, 0x3c00, 0x3c00);
  check_combined<std::uint16_t>(DType::kBfloat16, Reduction::kProduct, 0xc000, 0x4000, 0xc080);
  for (const Reduction reduction : {Reduction::kMin, Reduction::kMax}) {
    check_combined<float>(DType::kFloat32, reduction, NAN, 1, NAN);
    check_combined<double>(DType::kFloat64, reduction, 1, NAN, NAN);
  }
}

TEST_CASE("kernel: floats are added in order and divided exactly") {
  check_plain<float>(DType::kFloat32, {1, 3, 4});
  check_plain<double>(DType::kFloat64, {1, 3, 4});
}

TEST_CASE("kernel: 16-bit floats accumulate in float32 and round once") {
  for (const auto& [dtype, mantissa] : {std::pair{DType::kFloat16, 10}, {DType::kBfloat16, 7}}) {
    const Narrow format(mantissa);
    check_kernels<std::uint16_t>(
        dtype, {2, 1, 3, 0.75}, [&](std::uint16_t bits) { return format.decode(bits); },
        [&](float value) { return format.round(value); });
  }
}

#ifdef __x86_64__
TEST_CASE("kernel: subnormals survive a thread that flushes them") {
  const auto tiny = std::bit_cast<std::array<std::byte, 4>>(std::uint32_t{3});
  std::array<std::byte, 4> result{};
  const std::array sources{tiny.data(), tiny.data()};
  std::byte* destination = result.data();
  const unsigned mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode | 0x8040U);
  sum({DType::kFloat32, 4, sources.data(), 2, &destination, 1, 1});
  const unsigned afterwards = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode);
  CHECK(std::bit_cast<std::uint32_t>(result) == 6);
  CHECK((afterwards & 0x8040U) == 0x8040U);
}
#endif

TEST_CASE("kernel: the best usable one is named") {
  MESSAGE("best kernel: ", std::string(usable_kernels().front().name));
  CHECK(usable_kernels().back().name.compare("portable") == 0);
}

}  // namespace
}  // namespace bps
