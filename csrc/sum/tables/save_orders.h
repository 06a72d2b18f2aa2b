#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "common/fd.h"
#include "wire/tables.h"

namespace bps {

class TableStore;

// A rank's wish that this process write some of its buckets to a file.
struct SaveOrder {
  std::weak_ptr<TableStore> store;
  std::string table;
  TableDefinition definition;
  std::string text;  // for the writer; the engine does not read it

  // A copy of the bucket, with the rows that were pushed after that step. Throws Error if the table
  // is gone.
  Buffer snapshot(std::size_t bucket, std::int64_t since) const;
};

// Hands orders from the engines to the one thread that writes files, so that no engine waits for a
// disk. Any thread may use it.
class SaveOrders {
 public:
  // For the writer. Each read of that descriptor waits for one more order.
  int open();

  // Drops the order if there is no writer, or no room. The rank then writes the file itself.
  void add(SaveOrder order);
  // It includes the order that is being carried out.
  std::size_t size() const;
  std::optional<SaveOrder> first() const;
  void remove_first();

 private:
  mutable std::mutex mutex_;  // guards the rest
  Fd semaphore_;
  std::deque<SaveOrder> orders_;
};

}  // namespace bps
