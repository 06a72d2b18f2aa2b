#pragma once

#include <algorithm>
#include <cstddef>

namespace bps {

// Has the processor begin to fetch those bytes, of which there is at least one. After the first few
// lines it goes on by itself. They go into the second-level cache, which takes more lines at once.
inline void prefetch_bytes(const void* start, std::size_t count) {
  constexpr std::size_t kLine = 64, kMost = 512;
  const auto* const bytes = static_cast<const std::byte*>(start);
  count = std::min(count, kMost);
  for (std::size_t at = 0; at < count; at += kLine) __builtin_prefetch(bytes + at, 0, 2);
  __builtin_prefetch(bytes + count - 1, 0, 2);
}

}  // namespace bps
