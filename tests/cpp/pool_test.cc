#include "transport/memory/pool.h"

#include <doctest/doctest.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include "transport/memory/results.h"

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

TEST_CASE("pool: the memory between kept buffers goes back, but not what a lost peer was given") {
  const auto pool = Pool::create();
  std::vector<Buffer> held;
  for (int count = 0; count < 12; ++count) {
    held.push_back(pool->allocate((1 << 20) + 64));
    std::memset(held.back().data, 3, held.back().size);
  }
  const Buffer abandoned{held[5].data, held[5].size};
  pool->never_reuse(abandoned.slice(4096, 64));
  held = {held[2], held[11]};
  pool->trim();
  pool->trim();
  struct stat file{};
  REQUIRE(fstat(pool->locate(held[0]).value_or(Pool::Location{}).fd, &file) == 0);
  CHECK(file.st_blocks * 512 < 4 << 20);
  for (const Buffer& each : {held[0], held[1], abandoned}) CHECK(filled_with(each, std::byte{3}));
}

TEST_CASE("pool: a fork makes a result private, and its pages come back after the child") {
  const auto pool = Pool::create();
  CHECK(!pool->locate(allocate_result(*pool, 1024)));
  const Buffer before = pool->allocate(100);
  Buffer result = allocate_result(*pool, 1 << 20);
  const Buffer unfinished = allocate_result(*pool, 1 << 20);
  const std::byte* const place = result.data;
  {
    const OutputClaim filling(result);
  }
  const pid_t child = fork();
  if (child == 0) _exit(0);
  REQUIRE(waitpid(child, nullptr, 0) == child);

  CHECK(shared_range_around(*pool, result.slice(4096, 64)).empty());
  CHECK(shared_range_around(*pool, before).size == page_size());
  CHECK(shared_range_around(*pool, unfinished).data == unfinished.data);
  result = {};
  CHECK(shared_range_around(*pool, before).size == 64 << 20);
  CHECK(allocate_result(*pool, 1 << 20).data == place);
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
