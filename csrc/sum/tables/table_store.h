#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "sum/gauges.h"
#include "sum/tables/host_memory.h"
#include "sum/tables/save_orders.h"
#include "wire/tables.h"

namespace bps {

// The buckets that one process holds. Any number of threads may use it at once, and each locks
// only the bucket that it works on. In an elastic job it outlives the engines.
class TableStore {
 public:
  explicit TableStore(
      std::shared_ptr<SaveOrders> orders = std::make_shared<SaveOrders>(),
      std::function<HostMemory()> read_memory = [] { return HostMemory::read(); })
      : orders_(std::move(orders)), read_memory_(std::move(read_memory)) {}

  SaveOrders& orders() const { return *orders_; }

  // Does what any message but a kRead, a kWrite or a kSave asks for. `copy` is what a kInstall
  // installs, and receives what a kSnapshot makes.
  TableAnswer serve(const TableMessage& message, std::byte* answer_body, Buffer& copy);
  // Whether the host can spare that much. Says so in `answer` if it cannot, or only just.
  bool has_room_for(std::size_t bytes, TableAnswer& answer);

  // Of the tables that it has a part of.
  std::vector<TableFigures> figures() const;

 private:
  class Table;

  std::shared_ptr<Table> table_for(const TableMessage& message, TableAnswer& answer);
  void stage(Table& table, const TableMessage& message, TableAnswer& answer);
  std::pair<HostMemory, std::uint64_t> memory_after(std::size_t bytes);

  const std::shared_ptr<SaveOrders> orders_;
  const std::function<HostMemory()> read_memory_;
  std::atomic<std::uint64_t> staged_growth_ = 0;  // at most, when the staged rows are applied
  std::atomic<std::uint64_t> taken_ = 0;          // of that, since the last reading
  mutable std::mutex mutex_;                      // guards the rest
  // Ranks that disagree on a definition each get a table, until a push to one of those is applied.
  std::multimap<std::string, std::shared_ptr<Table>, std::less<>> tables_;
  HostMemory memory_;
  Clock::time_point read_at_ = Clock::time_point::min();
  std::uint64_t asked_ = 0;  // since then
};

}  // namespace bps
