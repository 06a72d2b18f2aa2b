#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cluster.h"
#include "sum/tables/chunk_pool.h"
#include "sum/tables/host_memory.h"
#include "sum/tables/table_store.h"
#include "worker/tables/table_call.h"

namespace bps::testing {
namespace {

constexpr TableDefinition kCounters{.dim = 24};  // SGD, from zeros
constexpr std::size_t kTableIds = 6000;          // several messages for each shard

void finish(Worker& worker, TableCall& call) {
  call.submit(true);
  for (const auto end = Clock::now() + kDeadline; !worker.wait(call.ended(), Milliseconds(20));) {
    if (Clock::now() > end) FAIL("a call of a table did not end");
  }
}

// One rank's view of a table whose buckets are dealt to `count` processes.
class TableUser {
 public:
  TableUser(Worker& worker, PeerId rank, PeerId count) : worker_(worker), rank_(rank) {
    for (PeerId bucket = 0; bucket < kBuckets; ++bucket) shards_[bucket] = bucket % count;
    std::iota(ids_.begin(), ids_.end(), -10);
  }

  // Adds `amount` to every value, without waiting for the other ranks.
  Status add(float amount) {
    TableRequest request{.definition = kCounters,
                         .version = {.job = 1, .count = ++pushes_},
                         .rate = 1,
                         .action = TableAction::kStage,
                         .flags = TableRequest::kAlone,
                         .position = rank_};
    TableCall stage(worker_, "counters");
    const std::vector<float> gradients(kTableIds * kCounters.dim, -amount);
    stage.add_rows(request, ids_, gradients.data(), 1, std::array{TableCall::Shards(shards_)});
    finish(worker_, stage);
    if (!stage.ended().status().ok()) return stage.ended().status();

    request.action = TableAction::kApply;
    std::map<PeerId, std::vector<std::uint16_t>> buckets;
    for (std::uint16_t each = 0; each < kBuckets; ++each) buckets[shards_[each]].push_back(each);
    TableCall apply(worker_, "counters");
    for (const auto& [shard, own] : buckets) {
      apply.add(shard, request, std::as_bytes(std::span(own)), 0);
    }
    finish(worker_, apply);
    return apply.ended().status();
  }

  std::vector<float> pull() {
    TableCall call(worker_, "counters");
    call.add_pull(kCounters, ids_, shards_);
    finish(worker_, call);
    REQUIRE(call.ended().status().ok());
    std::vector<float> rows(kTableIds * kCounters.dim);
    call.write_pulled(rows.data());
    return rows;
  }

