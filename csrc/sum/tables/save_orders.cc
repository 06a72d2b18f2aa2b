#include "sum/tables/save_orders.h"

#include <sys/eventfd.h>

#include "sum/tables/table_store.h"

namespace bps {
namespace {

constexpr std::size_t kMostOrders = 4096;
constexpr std::size_t kMostOrderBytes = 8192;  // room for the longest path

}  // namespace

Buffer SaveOrder::snapshot(std::size_t bucket, std::int64_t since) const {
  Buffer copy;
  if (const auto held = store.lock(); held && bucket < kBuckets) {
    held->serve({{.definition = definition, .since = since, .action = TableAction::kSnapshot},
                 table,
                 {},
                 {static_cast<std::uint16_t>(bucket)}},
                nullptr, copy);
  }
  if (copy.empty()) throw Error(Code::kInvalid, "this process does not hold that bucket");
  return copy;
}

int SaveOrders::open() {
  const std::scoped_lock lock(mutex_);
  if (!semaphore_) {
    semaphore_ = Fd::checked(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), "make an eventfd");
  }
  return semaphore_.get();
}

void SaveOrders::add(SaveOrder order) {
  const std::scoped_lock lock(mutex_);
  if (!semaphore_ || orders_.size() >= kMostOrders || order.text.size() > kMostOrderBytes) return;
  orders_.push_back(std::move(order));
  if (eventfd_write(semaphore_.get(), 1) != 0) orders_.pop_back();
}

std::size_t SaveOrders::size() const {
  const std::scoped_lock lock(mutex_);
  return orders_.size();
}

std::optional<SaveOrder> SaveOrders::first() const {
  const std::scoped_lock lock(mutex_);
  return orders_.empty() ? std::nullopt : std::optional(orders_.front());
}

void SaveOrders::remove_first() {
  const std::scoped_lock lock(mutex_);
  if (!orders_.empty()) orders_.pop_front();
}

}  // namespace bps
