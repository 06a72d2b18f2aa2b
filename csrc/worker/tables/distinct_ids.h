#pragma once

#include <span>
#include <vector>

#include "wire/tables.h"

namespace bps {

// A call's ids without repeats, in the order of their buckets, and which one each given id is.
class DistinctIds {
 public:
  // Throws Error if there are too many.
  explicit DistinctIds(std::span<const std::int64_t> given);

  std::size_t size() const { return ids_.size(); }
  std::int64_t operator[](std::size_t number) const { return ids_[number]; }
  // The number of the bucket's first id.
  std::size_t start_of(std::size_t bucket) const { return starts_[bucket]; }
  // For each id that was given.
  std::span<const std::uint32_t> numbers() const { return numbers_; }

 private:
  std::vector<std::int64_t> ids_;
  std::array<std::uint32_t, kBuckets + 1> starts_{};
  std::vector<std::uint32_t> numbers_;
};

}  // namespace bps
