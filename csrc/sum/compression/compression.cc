#include "sum/compression/compression.h"

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "common/status.h"
#include "wire/hash.h"

// The vectors have the width that every processor has, so the bits are the same on all of them.
namespace bps {
namespace {

constexpr std::size_t kLanes = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

constexpr std::uint32_t kSignBit = 1U << 31U;
constexpr std::uint32_t kExponentBits = 0x7f800000U;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

Words bits_of(Floats values) { return std::bit_cast<Words>(values); }
Floats floats_of(Words bits) { return std::bit_cast<Floats>(bits); }
Floats magnitudes(Floats values) { return floats_of(bits_of(values) & ~kSignBit); }
Floats larger(Floats a, Floats b) { return a > b ? a : b; }
Floats as_floats(Words small) {
  return __builtin_convertvector(std::bit_cast<Ints>(small), Floats);
}
Words ones_where(Ints mask) { return std::bit_cast<Words>(mask) & 1U; }
float largest_lane(Floats v) { return std::max(std::max(v[0], v[1]), std::max(v[2], v[3])); }

// Calls visit(first value, offset) for runs of `length` values. The last is padded with zeros.
template <typename Value, typename Visit>
void for_each_run(std::span<Value> values, std::size_t length, Visit visit) {
  std::size_t offset = 0;
  for (; offset + length <= values.size(); offset += length) visit(&values[offset], offset);
  if (offset == values.size()) return;
  std::array<float, 32 * kLanes> padded{};
  const auto rest = values.subspan(offset);
  std::ranges::copy(rest, padded.begin());
  visit(padded.data(), offset);
  if constexpr (!std::is_const_v<Value>) std::copy_n(padded.begin(), rest.size(), rest.begin());
}

template <typename Term>
double total(std::span<const float> values, Term term) {
  double sum = 0;
  for_each_run(values, 32 * kLanes, [&](const float* run, std::size_t) {
    std::array<Floats, 4> parts{};
    for (std::size_t v = 0; v < 32; ++v) parts[v % 4] += term(load<Floats>(run + (v * kLanes)));
    const Floats lanes = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    sum += static_cast<double>((lanes[0] + lanes[1]) + (lanes[2] + lanes[3]));
  });
  return sum;
}

// Codes of a few bits. Each lane of a run fills one word with those of its own values.
struct Packing {
  unsigned width;

  std::size_t run() const { return 32 / width * kLanes; }
  std::size_t bytes(std::size_t count) const { return divide_up(count, run()) * sizeof(Words); }

  template <typename Encode>
  void pack(std::span<const float> values, std::byte* to, Encode code_of) const {
    for_each_run(values, run(), [&](const float* first, std::size_t offset) {
      Words words{};
      for (std::size_t v = 0; v < 32 / width; ++v) {
        words |= code_of(load<Floats>(first + (v * kLanes)), offset + (v * kLanes)) << (v * width);
      }
      store(std::exchange(to, to + sizeof words), words);
    });
  }

