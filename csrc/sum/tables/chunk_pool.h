#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <span>
#include <vector>

namespace bps {

// Memory for one table's rows, in huge pages: with small ones, much of a look-up's time would go to
// translating its address. Any number of threads may use it at once. It must outlive its chunks.
class ChunkPool {
 public:
  ChunkPool() = default;
  ChunkPool(const ChunkPool&) = delete;
  ~ChunkPool() { unmap_all(); }

  // `bytes` is a multiple of 8. Throws std::bad_alloc.
  std::byte* take(std::size_t bytes);
  // The chunk is used again. Once all are back, the memory goes back to the system.
  void give_back(std::byte* chunk, std::size_t bytes) noexcept;

 private:
  void add_slab(std::size_t least_bytes);
  void unmap_all() noexcept;

  std::mutex mutex_;  // guards the rest
  std::vector<std::span<std::byte>> slabs_;
  std::span<std::byte> unused_;             // of the last slab
  std::map<std::size_t, std::byte*> free_;  // by size; each free chunk begins with the next
  std::size_t taken_ = 0;
};

}  // namespace bps
