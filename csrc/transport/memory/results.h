#pragma once

#include "transport/memory/pool.h"

// The memory of results, which a program may keep, and which must behave like ordinary memory in a
// fork. A large result lies in a pool, where peers write it. A fork turns it into a copy-on-write
// mapping of the same pages, in both processes, and the pages are not reused while the child lives.
// Every function may be called from any thread.
namespace bps {

// Memory for a result: whole pages of the pool, or ordinary memory if the result is small.
// A forked child has the result once its first OutputClaim has ended.
Buffer allocate_result(Pool& pool, std::size_t size);

// Says that peers or a device may write to `output`, which may be any memory. If that lies in a
// result, a fork leaves the result shared, and gives the child a copy. `output` must outlive this.
class OutputClaim {
 public:
  OutputClaim() = default;
  explicit OutputClaim(const Buffer& output);
  OutputClaim(OutputClaim&& other) noexcept : result_(std::exchange(other.result_, nullptr)) {}
  OutputClaim& operator=(OutputClaim other) noexcept {
    std::swap(result_, other.result_);
    return *this;
  }
  ~OutputClaim();

 private:
  const std::byte* result_ = nullptr;
};

// The longest part of a segment around `buffer` that this process still shares with its peers.
// Empty if `buffer` lies outside the pool, or in a result that a fork has made private.
Buffer shared_range_around(const Pool& pool, const Buffer& buffer);

// Gives the pools the pages of released results whose last forked child has gone.
void reclaim_from_children();

}  // namespace bps
