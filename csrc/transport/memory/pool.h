#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "common/buffer.h"
#include "transport/memory/segment.h"

namespace bps {

// Buffers in memory that peers on this host can map. Results are handed to the user in them, so
// they outlive the job, any thread may release them, and a forked child gets a private copy.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  struct Location {
    std::uint32_t segment;
    int fd;
    std::uint64_t offset;
  };

  static std::shared_ptr<Pool> create();
  ~Pool();

  // Aligned to 64 bytes, as TensorFlow requires. Grows rather than waits.
  Buffer allocate(std::size_t size);
  Buffer copy(const Buffer& source);

  // Where `buffer` lies, if in this pool.
  std::optional<Location> locate(const Buffer& buffer) const;
  // The whole segment that it lies in; empty if none.
  Buffer segment_of(const Buffer& buffer) const;

  // The allocation that holds `buffer` is never reused: a peer that was given up for lost may yet
  // write to it.
  void never_reuse(const Buffer& buffer);

  // Gives the system the memory that was not needed since the last call.
  void trim();
  // Turns trim() off. Pages that a device has registered would stay in memory all the same.
  void keep_pages();
  // Also gives back the pages that only the device has touched.
  void stop_keeping_pages();
  // Gives it all free memory, now and whenever a buffer is released.
  void retire();

  // The memory that may be resident.
  std::size_t footprint() const;

 private:
  struct Arena {
    explicit Arena(std::size_t size) : segment(size), free{{0, size}} {}
    std::size_t end_of_use() const;

    Segment segment;
    std::map<std::size_t, std::size_t> free;  // begin to end; never adjacent
    std::size_t touched = 0;                  // no page beyond this is resident
    std::size_t needed = 0;                   // the highest end in use since the last trim
    void* snapshot = nullptr;                 // during a fork
  };

  Pool() = default;
  Arena& grow(std::size_t size);
  Buffer carve(Arena& arena, std::size_t begin, std::size_t size);
  void release(Arena& arena, std::size_t begin, std::size_t end);

  static void before_fork();
  static void after_fork(bool in_child);

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::set<const std::byte*> never_reused_;
  bool keeps_pages_ = false;
  bool retired_ = false;
  bool inherited_ = false;  // in a forked child: the segments are the parent's
};

}  // namespace bps
