#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/buffer.h"
#include "wire/hash.h"

// What a rank asks a shard about a table. A push with SoloAction::kTable carries a TableRequest,
// the table's name, padded to 8 bytes, and a body. Its result is a TableAnswer and a body.
namespace bps {

// Saved tables depend on these two, so they must never change.
inline constexpr std::size_t kBuckets = 1024;
constexpr std::uint32_t bucket_of(std::int64_t id) {
  return static_cast<std::uint32_t>(scramble(static_cast<std::uint64_t>(id)) >> 54U);
}

inline constexpr std::size_t kMaxTableDim = std::size_t{1} << 16U;
inline constexpr std::size_t kMaxTableNameBytes = 256;

// NOLINTBEGIN(performance-enum-size): smaller ones would leave padding
enum class RowOptimizer : std::uint32_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kFtrl };
enum class RowInitializer : std::uint32_t { kUniform, kNormal };

// The comments give the request's body, and then the answer's.
enum class TableAction : std::uint32_t {
  kPull,      // ids; their values
  kStage,     // ids in order of their buckets, and then a row for each. The shard only keeps them.
  kApply,     // bucket numbers. Each updates its rows with those staged for `version`.
  kSurvey,    // bucket numbers; a BucketState for each
  kRollBack,  // bucket numbers. Each goes back to `version`, which it has kept.
  kDrop,      // bucket numbers
  kSnapshot,  // one bucket number. The answer's `number` is the size of its copy, for kRead.
  kRead,      // nothing; the copy's bytes from `offset` on
  kWrite,     // the bytes from `offset` on of a copy, which has `size` bytes
  kInstall,   // one bucket number. It becomes the copy that has been written.
  kDiscard,   // bucket numbers. Each forgets what this rank has staged.
  kSave,      // a SaveOrder's text, or nothing. The answer's `number` counts the pending orders.
};

enum class TableOutcome : std::uint32_t {
  kDone,
  kOtherDefinition,  // the table has rows already, under the answer's `definition`
  kNoMemory,         // nothing was staged or installed; `number` bytes are available
  kBadCopy,          // nothing was installed
};
// NOLINTEND(performance-enum-size)

struct TableDefinition {
  std::uint32_t dim = 1;
  std::uint32_t min_count = 1;
  RowOptimizer optimizer = RowOptimizer::kSgd;
  RowInitializer initializer = RowInitializer::kUniform;
  std::uint64_t seed = 0;
  std::uint64_t steps_to_live = 0;  // 0 is no limit, also in the next one
  std::uint64_t max_bytes = 0;
  std::array<double, 2> distribution{};  // the low and high ends, or the mean and the deviation
  std::array<double, 4> options{};       // of the optimizer; see row_math.cc

  bool operator==(const TableDefinition&) const = default;
};

// Names one push or load, and so the table's contents after it. All zeros stand for an empty table.
struct TableVersion {
  std::uint64_t job = 0;  // random, and new in each generation
  std::uint32_t generation = 0;
  std::uint32_t is_alone = 0;  // then `count` is one rank's own
  std::uint64_t count = 0;

  auto operator<=>(const TableVersion&) const = default;
  explicit operator bool() const { return *this != TableVersion{}; }
  bool is_at_least(const TableVersion& other) const { return job == other.job && *this >= other; }
};

struct TableRequest {
  enum Flag : std::uint8_t {
    kAssigns = 1U << 0U,  // kApply: the staged rows are values, not gradients
    kAlone = 1U << 1U,    // kApply: only this rank's rows, as in asynchronous mode
    kMoves = 1U << 2U,    // kSnapshot, kInstall: the copy includes what undoes the latest pushes
  };

  TableDefinition definition;
  TableVersion version;
  TableVersion kept;  // kApply, kInstall: the last commit's, to which the table may be rolled back
  double rate = 0;
  double divisor = 1;
  std::int64_t since = 0;  // kSnapshot: only the rows pushed after this step
  std::uint64_t copy = 0;  // chosen by the rank
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  TableAction action = TableAction::kPull;
  std::uint32_t flags = 0;
  std::uint32_t position = 0;  // the rank's place in the sum
  std::uint32_t name_bytes = 0;

  bool has(Flag flag) const { return (flags & flag) != 0; }
};
static_assert(sizeof(TableRequest) == 200, "a request has no padding");

struct TableAnswer {
  enum Note : std::uint8_t {
    kHasEvicted = 1U << 0U,     // a bucket has made room for the first time
    kIsLowOnMemory = 1U << 1U,  // `number` bytes are available
  };

  TableDefinition definition;
  TableOutcome outcome = TableOutcome::kDone;
  std::uint32_t notes = 0;
  std::uint64_t number = 0;  // after kApply, the table's updates so far
};
static_assert(sizeof(TableAnswer) == 104, "an answer has no padding");

// How far a bucket has come.
struct BucketProgress {
  TableVersion version;
  std::int64_t step = 0;     // the pushes and fills
  std::int64_t updates = 0;  // the pushes alone
  std::uint64_t evicted = 0;
};

// A copy of a bucket is this and then four lists of records: the rows, the counts of ids that have
// no row yet, and for each of the two what they were at `kept`. See RowSet for a record.
struct BucketState {
  BucketProgress now;
  BucketProgress kept;
  std::uint64_t is_replaced = 0;  // by a load, since `kept`
  // No row that expiry or the cap has removed is newer than this step and id.
  std::array<std::int64_t, 2> oldest{};
  std::array<std::uint64_t, 4> records{};
};
static_assert(sizeof(BucketState) == 152, "a state has no padding");

// A checked request, which points into a payload.
struct TableMessage {
  TableRequest request;
  std::string_view name;
  std::string_view body;
  std::vector<std::uint16_t> buckets;  // if the body lists any

  // Throws ProtocolError unless it is well-formed, and `answer_bytes` is what it needs.
  static TableMessage decode(std::string_view payload, std::size_t answer_bytes);
  static std::size_t bytes_before_body(std::string_view name) {
    return sizeof(TableRequest) + round_up(name.size(), 8);
  }
  // Returns where the body goes.
  static std::byte* write(TableRequest request, std::string_view name, std::byte* to);
};

}  // namespace bps
