#include "sum/tables/table_store.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "sum/kernels/float_mode.h"
#include "sum/tables/bucket.h"
#include "sum/tables/row_math.h"
#include "wire/fields.h"

namespace bps {
namespace {

// A table never takes a host's last part in this many, or its last so many bytes if that is less.
constexpr std::uint64_t kPartsOfMemory = 20;
constexpr std::uint64_t kMostSpareBytes = std::uint64_t{2} << 30U;
constexpr std::uint64_t kSparesAtWarning = 3;
constexpr std::chrono::seconds kReadingInterval{1};

std::uint64_t spare_of(const HostMemory& memory) {
  return std::min(memory.total / kPartsOfMemory, kMostSpareBytes);
}

// Calls `visit(bucket, first, end)` for each run of ids that have the same bucket.
template <typename Visit>
void visit_runs(std::span<const std::int64_t> ids, const Visit& visit) {
  for (std::size_t first = 0, end = 0; first < ids.size(); first = end) {
    const std::uint32_t bucket = bucket_of(ids[first]);
    while (end < ids.size() && bucket_of(ids[end]) == bucket) ++end;
    visit(bucket, first, end);
  }
}

}  // namespace

class TableStore::Table {
 public:
  explicit Table(const TableDefinition& given) : definition(given) {}

  // Calls `work` with the bucket, or with null if this process does not hold it.
  template <typename Work>
  void read(std::uint32_t number, const Work& work) {
    Place& place = places_[number];
    const std::scoped_lock lock(place.mutex);
    work(static_cast<const Bucket*>(place.bucket.get()));
  }

  template <typename Work>
  void change(std::uint32_t number, const Work& work) {
    Place& place = places_[number];
    const std::scoped_lock lock(place.mutex);
    if (!place.bucket) place.bucket = std::make_unique<Bucket>(definition, number, pool_);
    work(*place.bucket);
    count(place);
  }

  void drop(std::uint32_t number) {
    Place& place = places_[number];
    const std::scoped_lock lock(place.mutex);
    if (place.bucket) place.bucket = place.bucket->emptied();
    count(place);
  }

  void pull(std::span<const std::int64_t> ids, float* values) {
    const std::size_t dim = definition.dim;
    visit_runs(ids, [&](std::uint32_t number, std::size_t first, std::size_t end) {
      read(number, [&](const Bucket* bucket) {
        if (bucket != nullptr)
          return bucket->read(ids.subspan(first, end - first), values + first * dim);
        for (std::size_t at = first; at < end; ++at) {
          write_first_values(definition, ids[at], values + at * dim);
        }
      });
    });
  }

  void apply(std::uint32_t number, const TableRequest& push, TableAnswer& answer) {
    change(number, [&](Bucket& bucket) {
      bucket.apply(push);
      answer.number = static_cast<std::uint64_t>(bucket.progress().updates);
      if (bucket.progress().evicted > 0) answer.notes |= TableAnswer::kHasEvicted;
    });
  }

  bool is_in_use() const { return buckets_in_use_ > 0; }
  TableFigures figures(const std::string& name) const { return {name, rows_, bytes_, evicted_}; }

  const TableDefinition definition;

 private:
  struct Place {
    std::mutex mutex;
    std::unique_ptr<Bucket> bucket;
    std::array<std::uint64_t, 4> counted{};  // its parts of the four totals
  };

  void count(Place& place) {
    std::array<std::uint64_t, 4> parts{};
    if (const Bucket* bucket = place.bucket.get()) {
      const BucketProgress& progress = bucket->progress();
      parts = {progress.version ? 1U : 0U, bucket->size(), bucket->bytes(), progress.evicted};
    }
    const std::array totals{&buckets_in_use_, &rows_, &bytes_, &evicted_};
    for (std::size_t index = 0; index < totals.size(); ++index) {
      if (parts[index] != place.counted[index])
        *totals[index] += parts[index] - place.counted[index];
    }
    place.counted = parts;
  }

