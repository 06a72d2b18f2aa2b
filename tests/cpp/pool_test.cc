#include "transport/memory/pool.h"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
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

// A sanitizer needs descriptors, mappings and memory of its own.
#ifndef BPS_SANITIZED
Buffer finished_result(Pool& pool, std::byte value) {
  const Buffer result = allocate_result(pool, 1 << 20);
  const OutputClaim filling(result);
  std::fill_n(result.data, result.size, value);
  return result;
}

// Whether `check` returns true in a forked child, which may also crash.
template <typename Check>
bool holds_in_child(Check check) {
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    for (const int number : {SIGSEGV, SIGABRT}) std::ignore = std::signal(number, SIG_DFL);
    _exit([&]() noexcept { return check(); }() ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

TEST_CASE("pool: a child gets its copy of a claimed result without a spare descriptor") {
  CHECK(holds_in_child([] {
    const Buffer result = finished_result(*Pool::create(), std::byte{1});
    const OutputClaim unfinished(result);
    const rlimit none{};
    const auto reads_and_writes = [&] {
      const bool is_right = filled_with(result, std::byte{1});
      std::fill_n(result.data, result.size, std::byte{2});
      return is_right;
    };
    return setrlimit(RLIMIT_NOFILE, &none) == 0 && holds_in_child(reads_and_writes) &&
           holds_in_child(reads_and_writes) && filled_with(result, std::byte{1});
  }));
}

TEST_CASE("pool: a child cannot write to its parent's result when the mappings have run out") {
  CHECK(holds_in_child([] {
    const auto pool = Pool::create();
    const Buffer before = pool->allocate(100);
    const Buffer result = finished_result(*pool, std::byte{1});
    const std::size_t bytes = page_size() << 18U;
    auto* const pages = static_cast<std::byte*>(
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (pages == MAP_FAILED) return false;
    for (std::size_t at = 0; at < bytes; at += 2 * page_size()) {
      if (mprotect(pages + at, page_size(), PROT_READ) != 0) break;
    }
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);  // for the warning
    holds_in_child([&] { return std::fill_n(result.data, result.size, std::byte{2}) != nullptr; });
    return filled_with(result, std::byte{1});
  }));
}

TEST_CASE("pool: forking and releasing work when the heap is exhausted") {
  CHECK(holds_in_child([] {
    const auto pool = Pool::create();
    Buffer result = finished_result(*pool, std::byte{1});
    Buffer between = pool->allocate(100);
    const Buffer after = pool->allocate(100);
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{pages * page_size(), pages * page_size()};
    if (setrlimit(RLIMIT_AS, &limit) != 0) return false;
    const auto exhaust_heap = [] {
      for (std::size_t size = 1 << 20; size > 0; size = size > 1024 ? size / 2 : size - 8) {
        // NOLINTNEXTLINE(*-no-malloc): `new` would throw
        for (void* volatile taken = &size; taken != nullptr;) taken = std::malloc(size);
      }
    };
    exhaust_heap();
    between = {};
    exhaust_heap();
    const bool is_right = holds_in_child([&] { return filled_with(result, std::byte{1}); });
    exhaust_heap();
    result = {};
    return is_right;
  }));
}
#endif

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
