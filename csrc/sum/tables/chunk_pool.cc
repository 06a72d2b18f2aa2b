#include "sum/tables/chunk_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace bps {
namespace {

// Linux backs only the pages that are touched. A slab is large so that most of it is aligned.
constexpr std::size_t kFirstSlabBytes = std::size_t{4} << 20U;
constexpr std::size_t kSlabBytes = std::size_t{32} << 20U;

}  // namespace

std::byte* ChunkPool::take(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::byte*& first_free = free_[bytes];
  std::byte* chunk = first_free;
  if (chunk != nullptr) {
    std::memcpy(static_cast<void*>(&first_free), chunk, sizeof first_free);
  } else {
    if (unused_.size() < bytes) add_slab(bytes);
    chunk = unused_.data();
    unused_ = unused_.subspan(bytes);
  }
  ++taken_;
  return chunk;
}

void ChunkPool::give_back(std::byte* chunk, std::size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  std::byte*& first_free = free_.find(bytes)->second;
  std::memcpy(chunk, static_cast<const void*>(&first_free), sizeof first_free);
  first_free = chunk;
  if (--taken_ == 0) unmap_all();
}

// A small table keeps small pages, which waste less.
void ChunkPool::add_slab(std::size_t least_bytes) {
  const std::size_t bytes = std::max(slabs_.empty() ? kFirstSlabBytes : kSlabBytes, least_bytes);
  std::span<std::byte>& slab = slabs_.emplace_back();
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    slabs_.pop_back();
    throw std::bad_alloc();
  }
  if (slabs_.size() > 1) madvise(start, bytes, MADV_HUGEPAGE);  // only a wish
  unused_ = slab = {static_cast<std::byte*>(start), bytes};
}

void ChunkPool::unmap_all() noexcept {
  for (const std::span<std::byte> slab : slabs_) munmap(slab.data(), slab.size());
  slabs_.clear();
  free_.clear();
  unused_ = {};
}

}  // namespace bps