  ChunkPool pool_;
  std::array<Place, kBuckets> places_;
  std::atomic<std::uint64_t> buckets_in_use_ = 0, rows_ = 0, bytes_ = 0, evicted_ = 0;
};

TableAnswer TableStore::serve(const TableMessage& message, std::byte* answer_body, Buffer& copy) {
  const DefaultFloatMode mode;
  const TableRequest& request = message.request;
  TableAnswer answer;
  const std::shared_ptr<Table> table = table_for(message, answer);
  if (!table) return answer;
  if (request.action == TableAction::kPull) {
    table->pull(fields::values_of<std::int64_t>(message.body),
                reinterpret_cast<float*>(answer_body));
    return answer;
  }
  if (request.action == TableAction::kStage) {
    stage(*table, message, answer);
    return answer;
  }
  for (const std::uint16_t number : message.buckets) {
    switch (request.action) {
      case TableAction::kApply: table->apply(number, request, answer); break;
      case TableAction::kDrop: table->drop(number); break;
      case TableAction::kDiscard:
        table->change(number, [&](Bucket& bucket) { bucket.discard(request.position); });
        break;
      case TableAction::kRollBack:
        table->change(number, [&](Bucket& bucket) { bucket.roll_back(request.version); });
        break;
      case TableAction::kSurvey:
        table->read(number, [&](const Bucket* bucket) {
          const BucketState state = bucket != nullptr ? bucket->state() : BucketState{};
          std::memcpy(answer_body, &state, sizeof state);
        });
        answer_body += sizeof(BucketState);
        break;
      case TableAction::kSnapshot:
        table->change(number, [&](const Bucket& bucket) { copy = bucket.snapshot(request); });
        answer.number = copy.size;
        break;
      default:
        table->change(number, [&](Bucket& bucket) {
          if (!bucket.install(request, {copy.data, copy.size})) {
            answer.outcome = TableOutcome::kBadCopy;
          }
          if (bucket.progress().evicted > 0) answer.notes |= TableAnswer::kHasEvicted;
        });
    }
  }
  return answer;
}

std::shared_ptr<TableStore::Table> TableStore::table_for(const TableMessage& message,
                                                         TableAnswer& answer) {
  const TableDefinition& definition = message.request.definition;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Table> found;
  const Table* other = nullptr;
  for (auto [entry, end] = tables_.equal_range(message.name); entry != end; ++entry) {
    if (entry->second->definition == definition) {
      found = entry->second;
    } else if (entry->second->is_in_use()) {
      other = entry->second.get();
    }
  }
  if (other != nullptr && message.request.action != TableAction::kDrop) {
    answer = {other->definition, TableOutcome::kOtherDefinition};
    return nullptr;
  }
  if (found) return found;
  return tables_.emplace(message.name, std::make_shared<Table>(definition))->second;
}

void TableStore::stage(Table& table, const TableMessage& message, TableAnswer& answer) {
  const std::size_t dim = table.definition.dim;
  const Buffer kept = Buffer::of_size(message.body.size());
  message.body.copy(reinterpret_cast<char*>(kept.data), kept.size);
  const std::span ids(reinterpret_cast<const std::int64_t*>(kept.data),
                      kept.size / (sizeof(std::int64_t) + dim * sizeof(float)));
  const auto* const rows = reinterpret_cast<const float*>(ids.data() + ids.size());

  // Only when memory is short is it worth finding out how many of the ids are new.
  const RowSet::Shape largest{row_width(table.definition), true};
  std::size_t growth = ids.size() * (largest.stride() + RowSet::kMostIndexBytes);
  if (const auto [memory, left] = memory_after(growth);
      left < kSparesAtWarning * spare_of(memory)) {
    growth = 0;
    visit_runs(ids, [&](std::uint32_t number, std::size_t first, std::size_t end) {
      table.change(number, [&](const Bucket& bucket) {
        growth += bucket.growth_for(ids.subspan(first, end - first));
      });
    });
    if (growth > 0 && !has_room_for(growth, answer)) return;
  }
  // Linux sees the growth only once the push is applied, which also lets go of this.
  staged_growth_ += growth;
  const std::shared_ptr<void> owner(nullptr, [this, growth, kept](void*) {
    staged_growth_ -= growth;
    taken_ += growth;
  });
  visit_runs(ids, [&](std::uint32_t number, std::size_t first, std::size_t end) {
    table.change(number, [&](Bucket& bucket) {
      bucket.stage({message.request.version, message.request.position,
                    ids.subspan(first, end - first), rows + first * dim, owner});
    });
  });
}

// The host's memory, and what would be left of it. Linux is asked again once what was taken since
// the last reading could matter, and from time to time, since other processes take memory too.
std::pair<HostMemory, std::uint64_t> TableStore::memory_after(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto now = Clock::now();
  if (now > read_at_ + kReadingInterval || taken_ + asked_ > spare_of(memory_) / 8) {
    taken_ = asked_ = 0;
    memory_ = read_memory_();
    read_at_ = now;
  }
  const std::uint64_t needed = bytes + taken_ + staged_growth_;
  asked_ += bytes;
  return {memory_, memory_.available - std::min(memory_.available, needed)};
}

bool TableStore::has_room_for(std::size_t bytes, TableAnswer& answer) {
  const auto [memory, left] = memory_after(bytes);
  if (left >= kSparesAtWarning * spare_of(memory)) return true;
  answer.number = memory.available;
  answer.notes |= TableAnswer::kIsLowOnMemory;
  if (left < spare_of(memory)) answer.outcome = TableOutcome::kNoMemory;
  return answer.outcome == TableOutcome::kDone;
}

std::vector<TableFigures> TableStore::figures() const {
  const std::scoped_lock lock(mutex_);
  std::vector<TableFigures> figures;
  for (const auto& [name, table] : tables_) {
    if (table->is_in_use()) figures.push_back(table->figures(name));
  }
  return figures;
}

}  // namespace bps
