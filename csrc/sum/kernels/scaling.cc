#include "sum/kernels/scaling.h"

#include <array>
#include <cstring>
#include <limits>
#include <type_traits>

#include "sum/kernels/kernel.h"

namespace bps {
namespace {

__extension__ using Int128 = __int128;

template <typename Visit>
void with_integer_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kUint8: return visit(std::uint8_t{});
    case DType::kUint16: return visit(std::uint16_t{});
    case DType::kUint32: return visit(std::uint32_t{});
    case DType::kUint64: return visit(std::uint64_t{});
    case DType::kInt8: return visit(std::int8_t{});
    case DType::kInt16: return visit(std::int16_t{});
    case DType::kInt32: return visit(std::int32_t{});
    default: return visit(std::int64_t{});
  }
}

template <typename From, typename To, typename Convert>
void convert_all(std::size_t count, const std::byte* from, std::byte* to, Convert convert) {
  for (std::size_t index = 0; index < count; ++index) {
    From value;
    std::memcpy(&value, from + (index * sizeof(From)), sizeof value);
    const To result = convert(value);
    std::memcpy(to + (index * sizeof(To)), &result, sizeof result);
  }
}

template <typename T>
T saturated(double value) {
  using Limits = std::numeric_limits<T>;
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  return value >= static_cast<double>(Limits::max()) ? Limits::max() : static_cast<T>(value);
}

// Widens integers by at least 16 bits, which is enough for the 2^16 ranks of the largest job.
template <typename T>
struct Wide {
  using Signed = std::conditional_t<sizeof(T) <= 2, std::int32_t, std::int64_t>;
  using Stored = std::conditional_t<std::is_signed_v<T>, Signed, std::make_unsigned_t<Signed>>;
  static Stored store(T value) { return value; }
  static Stored total(Stored sum) { return sum; }
};

template <typename T>
  requires(sizeof(T) == 8)
struct Wide<T> {
  using Stored = std::array<T, 2>;  // the halves, each summed by itself
  static Stored store(T value) { return {value >> 32U, value & 0xffffffffU}; }
  static Int128 total(Stored sum) { return (Int128{sum[0]} * (Int128{1} << 32U)) + sum[1]; }
};

}  // namespace

void scale(DType dtype, std::size_t count, const std::byte* from, std::byte* to, double factor) {
  if (is_floating(dtype)) {
    sum({dtype, count * info(dtype).bytes, &from, 1, &to, 1, 1, Reduction::kSum, factor});
    return;
  }
  with_integer_type(dtype, [&]<typename T>(T) {
    convert_all<T, T>(count, from, to, [factor](T value) {
      return saturated<T>(static_cast<double>(value) * factor);
    });
  });
}

// Picks one type for both signs: sums wrap alike whether their type is signed or not.
Widened widened(DType dtype) {
  const std::size_t bytes = info(dtype).bytes;
  return bytes <= 2 ? Widened{DType::kInt32, 4} : Widened{DType::kInt64, 2 * bytes};
}

void widen(DType dtype, std::size_t count, const std::byte* from, std::byte* to) {
  with_integer_type(dtype, [&]<typename T>(T) {
    convert_all<T, typename Wide<T>::Stored>(count, from, to, Wide<T>::store);
  });
}

void narrow_to_mean(DType dtype, std::size_t count, const std::byte* from, std::byte* to,
                    std::size_t members, double factor) {
  with_integer_type(dtype, [&]<typename T>(T) {
    using Stored = typename Wide<T>::Stored;
    convert_all<Stored, T>(count, from, to, [=](Stored sum) {
      const auto total = Wide<T>::total(sum);
      if (factor == 1) return static_cast<T>(total / static_cast<decltype(total)>(members));
      return saturated<T>(static_cast<double>(total) * factor / static_cast<double>(members));
    });
  });
}

}  // namespace bps
