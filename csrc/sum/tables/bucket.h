#pragma once

#include "sum/tables/row_set.h"

namespace bps {

// Rows that a rank has sent for one bucket, and that wait for the push to be applied.
struct StagedRows {
  TableVersion version;
  std::uint32_t position;
  std::span<const std::int64_t> ids;
  const float* rows;
  std::shared_ptr<void> owner;
};

// The rows of the ids that hash to one number. Its contents depend only on its pushes, so it has
// the same bits on any shard.
class Bucket {
 public:
  // The smallest `max_bytes` that gives each bucket room for a row.
  static std::uint64_t least_max_bytes(const TableDefinition& table);

  Bucket(const TableDefinition& table, std::uint32_t number, ChunkPool& pool);

  void read(std::span<const std::int64_t> ids, float* values) const;
  // By how much it would grow if it took these ids.
  std::size_t growth_for(std::span<const std::int64_t> ids) const;
  std::size_t bytes() const { return rows_.bytes() + counts_.bytes(); }
  std::size_t size() const { return rows_.size(); }
  const BucketProgress& progress() const { return now_; }
  BucketState state() const;

  // A new bucket for its place. A faster rank may have begun the next push, which it takes over.
  std::unique_ptr<Bucket> emptied();

  void stage(StagedRows rows);
  void discard(std::uint32_t position);
  // Every rank asks for this, and the first one has it done.
  void apply(const TableRequest& push);
  // Does nothing unless that is the version that it has kept.
  void roll_back(const TableVersion& version);

  Buffer snapshot(const TableRequest& request) const;
  // Returns false, and changes nothing, unless `copy` is a copy of such a bucket.
  bool install(const TableRequest& request, std::span<const std::byte> copy);

 private:
  struct Gradient {
    std::int64_t id;
    std::uint32_t position;
    const float* values;
    RowSet::Row row;
  };

  void keep(const TableVersion& version);
  std::vector<Gradient> gradients_of(const TableRequest& push) const;
  void update_rows(const TableRequest& push, std::span<const Gradient> gradients);
  RowSet::Row admit(std::int64_t id, bool at_once);
  void remove_old_rows();
  bool are_own_records(const RowSet& set, std::span<const std::byte> records, std::int64_t first,
                       std::int64_t last, std::vector<std::int64_t>& ids) const;

  const TableDefinition table_;
  const std::uint32_t number_;
  ChunkPool& pool_;
  RowSet rows_;
  RowSet counts_;  // of the pushes of ids that have no row yet; one integer each
  BucketProgress now_;
  BucketProgress kept_;
  bool is_replaced_ = false;  // since `kept_`
  TableVersion applied_;      // unlike `now_`, it does not go back
  std::vector<StagedRows> staged_;
};

}  // namespace bps
