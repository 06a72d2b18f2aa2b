#pragma once

#include <cstddef>

#include "common/fd.h"

namespace bps {

inline std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

// A mapped memfd. It has no name, so it ends with the last process that maps it.
class Segment {
 public:
  // Pages cost memory only once they are touched.
  explicit Segment(std::size_t size);
  // Maps a peer's segment, and keeps no descriptor. Throws ProtocolError if it could shrink.
  explicit Segment(const Fd& received);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  int fd() const { return fd_.get(); }

  // Gives the whole pages in [begin, end) back to the system.
  void discard(std::size_t begin, std::size_t end) const;

 private:
  Fd fd_;
  std::size_t size_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace bps
