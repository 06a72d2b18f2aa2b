#include "worker/tables/table_call.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/prefetch.h"
#include "sum/kernels/float_mode.h"

namespace bps {
namespace {

// Calls `visit(shard, numbers)` with the distinct ids of each message. The shards take turns.
template <typename Visit>
void deal_to_messages(const DistinctIds& ids, TableCall::Shards shards, std::size_t dim,
                      const Visit& visit) {
  std::map<PeerId, std::vector<std::uint32_t>> by_shard;
  for (std::size_t bucket = 0; bucket < kBuckets; ++bucket) {
    const std::size_t first = ids.start_of(bucket);
    const std::size_t end = ids.start_of(bucket + 1);
    if (first == end) continue;
    std::vector<std::uint32_t>& own = by_shard[shards[bucket]];
    for (std::size_t number = first; number < end; ++number) {
      own.push_back(static_cast<std::uint32_t>(number));
    }
  }
  const std::size_t most = std::max<std::size_t>(TableCall::kMessageBytes / (8 + 4 * dim), 1);
  for (std::size_t done = 0; !by_shard.empty(); done += most) {
    for (const auto& [shard, numbers] : by_shard) {
      visit(shard, std::span(numbers).subspan(done, std::min(most, numbers.size() - done)));
    }
    std::erase_if(by_shard, [&](const auto& entry) { return entry.second.size() <= done + most; });
  }
}

std::byte* write_ids(const DistinctIds& ids, std::span<const std::uint32_t> numbers,
                     std::byte* to) {
  auto* const written = reinterpret_cast<std::int64_t*>(to);
  std::ranges::transform(numbers, written, [&](std::uint32_t number) { return ids[number]; });
  return to + numbers.size() * sizeof(std::int64_t);
}

// Calls `visit(place, row)` with the distinct row of each id that was given. Those rows lie in no
// order, so it has the processor fetch them ahead.
template <typename Float, typename Visit>
void visit_rows(const DistinctIds& ids, const std::vector<Float*>& rows, std::size_t dim,
                const Visit& visit) {
  constexpr std::size_t kAhead = 8;
  const std::span numbers = ids.numbers();
  for (std::size_t place = 0; place < numbers.size(); ++place) {
    if (place + kAhead < numbers.size()) {
      prefetch_bytes(rows[numbers[place + kAhead]], dim * sizeof(float));
    }
    visit(place, rows[numbers[place]]);
  }
}

}  // namespace

std::byte* TableCall::begin(PeerId shard, const TableRequest& request, std::size_t body_bytes,
                            std::size_t answer_bytes) {
  worker_.refuse_if_inherited();
  const std::size_t bytes = TableMessage::bytes_before_body(name_) + body_bytes;
  if (shard >= worker_.membership().peers.size() || name_.size() > kMaxTableNameBytes ||
      std::max(bytes, sizeof(TableAnswer) + answer_bytes) > kMaxPieceBytes) {
    throw Error(Code::kInvalid, "no shard can be asked that about a table");
  }
  const Buffer payload = worker_.pool().allocate(bytes);
  const Buffer result = worker_.pool().allocate(sizeof(TableAnswer) + answer_bytes);
  parts_.push_back({shard, result});
  Request& asking = requests_.emplace_back();
  asking.name = name_;
  asking.collective = Collective::kTable;
  asking.root = shard;
  asking.dtype = DType::kUint8;
  asking.shape = {static_cast<std::int64_t>(bytes)};
  asking.event = &ending_->event;
  asking.input = payload.data;
  asking.output = result;
  asking.done = [ending = ending_, payload](Outcome&& outcome) { ending->count(outcome.status); };
  return TableMessage::write(request, name_, payload.data);
}

void TableCall::add(PeerId shard, const TableRequest& request, std::span<const std::byte> body,
                    std::size_t answer_bytes) {
  std::ranges::copy(body, begin(shard, request, body.size(), answer_bytes));
}

void TableCall::add_pull(const TableDefinition& table, std::span<const std::int64_t> ids,
                         Shards shards) {
  const DistinctIds& distinct = pulled_.emplace(ids);
  const TableRequest pull{.definition = table, .action = TableAction::kPull};
  dim_ = table.dim;
  deal_to_messages(distinct, shards, dim_, [&](PeerId shard, auto numbers) {
    write_ids(distinct, numbers, begin(shard, pull, numbers.size() * 8, numbers.size() * dim_ * 4));
    parts_.back().numbers.assign(numbers.begin(), numbers.end());
  });
}

std::size_t TableCall::add_rows(const TableRequest& stage, std::span<const std::int64_t> ids,
                                const float* rows, float factor, std::span<const Shards> replicas) {
  const DefaultFloatMode mode;
  const DistinctIds distinct(ids);
  const std::size_t dim = stage.definition.dim;
  std::vector<float*> sums(distinct.size());
  const auto add_message = [&](PeerId shard, auto numbers) {
    std::byte* const body = begin(shard, stage, numbers.size() * (8 + 4 * dim), 0);
    auto* sum = reinterpret_cast<float*>(write_ids(distinct, numbers, body));
    // Unlike +0, this changes no number that it is added to.
    std::fill_n(sum, numbers.size() * dim, -0.0F);
    for (const std::uint32_t number : numbers) sums[number] = std::exchange(sum, sum + dim);
  };
  for (const Shards shards : replicas) {
    deal_to_messages(distinct, shards, dim, add_message);
    visit_rows(distinct, sums, dim, [rows, dim, factor](std::size_t place, float* sum) {
      for (std::size_t at = 0; at < dim; ++at) sum[at] += rows[place * dim + at] * factor;
    });
  }
  return distinct.size();
}

void TableCall::submit(bool wake_engine) {
  ending_->pending = requests_.size() + 1;
  worker_.submit(std::exchange(requests_, {}), wake_engine);
  ending_->count({});
}

void TableCall::when_ended(std::function<void()> report) {
  const std::scoped_lock lock(ending_->mutex);
  ending_->report = std::move(report);
  if (ending_->event.done()) ending_->report();
}

void TableCall::Ending::count(const Status& status) {
  const std::scoped_lock lock(mutex);
  if (failure.ok()) failure = status;
  if (--pending > 0) return;
  event.set(failure);
  if (report) report();
}

TableAnswer TableCall::Part::answer() const {
  TableAnswer answer;
  std::memcpy(&answer, result.data, sizeof answer);
  return answer;
}

void TableCall::write_pulled(float* rows) const {
  if (!pulled_) return;
  std::vector<const float*> pulled(pulled_->size());
  for (const Part& part : parts_) {
    const auto* values = reinterpret_cast<const float*>(part.body().data);
    for (const std::uint32_t number : part.numbers) {
      pulled[number] = std::exchange(values, values + dim_);
    }
  }
  visit_rows(*pulled_, pulled, dim_, [&](std::size_t place, const float* values) {
    std::copy_n(values, dim_, rows + place * dim_);
  });
}

}  // namespace bps
