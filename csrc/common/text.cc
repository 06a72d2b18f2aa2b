#include "common/text.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace bps {
namespace {

template <typename Float>
std::string shortest(Float value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

}  // namespace

std::string exactly(double value) { return shortest(value); }
std::string exactly(float value) { return shortest(value); }

std::string list_ranks(std::vector<std::uint32_t> ranks) {
  std::ranges::sort(ranks);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += cat(first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += cat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string in_seconds(std::chrono::milliseconds duration) {
  const auto tenths = duration.count() / 100;
  return tenths % 10 == 0 ? cat(tenths / 10, " s") : cat(tenths / 10, ".", tenths % 10, " s");
}

std::string quote(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string quoted = "'";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f) {
      quoted += {'\\', 'x', kDigits[code / 16], kDigits[code % 16]};
    } else {
      quoted += letter;
    }
  }
  return quoted + "'";
}

}  // namespace bps
