#include "worker/tables/distinct_ids.h"

#include <bit>
#include <numeric>

#include "common/status.h"

namespace bps {
namespace {

// Numbers the distinct ids as they come, and returns them. The probed places have four bytes each,
// so that they stay in the processor's cache; those of a hash map would have 24.
std::vector<std::int64_t> number_ids(std::span<const std::int64_t> given,
                                     std::span<std::uint32_t> numbers) {
  constexpr std::uint32_t kFree = UINT32_MAX;
  std::vector<std::uint32_t> places(std::bit_ceil(2 * given.size()), kFree);
  std::vector<std::int64_t> distinct;
  const std::size_t mask = places.size() - 1;
  for (std::size_t at = 0; at < given.size(); ++at) {
    const std::int64_t id = given[at];
    std::size_t place = scramble(static_cast<std::uint64_t>(id)) & mask;
    while (places[place] != kFree && distinct[places[place]] != id) place = (place + 1) & mask;
    if (places[place] == kFree) {
      places[place] = static_cast<std::uint32_t>(distinct.size());
      distinct.push_back(id);
    }
    numbers[at] = places[place];
  }
  return distinct;
}

}  // namespace

DistinctIds::DistinctIds(std::span<const std::int64_t> given) {
  if (given.size() >= UINT32_MAX) {
    throw Error(Code::kInvalid, "a call takes fewer than 2**32 ids; make several");
  }
  numbers_.resize(given.size());
  const std::vector<std::int64_t> distinct = number_ids(given, numbers_);

  // A counting sort orders them by their buckets.
  for (const std::int64_t id : distinct) ++starts_[bucket_of(id) + 1];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  std::vector<std::uint32_t> ordered_numbers;
  ordered_numbers.reserve(distinct.size());
  ids_.resize(distinct.size());
  for (auto next = starts_; const std::int64_t id : distinct) {
    ids_[ordered_numbers.emplace_back(next[bucket_of(id)]++)] = id;
  }
  for (std::uint32_t& number : numbers_) number = ordered_numbers[number];
}

}  // namespace bps
