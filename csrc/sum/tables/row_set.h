#pragma once

#include <tsl/robin_map.h>

#include <algorithm>
#include <bit>
#include <span>
#include <variant>
#include <vector>

#include "sum/tables/chunk_pool.h"
#include "wire/tables.h"

namespace bps {

// Rows of one width, by id. They lie in small chunks, so that growing moves none of them. A row's
// *record* is its Head and its floats.
class RowSet {
 public:
  using Row = std::uint32_t;
  static constexpr Row kNoRow = ~Row{0};

  struct Head {
    std::int64_t id;
    std::int64_t step;  // of its last push, from 1 on
  };
  struct Shape {
    std::size_t width;                 // in floats
    bool is_ordered;                   // whether it keeps the order in which its rows were touched
    std::size_t most_rows = SIZE_MAX;  // only a hint

    std::size_t record_bytes() const { return sizeof(Head) + width * sizeof(float); }
    std::size_t stride() const { return round_up(record_bytes(), 8) + (is_ordered ? 8 : 0); }
  };
  // What a row takes in the index when that is emptiest.
  static constexpr std::size_t kMostIndexBytes = 23;

  // `turn`, from 0 to 1, sets when its index grows, so that a table's buckets do not all at once.
  RowSet(Shape shape, float turn, ChunkPool& pool);
  RowSet(const RowSet&) = delete;
  ~RowSet();

  const Shape& shape() const { return shape_; }
  std::size_t size() const { return index_.size(); }
  std::size_t bytes() const;

  Row find(std::int64_t id) const;
  // Calls `visit(place, row)` for each id in turn. In a large set that is much faster than find(),
  // since it has the processor fetch several rows at once, each with so many of its floats.
  template <typename Visit>
  void find_each(std::span<const std::int64_t> ids, std::size_t floats, const Visit& visit) const {
    for (std::size_t place = 0; place < ids.size(); ++place) {
      if (place % kFetchedAtOnce == 0) {
        prefetch(ids.subspan(place, std::min(kFetchedAtOnce, ids.size() - place)), floats);
      }
      visit(place, find(ids[place]));
    }
  }
  const Head& head(Row row) const { return *reinterpret_cast<Head*>(at(row)); }
  float* floats(Row row) const { return reinterpret_cast<float*>(at(row) + sizeof(Head)); }
  // Only if it is ordered.
  Row oldest() const { return oldest_; }

  // The new row's floats are not initialised. Throws Error beyond 2**26 rows.
  Row insert(Head head);
  // Call it before changing the row's floats.
  void touch(Row row, std::int64_t step);
  void erase(Row row);

  std::size_t count_after(std::int64_t step) const;
  // Writes the records of the rows that were touched after that step. Returns their end.
  std::byte* write_records(std::int64_t step, std::byte* to) const;
  // Takes the records' rows in place of its own. Their ids must differ.
  void replace(std::span<const std::byte> records);

  // From now on it logs what it needs to go back to how it is now, at that step. 0 logs nothing.
  void keep(std::int64_t step, std::span<const std::byte> log = {});
  std::span<const std::byte> log() const { return log_; }
  // Removes the rows that were touched after that step, and puts the logged ones back.
  void roll_back(std::int64_t step);

 private:
  static constexpr unsigned kTagBits = 6;
  static constexpr std::size_t kFetchedAtOnce = 32;

  struct Wanted {
    std::int64_t id;
    std::uint64_t hash = scramble(static_cast<std::uint64_t>(id));
    std::uint32_t tag() const { return (hash >> 40U) % (1U << kTagBits); }
  };
  // Matches the first entry with its tag, without a look at that entry's row.
  struct Likely : Wanted {};
  // A row's number, and a few bits of its hash that save looking at most other rows. It needs no
  // alignment, so a place in the index has eight bytes.
  struct Entry {
    std::array<std::byte, sizeof(Row)> bits;

    static Entry of(Row row, const Wanted& wanted) {
      return std::bit_cast<Entry>(row << kTagBits | wanted.tag());
    }
    Row row() const { return std::bit_cast<Row>(bits) >> kTagBits; }
    std::uint32_t tag() const { return std::bit_cast<Row>(bits) % (1U << kTagBits); }
  };
  struct HashById {
    const RowSet* set;

    std::size_t operator()(const Wanted& wanted) const { return wanted.hash; }
    std::size_t operator()(Entry entry) const { return Wanted{set->head(entry.row()).id}.hash; }
  };
  struct EqualById {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    const RowSet* set;

    bool operator()(Entry one, Entry other) const { return one.bits == other.bits; }
    bool operator()(Entry entry, const Likely& likely) const { return entry.tag() == likely.tag(); }
    bool operator()(Entry entry, const Wanted& wanted) const {
      return entry.tag() == wanted.tag() && set->head(entry.row()).id == wanted.id;
    }
  };
  // Notes where the index lies, which the map does not tell.
  template <typename Place>
  struct NotingAllocator {
    using value_type = Place;  // NOLINT(readability-identifier-naming)

    explicit NotingAllocator(std::uintptr_t* note) : latest(note) {}
    template <typename Other>
    NotingAllocator(const NotingAllocator<Other>& other) : latest(other.latest) {}  // NOLINT
    bool operator==(const NotingAllocator&) const = default;

    Place* allocate(std::size_t count) {
      Place* const places = std::allocator<Place>().allocate(count);
      *latest = reinterpret_cast<std::uintptr_t>(places);
      return places;
    }
    void deallocate(Place* places, std::size_t count) {
      std::allocator<Place>().deallocate(places, count);
    }

    std::uintptr_t* latest;
  };
  using IndexAllocator = NotingAllocator<std::pair<Entry, std::monostate>>;
  struct Links {
    Row older, newer;
  };

  std::byte* at(Row row) const {
    return chunks_[row >> chunk_shift_] + (row & ((1U << chunk_shift_) - 1)) * stride_;
  }
  std::size_t chunk_bytes() const { return stride_ << chunk_shift_; }
  Head& own_head(Row row) { return *reinterpret_cast<Head*>(at(row)); }
  Links& links(Row row) { return *reinterpret_cast<Links*>(at(row) + stride_ - sizeof(Links)); }
  void prefetch(std::span<const std::int64_t> ids, std::size_t floats) const;
  void link(Row row);
  void unlink(Row row);
  void log_if_kept(Row row);
  void erase_after(std::int64_t step);
  void insert_records(std::span<const std::byte> records);

  const Shape shape_;
  const std::size_t stride_;
  const unsigned chunk_shift_;
  ChunkPool& pool_;
  std::vector<std::byte*> chunks_;
  Row end_ = 0;        // of the rows that have ever been used
  Row free_ = kNoRow;  // a free row has step 0, and the next free row as its id
  Row oldest_ = kNoRow;
  Row newest_ = kNoRow;
  std::uintptr_t index_address_ = 0;  // only for prefetching
  tsl::robin_map<Entry, std::monostate, HashById, EqualById, IndexAllocator> index_;
  std::int64_t kept_step_ = 0;
  std::vector<std::byte> log_;  // records
};

}  // namespace bps
