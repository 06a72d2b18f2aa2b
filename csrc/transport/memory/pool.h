#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "common/buffer.h"
#include "common/forks.h"
#include "transport/memory/segment.h"

namespace bps {

// Buffers in memory that peers on this host can map. They may outlive the job, and any thread may
// release them. A forked child must leave them alone; what it may use comes from results.h.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  struct Location {
    std::uint32_t segment;
    int fd;
    std::uint64_t offset;
  };
  struct Block {
    std::byte* data;
    std::size_t size;
    Location location;
  };

  static std::shared_ptr<Pool> create() { return std::shared_ptr<Pool>(new Pool); }

  // Aligned to kBufferAlignment. Grows rather than waits.
  Buffer allocate(std::size_t size);
  Buffer copy(const Buffer& source);

  // Whole pages, for a caller that decides itself when they can be reused.
  Block take_pages(std::size_t size) { return take(size, page_size()); }
  // If the heap is exhausted, the block may be lost.
  void give_back(const Block& block);

  // Where `buffer` lies, if in this pool.
  std::optional<Location> locate(const Buffer& buffer) const;
  // The whole segment that it lies in; empty if none.
  Buffer segment_of(const Buffer& buffer) const;

  // The allocation that holds `buffer` is neither reused nor given to the system: a peer that was
  // given up for lost may yet read it or write to it.
  void never_reuse(const Buffer& buffer);

  // Gives the system the memory that was not needed since the last call.
  void trim();
  // Gives it all free memory.
  void discard_free();
  // Does that now and whenever a buffer is released.
  void retire();
  // Turns trim() and discard_free() off. Pages that a device has registered would stay in memory
  // all the same.
  void keep_pages();
  void stop_keeping_pages();

  // The memory that may be resident.
  std::size_t footprint() const;

 private:
  // What is known of the free pages in one granule of a segment.
  enum class FreePages : std::uint8_t { kDiscarded, kIdle, kJustReleased };

  struct Arena {
    explicit Arena(std::size_t size);
    // Visits the parts of free ranges that lie in granules of one state, as (begin, end, state).
    template <typename Visit>
    void visit_free(Visit visit) const;

    Segment segment;
    std::map<std::size_t, std::size_t> free;  // begin to end; never adjacent
    std::vector<FreePages> granules;
  };
  // A free range's size, its segment and its begin.
  using SizedRange = std::tuple<std::size_t, std::uint32_t, std::size_t>;

  Pool() = default;
  std::optional<Block> whole_segment(const std::byte* data) const;
  Block take(std::size_t size, std::size_t alignment);
  SizedRange best_fit(std::size_t size, std::size_t alignment);
  SizedRange grow(std::size_t size);
  void add_free(std::uint32_t segment, std::size_t begin, std::size_t end);
  void remove_free(std::uint32_t segment, std::size_t begin, std::size_t end);

  const unsigned forks_at_start_ = fork_depth();
  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::set<SizedRange> free_by_size_;
  std::set<const std::byte*> never_reused_;
  bool keeps_pages_ = false;
  bool retired_ = false;
};

}  // namespace bps
