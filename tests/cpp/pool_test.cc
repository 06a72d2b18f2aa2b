#include "transport/memory/pool.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

namespace bps {
namespace {

bool filled_with(const Buffer& buffer, std::byte value) {
  return std::all_of(buffer.data, buffer.data + buffer.size, [=](auto b) { return b == value; });
}

TEST_CASE("pool: buffers are aligned, never overlap, and coalesce, from any thread") {
  const auto pool = Pool::create();
  std::atomic<int> faults = 0;
  const auto churn = [&](unsigned seed) {
    std::mt19937 random(seed);
    std::vector<Buffer> held(16);
    for (int turn = 0; turn < 1000; ++turn) {
      const std::size_t place = random() % held.size();
      const auto mark = static_cast<std::byte>((seed * held.size()) + place);
      faults += !filled_with(held[place], mark);
      held[place] = pool->allocate(random() % 9000);
      faults += reinterpret_cast<std::uintptr_t>(held[place].data) % 64 != 0;
      std::fill_n(held[place].data, held[place].size, mark);
      if (turn % 100 == 0) pool->trim();
    }
  };
  std::thread other(churn, 1);
  churn(2);
  other.join();
  CHECK(faults == 0);
  const auto whole = pool->locate(pool->allocate(64 << 20));
  CHECK((whole && whole->segment == 0 && whole->offset == 0));
}

TEST_CASE("pool: memory is reused, and given back after a whole interval unused") {
  const auto pool = Pool::create();
  const Buffer kept = pool->allocate(5000);
  std::memset(kept.data, 9, kept.size);
  const std::byte* first = pool->allocate(1 << 20).data;
  CHECK(pool->allocate(1 << 20).data == first);
  pool->trim();
  CHECK(pool->footprint() > 1 << 20);
  pool->trim();
  CHECK(pool->footprint() < 8192);
  CHECK(filled_with(kept, std::byte{9}));
}

TEST_CASE("pool: a buffer outlives its retired pool") {
  auto pool = Pool::create();
  Buffer neighbour = pool->allocate(100);
  const Buffer kept = pool->allocate(10000);
  std::memset(kept.data, 5, kept.size);
  CHECK(!pool->locate(Buffer::of_text("elsewhere")));
  pool->retire();
  pool.reset();
  neighbour = {};
  CHECK(filled_with(kept, std::byte{5}));
}

}  // namespace
}  // namespace bps