  // A code's lowest bit is the sign.
  template <typename Decode>
  void add(const std::byte* from, std::span<float> values, Decode value_of_level) const {
    for_each_run(values, run(), [&](float* first, std::size_t) {
      auto words = load<Words>(std::exchange(from, from + sizeof(Words)));
      for (std::size_t v = 0; v < 32 / width; ++v, words >>= width) {
        const Floats value = value_of_level((words & ((1U << width) - 1)) >> 1U);
        float* const at = first + (v * kLanes);
        store(at, load<Floats>(at) + floats_of(bits_of(value) ^ (words << 31U)));
      }
    });
  }
};

constexpr Packing kSigns{1};

Packing packing_of_levels(const Codec& codec) {
  return {static_cast<unsigned>(std::bit_width(static_cast<unsigned>(codec.k))) + 1};
}

// From 0 to below 1: a hash of each lane's position.
Floats noise(std::uint64_t draw, std::size_t offset) {
  Words x = Words{0, 1, 2, 3} + static_cast<std::uint32_t>(offset + draw);
  x = (x ^ (x >> 16U)) * 0x7feb352dU + static_cast<std::uint32_t>(draw >> 32U);
  x = (x ^ (x >> 15U)) * 0x846ca68bU;
  return as_floats((x ^ (x >> 16U)) >> 8U) * 0x1p-24F;
}

float norm_for(const Codec& codec, std::span<const float> values) {
  Floats lanes{};
  for_each_run(values, kLanes, [&](const float* run, std::size_t) {
    lanes = larger(magnitudes(load<Floats>(run)), lanes);
  });
  const float largest = largest_lane(lanes);
  if (!codec.has(Codec::kL2) || largest == 0) return largest;
  const double squares = total(values, [=](Floats v) { return (v / largest) * (v / largest); });
  return largest * static_cast<float>(std::sqrt(squares));
}

// Rounds each magnitude up or down, with the odds that make it unbiased.
void dither(const Preamble& preamble, std::span<const float> values, std::byte* to) {
  const Codec& codec = preamble.codec;
  const float norm = preamble.scale == 0 ? 1 : preamble.scale;
  const bool natural = codec.has(Codec::kNatural);
  // In units of the lowest level above zero.
  const auto top = static_cast<float>(natural ? std::exp2(codec.k - 1) : codec.k);
  packing_of_levels(codec).pack(values, to, [&](Floats value, std::size_t offset) {
    const Floats units = magnitudes(value) / norm * top;
    Words level{};
    Floats odds{};
    if (natural) {
      const Floats below = floats_of(bits_of(units) & kExponentBits);
      level = units < 1 ? Words{} : (bits_of(units) >> 23U) - 126;
      odds = units < 1 ? units : units / below - 1;
    } else {
      level = std::bit_cast<Words>(__builtin_convertvector(units, Ints));
      odds = units - as_floats(level);
    }
    level += ones_where(noise(preamble.draw, offset) < odds);
    return (level << 1U) | ones_where(value < 0);
  });
}

void add_dithered(const Preamble& preamble, const std::byte* from, float norm,
                  std::span<float> values) {
  const Codec& codec = preamble.codec;
  const auto levels = static_cast<std::uint32_t>(codec.k);
  const bool natural = codec.has(Codec::kNatural);
  packing_of_levels(codec).add(from, values, [&](Words level) {
    if (!natural) return as_floats(level) / static_cast<float>(levels) * norm;
    return floats_of(level == 0 ? Words{} : (level + (127 - levels)) << 23U) * norm;
  });
}

// The largest magnitudes, and of equal ones the first. Zeros are left out.
std::vector<std::uint64_t> largest_of(std::span<const float> values, std::size_t kept) {
  // At least `kept` values reach the kept-th largest of the runs' maxima, and few more do.
  constexpr std::size_t kRun = 8 * kLanes;
  std::vector<float> maxima(divide_up(values.size(), kRun));
  for_each_run(values, kRun, [&](const float* run, std::size_t offset) {
    Floats lanes{};
    for (std::size_t v = 0; v < kRun; v += kLanes) {
      lanes = larger(magnitudes(load<Floats>(run + v)), lanes);
    }
    maxima[offset / kRun] = largest_lane(lanes);
  });
  float bound = std::numeric_limits<float>::denorm_min();
  if (kept <= maxima.size()) {
    std::vector<float> sorted = maxima;
    const auto place = sorted.begin() + static_cast<std::ptrdiff_t>(kept - 1);
    std::ranges::nth_element(sorted, place, std::greater{});
    bound = std::max(bound, *place);
  }
  std::vector<std::uint64_t> found;  // the magnitude's bits, then the inverted index
  found.reserve(2 * kept);
  for (std::size_t run = 0; run < maxima.size(); ++run) {
    if (maxima[run] < bound) continue;
    for (std::size_t at = run * kRun; at < std::min((run + 1) * kRun, values.size()); ++at) {
      const float magnitude = std::abs(values[at]);
      if (magnitude < bound) continue;
      found.push_back((std::uint64_t{std::bit_cast<std::uint32_t>(magnitude)} << 16U) |
                      (0xffffU ^ at));
    }
  }
  if (found.size() > kept) {
    std::ranges::nth_element(found, found.begin() + static_cast<std::ptrdiff_t>(kept),
                             std::greater{});
    found.resize(kept);
  }
  return found;
}

constexpr std::size_t kPairBytes = sizeof(float) + sizeof(std::uint16_t);

void keep_largest(std::span<const float> values, std::size_t kept, std::byte* to) {
  std::memset(to, 0, kept * kPairBytes);
  for (const std::uint64_t entry : largest_of(values, kept)) {
    const auto index = static_cast<std::uint16_t>(~entry);
    store(to, values[index]);
    store(to + sizeof(float), index);
    to += kPairBytes;
  }
}

void add_pairs(const std::byte* from, std::size_t kept, float sign, std::span<float> values) {
  for (const std::byte* end = from + (kept * kPairBytes); from != end; from += kPairBytes) {
    const auto index = load<std::uint16_t>(from + sizeof(float));
    if (index >= values.size()) throw ProtocolError("an index beyond its partition");
    values[index] += sign * load<float>(from);
  }
}

// Floyd's sampling: calls visit(number, index) for different indices, all equally likely.
template <typename Visit>
void draw_indices(const Preamble& preamble, Visit visit) {
  const std::size_t kept = preamble.codec.kept(preamble.count);
  std::bitset<kPartitionValues> taken;
  for (std::size_t number = 0; number < kept; ++number) {
    const std::size_t last = preamble.count - kept + number;
    std::size_t index = ((scramble(preamble.draw + number) >> 32U) * (last + 1)) >> 32U;
    if (taken[index]) index = last;
    taken[index] = true;
    visit(number, index);
  }
}

}  // namespace

std::size_t Preamble::encoded_bytes() const {
  switch (codec.scheme) {
    case Scheme::kOneBit: return sizeof(Preamble) + kSigns.bytes(count);
    case Scheme::kTopK: return sizeof(Preamble) + (codec.kept(count) * kPairBytes);
    case Scheme::kRandomK: return sizeof(Preamble) + (codec.kept(count) * sizeof(float));
    case Scheme::kDithering: return sizeof(Preamble) + packing_of_levels(codec).bytes(count);
    default: return sizeof(Preamble) + (count * sizeof(float));
  }
}

bool Preamble::is_finite() const { return std::isfinite(scale); }

Preamble Preamble::of(const Buffer& encoded) {
  if (encoded.size < sizeof(Preamble)) throw ProtocolError("a truncated encoding");
  const auto preamble = load<Preamble>(encoded.data);
  if (!preamble.codec || !preamble.codec.is_valid() || preamble.count == 0 ||
      preamble.count > kPartitionValues || preamble.encoded_bytes() != encoded.size) {
    throw ProtocolError("an impossible encoding");
  }
  return preamble;
}

void encode(Preamble& preamble, const float* values, std::byte* encoded) {
  const Codec& codec = preamble.codec;
  const std::span all(values, preamble.count);
  std::byte* const to = encoded + sizeof preamble;
  const auto mean = static_cast<float>(total(all, [](Floats v) { return magnitudes(v); }) /
                                       static_cast<double>(all.size()));
  preamble.scale = !std::isfinite(mean)                 ? kNaN
                   : codec.scheme == Scheme::kDithering ? norm_for(codec, all)
                   : codec.has(Codec::kScaled)          ? mean
                                                        : 1;
  store(encoded, preamble);
  if (!preamble.is_finite()) {
    std::memset(to, 0, preamble.encoded_bytes() - sizeof preamble);
    return;
  }
  switch (codec.scheme) {
    case Scheme::kOneBit:
      return kSigns.pack(all, to, [](Floats v, std::size_t) { return ones_where(v < 0); });
    case Scheme::kTopK: return keep_largest(all, codec.kept(all.size()), to);
    case Scheme::kRandomK:
      return draw_indices(preamble, [&](std::size_t number, std::size_t index) {
        store(to + (number * sizeof(float)), all[index]);
      });
    case Scheme::kDithering: return dither(preamble, all, to);
    default: std::memcpy(to, values, all.size_bytes());
  }
}

void add_decoded(const Preamble& preamble, const std::byte* encoded, float sign, float* values) {
  const std::span all(values, preamble.count);
  const std::byte* const from = encoded + sizeof preamble;
  if (!preamble.is_finite()) {
    std::ranges::fill(all, kNaN);
    return;
  }
  const float scale = sign * preamble.scale;
  const auto add = [&](std::size_t number, std::size_t index) {
    all[index] += sign * load<float>(from + (number * sizeof(float)));
  };
  switch (preamble.codec.scheme) {
    case Scheme::kOneBit: return kSigns.add(from, all, [=](Words) { return Floats{} + scale; });
    case Scheme::kTopK: return add_pairs(from, preamble.codec.kept(all.size()), sign, all);
    case Scheme::kRandomK: return draw_indices(preamble, add);
    case Scheme::kDithering: return add_dithered(preamble, from, scale, all);
    default:
      for (std::size_t index = 0; index < all.size(); ++index) add(index, index);
  }
}

}  // namespace bps
