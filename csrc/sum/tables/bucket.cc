#include "sum/tables/bucket.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "common/prefetch.h"
#include "sum/tables/row_math.h"

namespace bps {
namespace {

// A bucket counts this many ids, or as many as it has rows. Beyond that it forgets the oldest, so
// an id may be admitted late, but never early.
constexpr std::size_t kLeastCountedIds = 4096;
constexpr std::uint64_t kPartsOfCapForOneOfCounts = 4;
constexpr RowSet::Shape kShapeOfCounts{.width = 1, .is_ordered = true};
constexpr std::int64_t kMostSteps = std::int64_t{1} << 62U;

std::size_t most_bytes_of_one(const RowSet::Shape& shape) {
  return shape.stride() + RowSet::kMostIndexBytes;
}

std::size_t room_for_counts(const TableDefinition& table) {
  return table.min_count > 1 ? table.max_bytes / kBuckets / kPartsOfCapForOneOfCounts : 0;
}

RowSet::Shape shape_of_rows(const TableDefinition& table) {
  RowSet::Shape shape{row_width(table), table.max_bytes > 0 || table.steps_to_live > 0};
  if (table.max_bytes > 0) {
    shape.most_rows =
        (table.max_bytes / kBuckets - room_for_counts(table)) / most_bytes_of_one(shape);
  }
  return shape;
}

RowSet::Shape shape_of_counts(const TableDefinition& table) {
  RowSet::Shape shape = kShapeOfCounts;
  if (table.max_bytes > 0) shape.most_rows = room_for_counts(table) / most_bytes_of_one(shape);
  return shape;
}

float turn_of(std::uint32_t number) { return static_cast<float>(number) / kBuckets; }

}  // namespace

std::uint64_t Bucket::least_max_bytes(const TableDefinition& table) {
  const std::size_t row = most_bytes_of_one({row_width(table), true});
  if (table.min_count == 1) return kBuckets * row;
  const std::size_t part = std::max(divide_up(row, kPartsOfCapForOneOfCounts - 1),
                                    kShapeOfCounts.stride() + RowSet::kMostIndexBytes);
  return kBuckets * kPartsOfCapForOneOfCounts * part;
}

Bucket::Bucket(const TableDefinition& table, std::uint32_t number, ChunkPool& pool)
    : table_(table),
      number_(number),
      pool_(pool),
      rows_(shape_of_rows(table), turn_of(number), pool),
      counts_(shape_of_counts(table), turn_of(number), pool) {}

void Bucket::read(std::span<const std::int64_t> ids, float* values) const {
  rows_.find_each(ids, table_.dim, [&](std::size_t place, RowSet::Row row) {
    float* const own = values + place * table_.dim;
    if (row == RowSet::kNoRow) return write_first_values(table_, ids[place], own);
    std::memcpy(own, rows_.floats(row), table_.dim * sizeof(float));
  });
}

std::size_t Bucket::growth_for(std::span<const std::int64_t> ids) const {
  std::size_t unknown = 0;
  std::size_t logged = 0;
  rows_.find_each(ids, 0, [&](std::size_t, RowSet::Row row) {
    unknown += row == RowSet::kNoRow ? 1 : 0;
    logged += row != RowSet::kNoRow && rows_.head(row).step <= kept_.step ? 1 : 0;
  });
  const RowSet::Shape& shape = rows_.shape();
  const std::size_t room = shape.most_rows - std::min(shape.most_rows, size());
  return std::min(unknown, room) * most_bytes_of_one(shape) + logged * shape.record_bytes();
}

BucketState Bucket::state() const {
  BucketState state{now_, kept_, is_replaced_ ? 1U : 0U};
  if (size() == 0) {
    state.oldest = {INT64_MAX, 0};
  } else if (rows_.shape().is_ordered) {
    const auto [id, step] = rows_.head(rows_.oldest());
    state.oldest = {step, id};
  }
  state.records = {size(), counts_.size(), 0, 0};
  return state;
}

std::unique_ptr<Bucket> Bucket::emptied() {
  auto next = std::make_unique<Bucket>(table_, number_, pool_);
  next->applied_ = applied_;
  next->staged_ = std::move(staged_);
  return next;
}

void Bucket::stage(StagedRows rows) {
  // The rank's earlier pushes that are still here have failed.
  std::erase_if(staged_, [&](const StagedRows& each) {
    return each.version.job != rows.version.job ||
           (each.position == rows.position && each.version != rows.version);
  });
  staged_.push_back(std::move(rows));
}

void Bucket::discard(std::uint32_t position) {
  std::erase_if(staged_, [position](const StagedRows& each) { return each.position == position; });
}

void Bucket::apply(const TableRequest& push) {
  const bool is_alone = push.has(TableRequest::kAlone);
  if (!is_alone) {
    if (applied_.is_at_least(push.version)) return;
    applied_ = push.version;
  }
  keep(push.kept);
  now_.version = push.version;
  ++now_.step;
  if (!push.has(TableRequest::kAssigns)) ++now_.updates;
  update_rows(push, gradients_of(push));
  std::erase_if(staged_, [&](const StagedRows& each) {
    return (!is_alone || each.position == push.position) && push.version.is_at_least(each.version);
  });
  remove_old_rows();
}

// A push is applied only once every rank has begun it, and so has the commit before it. No earlier
// commit is needed from then on.
void Bucket::keep(const TableVersion& version) {
  if (version == kept_.version) return;
  kept_ = version == now_.version ? now_ : BucketProgress{};
  is_replaced_ = false;
  rows_.keep(kept_.step);
  counts_.keep(kept_.step);
}

// In the order of the ids, and for each id in the order of the ranks.
std::vector<Bucket::Gradient> Bucket::gradients_of(const TableRequest& push) const {
  std::vector<Gradient> gradients;
  for (const StagedRows& each : staged_) {
    if (each.version != push.version) continue;
    if (push.has(TableRequest::kAlone) && each.position != push.position) continue;
    rows_.find_each(each.ids, rows_.shape().width, [&](std::size_t place, RowSet::Row row) {
      const float* const values = each.rows + place * table_.dim;
      prefetch_bytes(values, table_.dim * sizeof(float));
      gradients.push_back({each.ids[place], each.position, values, row});
    });
  }
  std::ranges::sort(gradients, {},
                    [](const Gradient& each) { return std::pair(each.id, each.position); });
  return gradients;
}

void Bucket::update_rows(const TableRequest& push, std::span<const Gradient> gradients) {
  if (gradients.empty()) return;
  const bool assigns = push.has(TableRequest::kAssigns);
  const RowUpdate update(table_, push.rate, now_.updates);
  const auto divisor = static_cast<float>(push.divisor);
  std::vector<float> sum(table_.dim);
  for (auto next = gradients.begin(); next != gradients.end();) {
    const Gradient& first = *next;
    std::copy_n(first.values, sum.size(), sum.data());
    for (++next; next != gradients.end() && next->id == first.id; ++next) {
      for (std::size_t at = 0; at < sum.size(); ++at) sum[at] += next->values[at];
    }
    RowSet::Row row = first.row;
    if (row == RowSet::kNoRow) {
      row = admit(first.id, assigns);
    } else {
      rows_.touch(row, now_.step);
    }
    if (row == RowSet::kNoRow) continue;
    if (assigns) {
      std::copy_n(first.values, sum.size(), rows_.floats(row));
      write_first_slots(table_, rows_.floats(row));
    } else {
      if (divisor != 1) {
        for (float& value : sum) value /= divisor;
      }
      update(rows_.floats(row), sum);
    }
  }
}

// Counts a push of an id that has no row. Returns its new row, if that was the push that it lacked.
RowSet::Row Bucket::admit(std::int64_t id, bool at_once) {
  RowSet::Row counter = counts_.find(id);
  std::uint32_t count = 0;
  if (counter != RowSet::kNoRow) std::memcpy(&count, counts_.floats(counter), sizeof count);
  if (!at_once && ++count < table_.min_count) {
    if (counter == RowSet::kNoRow) {
      counter = counts_.insert({id, now_.step});
    } else {
      counts_.touch(counter, now_.step);
    }
    std::memcpy(counts_.floats(counter), &count, sizeof count);
    return RowSet::kNoRow;
  }
  if (counter != RowSet::kNoRow) counts_.erase(counter);
  const RowSet::Row row = rows_.insert({id, now_.step});
  write_first_values(table_, id, rows_.floats(row));
  write_first_slots(table_, rows_.floats(row));
  return row;
}

void Bucket::remove_old_rows() {
  const auto life = static_cast<std::int64_t>(table_.steps_to_live);
  for (RowSet* set : {&rows_, &counts_}) {
    while (life > 0 && set->size() > 0 && now_.step - set->head(set->oldest()).step >= life) {
      set->erase(set->oldest());
    }
  }
  for (; size() > rows_.shape().most_rows; ++now_.evicted) rows_.erase(rows_.oldest());
  const std::size_t most = std::min(counts_.shape().most_rows, std::max(kLeastCountedIds, size()));
  while (counts_.size() > most) counts_.erase(counts_.oldest());
}

void Bucket::roll_back(const TableVersion& version) {
  if (!version || version != kept_.version || version == now_.version) return;
  for (RowSet* set : {&rows_, &counts_}) {
    set->roll_back(is_replaced_ ? 0 : kept_.step);
    set->keep(kept_.step);
  }
  now_ = kept_;
  is_replaced_ = false;
}

Buffer Bucket::snapshot(const TableRequest& request) const {
  BucketState state = this->state();
  const bool moves = request.has(TableRequest::kMoves);
  const auto row_log = moves ? rows_.log() : std::span<const std::byte>();
  const auto count_log = moves ? counts_.log() : std::span<const std::byte>();
  const std::size_t row = rows_.shape().record_bytes();
  const std::size_t count = counts_.shape().record_bytes();
  state.records = {rows_.count_after(request.since), counts_.size(), row_log.size() / row,
                   count_log.size() / count};
  Buffer copy = Buffer::of_size(sizeof state + state.records[0] * row + state.records[1] * count +
                                row_log.size() + count_log.size());
  std::memcpy(copy.data, &state, sizeof state);
  std::byte* next = rows_.write_records(request.since, copy.data + sizeof state);
  next = counts_.write_records(0, next);
  std::ranges::copy(count_log, std::ranges::copy(row_log, next).out);
  return copy;
}

bool Bucket::install(const TableRequest& request, std::span<const std::byte> copy) {
  BucketState state;
  if (copy.size() < sizeof state) return false;
  std::memcpy(&state, copy.data(), sizeof state);
  copy = copy.subspan(sizeof state);
  const bool moves = request.has(TableRequest::kMoves);
  if (!moves) state = {.now = state.now, .records = {state.records[0], state.records[1]}};
  for (const std::int64_t number :
       {state.now.step, state.now.updates, state.kept.step, state.kept.updates}) {
    if (number < 0 || number > kMostSteps) return false;
  }
  const std::array sets{&rows_, &counts_};
  std::array<std::span<const std::byte>, 4> lists;
  for (std::size_t list = 0; list < lists.size(); ++list) {
    const std::size_t bytes = sets[list % 2]->shape().record_bytes();
    if (state.records[list] > copy.size() / bytes) return false;
    lists[list] = copy.first(state.records[list] * bytes);
    copy = copy.subspan(lists[list].size());
  }
  // No id may have two rows, now or after a roll-back.
  const std::int64_t unchanged = state.is_replaced != 0 ? 0 : state.kept.step;
  for (std::size_t list = 0; list < sets.size(); ++list) {
    std::vector<std::int64_t> ids;
    if (!are_own_records(*sets[list], lists[list], unchanged, state.now.step, ids) ||
        !are_own_records(*sets[list], lists[list + 2], 0, state.kept.step, ids)) {
      return false;
    }
  }
  if (!copy.empty()) return false;

  if (!moves) keep(request.kept);
  for (std::size_t list = 0; list < sets.size(); ++list) {
    sets[list]->replace(lists[list]);
    if (moves) sets[list]->keep(unchanged, lists[list + 2]);
  }
  now_ = state.now;
  if (moves) kept_ = state.kept;
  is_replaced_ = !moves || state.is_replaced != 0;
  remove_old_rows();  // the table that was saved may have had other limits
  return true;
}

// Whether the records belong to this bucket, are no newer than `last`, and have ids that differ
// from each other and from `ids`. It leaves in `ids` those that are no newer than `first`.
bool Bucket::are_own_records(const RowSet& set, std::span<const std::byte> records,
                             std::int64_t first, std::int64_t last,
                             std::vector<std::int64_t>& ids) const {
  std::vector<std::int64_t> all = std::exchange(ids, {});
  for (; !records.empty(); records = records.subspan(set.shape().record_bytes())) {
    RowSet::Head head{};
    std::memcpy(&head, records.data(), sizeof head);
    if (bucket_of(head.id) != number_ || head.step < 1 || head.step > last) return false;
    all.push_back(head.id);
    if (head.step <= first) ids.push_back(head.id);
  }
  std::ranges::sort(all);
  return std::ranges::adjacent_find(all) == all.end();
}

}  // namespace bps
