#include "transport/memory/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

namespace bps {
namespace {

constexpr std::size_t kAlignment = 64;
// Segments double between these sizes, since each costs every peer a mapping.
constexpr std::size_t kSmallestSegment = std::size_t{64} << 20U;
constexpr std::size_t kLargestStep = std::size_t{1} << 30U;

std::size_t block_size(std::size_t size) {
  return round_up(std::max(size, kAlignment), kAlignment);
}

struct Registry {
  std::mutex mutex;
  std::set<Pool*> pools;
};

// Never destroyed: TensorFlow may release a result after static destructors have run.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

std::shared_ptr<Pool> Pool::create() {
  [[maybe_unused]] static const int installed =
      pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  std::shared_ptr<Pool> pool(new Pool);
  const std::scoped_lock lock(registry().mutex);
  registry().pools.insert(pool.get());
  return pool;
}

Pool::~Pool() {
  const std::scoped_lock lock(registry().mutex);
  registry().pools.erase(this);
}

// Taking the lowest address that fits reuses what is still in the cache, and leaves what is not
// needed at the end of a segment, where trim() finds it.
Buffer Pool::allocate(std::size_t size) {
  const std::size_t wanted = block_size(size);
  const std::scoped_lock lock(mutex_);
  for (const auto& arena : arenas_) {
    for (const auto& [begin, end] : arena->free) {
      if (end - begin >= wanted) return carve(*arena, begin, size);
    }
  }
  return carve(grow(wanted), 0, size);
}

Buffer Pool::copy(const Buffer& source) {
  Buffer buffer = allocate(source.size);
  std::memcpy(buffer.data, source.data, source.size);
  return buffer;
}

Pool::Arena& Pool::grow(std::size_t size) {
  std::size_t total = 0;
  for (const auto& arena : arenas_) total += arena->segment.size();
  const std::size_t step = std::clamp(total, kSmallestSegment, kLargestStep);
  return *arenas_.emplace_back(
      std::make_unique<Arena>(round_up(std::max(size, step), kSmallestSegment)));
}

Buffer Pool::carve(Arena& arena, std::size_t begin, std::size_t size) {
  struct Lease {
    std::shared_ptr<Pool> pool;
    Arena& arena;
    std::size_t begin, end;
    Lease(std::shared_ptr<Pool> from, Arena& in, std::size_t first, std::size_t last)
        : pool(std::move(from)), arena(in), begin(first), end(last) {}
    Lease(const Lease&) = delete;
    ~Lease() { pool->release(arena, begin, end); }
  };
  const std::size_t end = begin + block_size(size);
  auto lease = std::make_shared<Lease>(shared_from_this(), arena, begin, end);
  auto range = arena.free.extract(begin);
  range.key() = end;
  if (end < range.mapped()) arena.free.insert(std::move(range));
  arena.needed = std::max(arena.needed, end);
  arena.touched = std::max(arena.touched, end);
  return {arena.segment.data() + begin, size, std::move(lease)};
}

void Pool::release(Arena& arena, std::size_t begin, std::size_t end) {
  const std::scoped_lock lock(mutex_);
  const auto unusable = never_reused_.lower_bound(arena.segment.data() + begin);
  if (unusable != never_reused_.end() && std::less{}(*unusable, arena.segment.data() + end)) return;
  auto next = arena.free.lower_bound(begin);
  if (next != arena.free.end() && next->first == end) {
    end = next->second;
    next = arena.free.erase(next);
  }
  if (next != arena.free.begin() && std::prev(next)->second == begin) {
    begin = std::prev(next)->first;
  }
  arena.free[begin] = end;
  if (retired_ && !inherited_) arena.segment.discard(begin, end);
}

void Pool::never_reuse(const Buffer& buffer) {
  const std::scoped_lock lock(mutex_);
  if (!buffer.empty()) never_reused_.insert(buffer.data);
}

std::optional<Pool::Location> Pool::locate(const Buffer& buffer) const {
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.data);
  const std::scoped_lock lock(mutex_);
  for (std::uint32_t index = 0; index < arenas_.size(); ++index) {
    const Segment& segment = arenas_[index]->segment;
    const std::uintptr_t offset = address - reinterpret_cast<std::uintptr_t>(segment.data());
    if (offset < segment.size()) return Location{index, segment.fd(), offset};
  }
  return std::nullopt;
}

Buffer Pool::segment_of(const Buffer& buffer) const {
  const std::optional<Location> place = locate(buffer);
  if (!place) return {};
  const std::scoped_lock lock(mutex_);
  const Segment& segment = arenas_[place->segment]->segment;
  return {segment.data(), segment.size(), nullptr};
}

std::size_t Pool::Arena::end_of_use() const {
  const bool free_tail = !free.empty() && free.rbegin()->second == segment.size();
  return free_tail ? free.rbegin()->first : segment.size();
}

void Pool::keep_pages() {
  const std::scoped_lock lock(mutex_);
  keeps_pages_ = true;
}

void Pool::stop_keeping_pages() {
  const std::scoped_lock lock(mutex_);
  keeps_pages_ = false;
  if (inherited_) return;
  for (const auto& arena : arenas_) arena->segment.discard(arena->touched, arena->segment.size());
}

void Pool::trim() {
  const std::scoped_lock lock(mutex_);
  if (keeps_pages_) return;
  for (const auto& arena : arenas_) {
    arena->segment.discard(arena->needed, arena->touched);
    arena->touched = arena->needed;
    arena->needed = arena->end_of_use();
  }
}

void Pool::retire() {
  const std::scoped_lock lock(mutex_);
  retired_ = true;
  for (const auto& arena : arenas_) {
    for (const auto& [begin, end] : arena->free) arena->segment.discard(begin, end);
  }
}

std::size_t Pool::footprint() const {
  const std::scoped_lock lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& arena : arenas_) bytes += arena->touched;
  return bytes;
}

// A fork shares these mappings instead of copying them. A private mapping of the same file would
// protect the parent but still show the child each later reuse, so the buffers in use are copied.
void Pool::before_fork() {
  registry().mutex.lock();
  for (Pool* pool : registry().pools) {
    pool->mutex_.lock();
    if (pool->inherited_) continue;
    for (const auto& arena : pool->arenas_) {
      const Segment& segment = arena->segment;
      arena->snapshot = mmap(nullptr, segment.size(), PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (arena->snapshot == MAP_FAILED) continue;
      std::size_t used = 0;
      const auto copy_up_to = [&](std::size_t end) {
        std::memcpy(static_cast<std::byte*>(arena->snapshot) + used, segment.data() + used,
                    end - used);
      };
      for (const auto& [begin, end] : arena->free) {
        copy_up_to(begin);
        used = end;
      }
      copy_up_to(segment.size());
    }
  }
}

void Pool::after_fork(bool in_child) {
  for (Pool* pool : registry().pools) {
    for (const auto& arena : pool->arenas_) {
      void* const snapshot = std::exchange(arena->snapshot, nullptr);
      const Segment& segment = arena->segment;
      const std::size_t size = segment.size();
      if (snapshot == MAP_FAILED && in_child) {
        // Out of address space: at least keep the child's writes from the parent.
        std::ignore = mmap(segment.data(), size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
                           segment.fd(), 0);
      }
      if (snapshot == nullptr || snapshot == MAP_FAILED) continue;
      if (in_child) {
        mremap(snapshot, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, segment.data());
      } else {
        munmap(snapshot, size);
      }
    }
    pool->inherited_ = pool->inherited_ || in_child;
    pool->mutex_.unlock();
  }
  registry().mutex.unlock();
}

}  // namespace bps
