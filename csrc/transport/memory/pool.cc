#include "transport/memory/pool.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace bps {
namespace {

// Segments double between these sizes, since each costs every peer a mapping.
constexpr std::size_t kSmallestSegment = std::size_t{64} << 20U;
constexpr std::size_t kLargestStep = std::size_t{1} << 30U;
// The unit in which the pool remembers how long memory has been free.
constexpr std::size_t kGranule = std::size_t{256} << 10U;

}  // namespace

Pool::Arena::Arena(std::size_t size)
    : segment(size), granules(size / kGranule, FreePages::kDiscarded) {}

template <typename Visit>
void Pool::Arena::visit_free(Visit visit) const {
  for (const auto& [first, last] : free) {
    for (std::size_t begin = first, end = first; begin < last; begin = end) {
      const FreePages state = granules[begin / kGranule];
      while (end < last && granules[end / kGranule] == state) {
        end = std::min(round_up(end + 1, kGranule), last);
      }
      visit(begin, end, state);
    }
  }
}

Buffer Pool::allocate(std::size_t size) {
  struct Lease {
    std::shared_ptr<Pool> pool;
    Block block;
    Lease(std::shared_ptr<Pool> from, std::size_t size)
        : pool(std::move(from)), block(pool->take(size, kBufferAlignment)) {}
    Lease(const Lease&) = delete;
    ~Lease() { pool->give_back(block); }
  };
  auto lease = std::make_shared<Lease>(shared_from_this(), size);
  std::byte* const data = lease->block.data;
  return {data, size, std::move(lease)};
}

Buffer Pool::copy(const Buffer& source) {
  Buffer buffer = allocate(source.size);
  std::memcpy(buffer.data, source.data, source.size);
  return buffer;
}

Pool::Block Pool::take(std::size_t size, std::size_t alignment) {
  size = round_up(std::max(size, alignment), alignment);
  const std::scoped_lock lock(mutex_);
  const auto [length, index, first] = best_fit(size, alignment);
  const std::size_t begin = round_up(first, alignment);
  remove_free(index, first, first + length);
  add_free(index, first, begin);
  add_free(index, begin + size, first + length);
  const Segment& segment = arenas_[index]->segment;
  return {segment.data() + begin, size, {index, segment.fd(), begin}};
}

// Takes the smallest range, and of equal ones the first. A program that repeats its exchanges then
// gets the same memory again, which is resident and may be in the cache.
Pool::SizedRange Pool::best_fit(std::size_t size, std::size_t alignment) {
  for (const std::size_t least : {size, size + alignment}) {
    const auto found = free_by_size_.lower_bound({least, 0, 0});
    if (found == free_by_size_.end()) break;
    const auto [length, index, begin] = *found;
    if (round_up(begin, alignment) + size <= begin + length) return *found;
  }
  return grow(size);
}

Pool::SizedRange Pool::grow(std::size_t size) {
  std::size_t total = 0;
  for (const auto& arena : arenas_) total += arena->segment.size();
  const std::size_t step = std::clamp(total, kSmallestSegment, kLargestStep);
  const std::size_t length = round_up(std::max(size, step), kSmallestSegment);
  const auto index = static_cast<std::uint32_t>(arenas_.size());
  arenas_.push_back(std::make_unique<Arena>(length));
  add_free(index, 0, length);
  return {length, index, 0};
}

void Pool::give_back(const Block& block) {
  if (fork_depth() != forks_at_start_) return;  // the segments are the parent's
  const std::scoped_lock lock(mutex_);
  const auto unusable = never_reused_.lower_bound(block.data);
  if (unusable != never_reused_.end() && std::less{}(*unusable, block.data + block.size)) return;

  const std::uint32_t index = block.location.segment;
  Arena& arena = *arenas_[index];
  std::size_t begin = block.location.offset;
  std::size_t end = begin + block.size;
  if (!retired_) {
    std::fill(arena.granules.data() + (begin / kGranule),
              arena.granules.data() + divide_up(end, kGranule), FreePages::kJustReleased);
  }
  const auto next = arena.free.lower_bound(begin);
  const std::size_t last = next != arena.free.end() && next->first == end ? next->second : end;
  if (next != arena.free.begin() && std::prev(next)->second == begin) {
    const std::size_t first = std::prev(next)->first;
    remove_free(index, first, begin);
    begin = first;
  }
  remove_free(index, end, last);
  try {
    add_free(index, begin, last);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): destructors call this
  }
  if (retired_) arena.segment.discard(begin, last);
}

void Pool::add_free(std::uint32_t segment, std::size_t begin, std::size_t end) {
  if (begin == end) return;
  arenas_[segment]->free.emplace(begin, end);
  free_by_size_.emplace(end - begin, segment, begin);
}

void Pool::remove_free(std::uint32_t segment, std::size_t begin, std::size_t end) {
  if (begin == end) return;
  arenas_[segment]->free.erase(begin);
  free_by_size_.erase({end - begin, segment, begin});
}

void Pool::never_reuse(const Buffer& buffer) {
  const std::scoped_lock lock(mutex_);
  if (!buffer.empty()) never_reused_.insert(buffer.data);
}

std::optional<Pool::Block> Pool::whole_segment(const std::byte* data) const {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::scoped_lock lock(mutex_);
  for (std::uint32_t index = 0; index < arenas_.size(); ++index) {
    const Segment& segment = arenas_[index]->segment;
    if (address - reinterpret_cast<std::uintptr_t>(segment.data()) < segment.size()) {
      return Block{segment.data(), segment.size(), {index, segment.fd(), 0}};
    }
  }
  return std::nullopt;
}

std::optional<Pool::Location> Pool::locate(const Buffer& buffer) const {
  std::optional<Block> segment = whole_segment(buffer.data);
  if (!segment) return std::nullopt;
  segment->location.offset = static_cast<std::uint64_t>(buffer.data - segment->data);
  return segment->location;
}

Buffer Pool::segment_of(const Buffer& buffer) const {
  const std::optional<Block> segment = whole_segment(buffer.data);
  return segment ? Buffer{segment->data, segment->size, nullptr} : Buffer{};
}

void Pool::keep_pages() {
  const std::scoped_lock lock(mutex_);
  keeps_pages_ = true;
}

// The device has made every page of its segments resident, whether it was used or not.
void Pool::stop_keeping_pages() {
  const std::scoped_lock lock(mutex_);
  keeps_pages_ = false;
  for (const auto& arena : arenas_) std::ranges::fill(arena->granules, FreePages::kIdle);
}

void Pool::trim() {
  const std::scoped_lock lock(mutex_);
  if (keeps_pages_) return;
  for (const auto& arena : arenas_) {
    arena->visit_free([&](std::size_t begin, std::size_t end, FreePages state) {
      if (state == FreePages::kIdle) arena->segment.discard(begin, end);
    });
    for (FreePages& state : arena->granules) {
      state = state == FreePages::kJustReleased ? FreePages::kIdle : FreePages::kDiscarded;
    }
  }
}

void Pool::discard_free() {
  trim();
  trim();
}

void Pool::retire() {
  {
    const std::scoped_lock lock(mutex_);
    retired_ = true;
  }
  discard_free();
}

std::size_t Pool::footprint() const {
  const std::scoped_lock lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& arena : arenas_) {
    bytes += arena->segment.size();
    arena->visit_free([&](std::size_t begin, std::size_t end, FreePages state) {
      if (state == FreePages::kDiscarded) bytes -= end - begin;
    });
  }
  return bytes;
}

}  // namespace bps