 private:
  Worker& worker_;
  PeerId rank_;
  std::uint64_t pushes_ = 0;
  std::array<PeerId, kBuckets> shards_{};
  std::vector<std::int64_t> ids_ = std::vector<std::int64_t>(kTableIds);
};

Shape shape_for_tables() { return {{{0}, {1}}, {1, 1, 1}}; }

TEST_CASE("ranks that push and pull a table at once lose no update, and see no half row") {
  for (const Way way : {Way::kShm, Way::kEager, Way::kThreads}) {
    const Cluster cluster(way, shape_for_tables());
    std::array users{TableUser(*cluster.workers[0], 0, 3), TableUser(*cluster.workers[1], 1, 3)};
    const auto train = [](TableUser& user, float amount) {
      for (int step = 0; step < 4; ++step) {
        CHECK(user.add(amount).ok());
        const std::vector<float> rows = user.pull();
        std::size_t torn = 0;
        for (std::size_t at = 0; at < rows.size(); ++at) {
          torn += rows[at] == rows[at - at % kCounters.dim] ? 0 : 1;
        }
        CHECK(torn == 0);
      }
    };
    std::thread other(train, std::ref(users[1]), 100.0F);
    train(users[0], 1);
    other.join();
    CHECK((users[0].pull() == std::vector<float>(kTableIds * kCounters.dim, 404)));
  }
}

TEST_CASE("a worker that leaves serves its rows until their readers have left too") {
  for (const Way way : {Way::kShm, Way::kThreads}) {
    const Cluster cluster(way, shape_for_tables());
    TableUser user(*cluster.workers[0], 0, 2);
    cluster.workers[1]->leave({0});
    CHECK(user.add(3).ok());
    CHECK(user.pull().back() == 3);
    CHECK_FALSE(cluster.workers[1]->closed().done());
    cluster.workers[0]->leave({1});
    for (const auto& worker : cluster.workers) CHECK(worker->closed().wait_for(kDeadline));
  }
}

TEST_CASE("a call of a table ends in an error if a holder fails meanwhile") {
  for (const Way way : {Way::kShm, Way::kThreads}) {
    const Cluster cluster(way, shape_for_tables());
    TableUser user(*cluster.workers[0], 0, 3);
    Status status = user.add(1);
    std::thread failing([&] { cluster.servers[0]->abort(Code::kPeerLost, "gave up"); });
    try {
      while (status.ok()) status = user.add(1);
    } catch (const Error& error) {
      status = error.status();
    }
    failing.join();
    CHECK_MESSAGE(status.message.ends_with("process 2 gave up"), status.message);
  }
}

TEST_CASE("a writer gets each order once, and copies buckets while they are pushed to") {
  const auto orders = std::make_shared<SaveOrders>();
  auto store = std::make_shared<TableStore>(orders);
  const SaveOrder order{store, "counters", kCounters, "text"};
  orders->add(order);
  CHECK(orders->size() == 0);  // it has no writer yet
  const int semaphore = orders->open();
  constexpr std::uint64_t kPushes = 200;
  std::jthread engine([&] {
    Buffer unused;
    for (std::uint64_t count = 1; count <= kPushes; ++count) {
      const TableRequest apply{.definition = kCounters,
                               .version = {.job = 1, .count = count},
                               .action = TableAction::kApply};
      store->serve({apply, "counters", {}, {7}}, nullptr, unused);
      orders->add(order);
    }
  });
  for (std::uint64_t count = 1; count <= kPushes; ++count) {
    eventfd_t one = 0;
    REQUIRE(eventfd_read(semaphore, &one) == 0);
    BucketState state;
    std::memcpy(&state, orders->first().value_or(SaveOrder{}).snapshot(7, 0).data, sizeof state);
    CHECK(state.now.version.count >= count);
    orders->remove_first();
  }
  engine.join();
  CHECK(orders->size() == 0);
  store.reset();
  CHECK_THROWS_AS(order.snapshot(7, 0), Error);
}

TEST_CASE("a host's memory is the least that Linux and any control group allow") {
  std::string root = std::filesystem::temp_directory_path() / "bps-memory-XXXXXX";
  REQUIRE(mkdtemp(root.data()) != nullptr);
  const auto write = [&root](const std::string& path, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  const auto read = [&root] {
    const HostMemory memory = HostMemory::read(root);
    return std::pair(memory.total, memory.available);
  };
  using Bytes = std::pair<std::uint64_t, std::uint64_t>;
  CHECK((read() == Bytes(UINT64_MAX, UINT64_MAX)));
  write("/proc/meminfo", "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:  600 kB\n");
  write("/proc/self/cgroup", "0::/job/step\n");
  write("/sys/fs/cgroup/job/step/memory.max", "max\n");
  CHECK((read() == Bytes(1024000, 614400)));
  write("/sys/fs/cgroup/job/memory.max", "5000\n");
  write("/sys/fs/cgroup/job/memory.current", "3000\n");
  write("/sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 700\n");
  CHECK((read() == Bytes(5000, 2700)));
  write("/proc/self/cgroup", "5:cpu:/a\n4:memory:/outside/the/container\n");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n");
  write("/sys/fs/cgroup/memory/memory.usage_in_bytes", "950\n");
  CHECK((read() == Bytes(900, 0)));
  std::filesystem::remove_all(root);
}

TEST_CASE("threads get chunks that do not overlap, and a free chunk is used again") {
  ChunkPool pool;
  std::byte* const kept = pool.take(8);
  std::byte* const freed = pool.take(24);
  pool.give_back(freed, 24);
  CHECK(pool.take(24) == freed);
  std::array<bool, 3> are_whole{};
  const auto use = [&](std::size_t thread) {
    const std::size_t bytes = thread == 0 ? 24 : 4000;
    const auto mark = static_cast<std::byte>(thread + 1);
    std::vector<std::span<std::byte>> own;
    for (std::size_t count = 1; count <= 1500; ++count) {  // beyond the first slab
      std::ranges::fill(own.emplace_back(pool.take(bytes), bytes), mark);
      if (count % 3 != 0) continue;
      pool.give_back(own.back().data(), bytes);
      own.pop_back();
    }
    are_whole[thread] = std::ranges::all_of(own, [&](std::span<std::byte> chunk) {
      return std::ranges::count(chunk, mark) == std::ssize(chunk);
    });
    for (const auto chunk : own) pool.give_back(chunk.data(), bytes);
  };
  {
    const std::jthread one(use, 1), other(use, 2);
    use(0);
  }
  CHECK((are_whole == std::array{true, true, true}));
  pool.give_back(freed, 24);
  pool.give_back(kept, 8);
  std::fill_n(pool.take(64 << 20), 64, std::byte{1});  // after all has gone back, and beyond a slab
}

}  // namespace
}  // namespace bps::testing
