#include "sum/tables/row_set.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "common/prefetch.h"
#include "common/status.h"

namespace bps {
namespace {

constexpr std::size_t kChunkBytes = 4096;
constexpr std::size_t kPlaceBytes = 8;  // in the index
constexpr float kLeastLoad = 0.72F;
constexpr float kMostLoad = 0.9F;

// A set with few rows gets small chunks, so that it wastes at most an eighth of its room.
unsigned chunk_shift_for(const RowSet::Shape& shape) {
  const std::size_t rows = std::min(kChunkBytes / shape.stride(), shape.most_rows / 8);
  return static_cast<unsigned>(std::bit_width(std::max<std::size_t>(rows, 1))) - 1;
}

}  // namespace

RowSet::RowSet(Shape shape, float turn, ChunkPool& pool)
    : shape_(shape),
      stride_(shape.stride()),
      chunk_shift_(chunk_shift_for(shape)),
      pool_(pool),
      index_(0, HashById{this}, EqualById{this}, IndexAllocator(&index_address_)) {
  index_.max_load_factor(kLeastLoad + turn * (kMostLoad - kLeastLoad));
}

RowSet::~RowSet() {
  for (std::byte* chunk : chunks_) pool_.give_back(chunk, chunk_bytes());
}

std::size_t RowSet::bytes() const {
  return chunks_.size() * chunk_bytes() + chunks_.capacity() * sizeof(chunks_[0]) +
         index_.bucket_count() * kPlaceBytes + log_.capacity();
}

RowSet::Row RowSet::find(std::int64_t id) const {
  const auto found = index_.find(Wanted{id});
  return found == index_.end() ? kNoRow : found->first.row();
}

void RowSet::prefetch(std::span<const std::int64_t> ids, std::size_t floats) const {
  asm volatile("");  // or GCC takes this function to have no effect, and drops its calls
  for (const std::int64_t id : ids) {
    const std::size_t place = Wanted{id}.hash & (index_.bucket_count() - 1);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(index_address_ + place * kPlaceBytes));
  }
  std::array<Row, kFetchedAtOnce> rows{};
  std::size_t count = 0;
  for (const std::int64_t id : ids) {
    const auto found = index_.find(Likely{{id}});
    if (found == index_.end()) continue;
    rows[count] = found->first.row();
    __builtin_prefetch(static_cast<const void*>(&chunks_[rows[count++] >> chunk_shift_]));
  }
  for (const Row row : std::span(rows).first(count)) {
    prefetch_bytes(at(row), sizeof(Head) + floats * sizeof(float));
  }
}

RowSet::Row RowSet::insert(Head head) {
  Row row = free_;
  if (row != kNoRow) {
    free_ = static_cast<Row>(own_head(row).id);
  } else {
    if (end_ > kNoRow >> kTagBits) {
      throw Error(Code::kInvalid,
                  "a table has 2**36 rows, and can have no more; set its max_bytes");
    }
    if (end_ >> chunk_shift_ == chunks_.size()) {
      if (chunks_.size() == chunks_.capacity()) chunks_.reserve(2 * chunks_.size() + 1);
      chunks_.push_back(pool_.take(chunk_bytes()));  // it has room, so it cannot lose the chunk
    }
    row = end_++;
  }
  own_head(row) = {head.id, 0};  // not yet in use, in case the index cannot grow
  index_.try_emplace(Entry::of(row, {head.id}));
  own_head(row) = head;
  link(row);
  return row;
}

void RowSet::touch(Row row, std::int64_t step) {
  log_if_kept(row);
  own_head(row).step = step;
  unlink(row);
  link(row);
}

void RowSet::erase(Row row) {
  log_if_kept(row);
  index_.erase(Wanted{head(row).id});
  unlink(row);
  own_head(row) = {std::exchange(free_, row), 0};
}

void RowSet::link(Row row) {
  if (!shape_.is_ordered) return;
  links(row) = {newest_, kNoRow};
  (newest_ == kNoRow ? oldest_ : links(newest_).newer) = row;
  newest_ = row;
}

void RowSet::unlink(Row row) {
  if (!shape_.is_ordered) return;
  const auto [older, newer] = links(row);
  (older == kNoRow ? oldest_ : links(older).newer) = newer;
  (newer == kNoRow ? newest_ : links(newer).older) = older;
}

void RowSet::log_if_kept(Row row) {
  if (head(row).step > kept_step_) return;
  log_.insert(log_.end(), at(row), at(row) + shape_.record_bytes());
}

std::size_t RowSet::count_after(std::int64_t step) const {
  if (step <= 0) return size();
  std::size_t count = 0;
  for (Row row = 0; row < end_; ++row) count += head(row).step > step ? 1 : 0;
  return count;
}

std::byte* RowSet::write_records(std::int64_t step, std::byte* to) const {
  for (Row row = 0; row < end_; ++row) {
    if (head(row).step > std::max<std::int64_t>(step, 0)) {
      to = std::copy_n(at(row), shape_.record_bytes(), to);
    }
  }
  return to;
}

void RowSet::replace(std::span<const std::byte> records) {
  erase_after(0);
  kept_step_ = 0;  // the log is complete
  insert_records(records);
}

void RowSet::keep(std::int64_t step, std::span<const std::byte> log) {
  kept_step_ = step;
  log_ = {log.begin(), log.end()};
  log_.shrink_to_fit();
}

void RowSet::roll_back(std::int64_t step) {
  kept_step_ = 0;
  erase_after(step);
  insert_records(std::exchange(log_, {}));
}

void RowSet::erase_after(std::int64_t step) {
  for (Row row = 0; row < end_; ++row) {
    if (head(row).step > step) erase(row);
  }
}

// A push touches its rows in the order of their ids, so sorting restores the order of touching.
void RowSet::insert_records(std::span<const std::byte> records) {
  for (; !records.empty(); records = records.subspan(shape_.record_bytes())) {
    Head head{};
    std::memcpy(&head, records.data(), sizeof head);
    std::memcpy(at(insert(head)), records.data(), shape_.record_bytes());
  }
  if (!shape_.is_ordered) return;
  std::vector<std::tuple<std::int64_t, std::int64_t, Row>> order;
  order.reserve(size());
  for (Row row = oldest_; row != kNoRow; row = links(row).newer) {
    order.emplace_back(head(row).step, head(row).id, row);
  }
  std::ranges::sort(order);
  oldest_ = newest_ = kNoRow;
  for (const auto& [step, id, row] : order) link(row);
}

}  // namespace bps
