#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <span>
#include <vector>

#include "common/status.h"
#include "transport/memory/segment.h"

namespace bps {

// A stream of bytes in shared memory, from one writer to one reader. Each end has its own Ring
// over the same segment, and distrusts the other's counter.
class Ring {
 public:
  static constexpr std::size_t kCapacity = std::size_t{64} << 10U;

  Ring() : segment_(sizeof(Shared)) {}
  explicit Ring(const Fd& received) : segment_(received) {
    if (segment_.size() != sizeof(Shared)) throw ProtocolError("a ring of the wrong size");
  }

  int fd() const { return segment_.fd(); }

  // The writer's end. The reader sees nothing before publish().
  bool has_room(std::size_t size) {
    if (position_ + size - other_end_ <= kCapacity) return true;
    other_end_ = shared().read.load(std::memory_order_acquire);
    return position_ + size - other_end_ <= kCapacity;
  }

  void write(std::span<const std::byte> bytes) {
    if (bytes.empty()) return;
    const std::size_t start = position_ % kCapacity;
    const std::size_t first = std::min(bytes.size(), kCapacity - start);
    std::memcpy(&shared().bytes[start], bytes.data(), first);
    std::memcpy(shared().bytes.data(), bytes.data() + first, bytes.size() - first);
    position_ += bytes.size();
  }

  // Returns whether the reader asked to be woken. This store and load, and those in
  // request_wake(), are sequentially consistent so that at least one end sees the other's.
  bool publish() {
    shared().written.store(position_);
    return shared().wake.load() != 0 && shared().wake.exchange(0) != 0;
  }

  // The reader's end. Replaces `into` by all that was published, if there is any.
  bool read(std::vector<std::byte>& into) {
    const std::uint64_t size = shared().written.load(std::memory_order_acquire) - position_;
    if (size == 0) return false;
    if (size > kCapacity) throw ProtocolError("a ring that holds more than it can");
    const std::byte* bytes = shared().bytes.data();
    const std::size_t start = position_ % kCapacity;
    const std::size_t first = std::min<std::size_t>(size, kCapacity - start);
    into.assign(bytes + start, bytes + start + first);
    into.insert(into.end(), bytes, bytes + (size - first));
    position_ += size;
    shared().read.store(position_, std::memory_order_release);
    return true;
  }

  // Returns false if there is something to read already.
  bool request_wake() {
    shared().wake.store(1);
    return shared().written.load() == position_;
  }

  void withdraw_request() { shared().wake.store(0, std::memory_order_relaxed); }

 private:
  struct Shared {
    alignas(64) std::atomic<std::uint64_t> written;
    alignas(64) std::atomic<std::uint64_t> read;
    alignas(64) std::atomic<std::uint32_t> wake;
    alignas(64) std::array<std::byte, kCapacity> bytes;
  };

  Shared& shared() const { return *reinterpret_cast<Shared*>(segment_.data()); }

  Segment segment_;
  std::uint64_t position_ = 0;
  std::uint64_t other_end_ = 0;  // the reader's position, when the writer last looked
};

}  // namespace bps
