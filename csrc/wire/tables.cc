#include "wire/tables.h"

#include <algorithm>
#include <cmath>

#include "wire/fields.h"

namespace bps {
namespace {

bool is_well_formed(const TableDefinition& table) {
  const auto is_finite = [](double value) { return std::isfinite(value); };
  return table.dim >= 1 && table.dim <= kMaxTableDim && table.min_count >= 1 &&
         table.optimizer <= RowOptimizer::kFtrl && table.initializer <= RowInitializer::kNormal &&
         table.steps_to_live <= INT64_MAX && std::ranges::all_of(table.distribution, is_finite) &&
         std::ranges::all_of(table.options, is_finite);
}

// Returns how many buckets the body lists.
std::size_t read_buckets(TableMessage& message) {
  message.buckets = fields::values_of<std::uint16_t>(message.body);
  if (std::ranges::any_of(message.buckets, [](std::size_t each) { return each >= kBuckets; })) {
    throw ProtocolError("a bucket that no table has");
  }
  return message.buckets.size();
}

bool has_fitting_sizes(TableMessage& message, std::size_t answer_body) {
  const std::size_t body = message.body.size();
  const std::size_t row = message.request.definition.dim * sizeof(float);
  switch (message.request.action) {
    case TableAction::kPull: return body % 8 == 0 && answer_body == body / 8 * row;
    case TableAction::kStage: return body % (8 + row) == 0 && answer_body == 0;
    case TableAction::kSurvey: return answer_body == read_buckets(message) * sizeof(BucketState);
    case TableAction::kApply:
    case TableAction::kRollBack:
    case TableAction::kDiscard:
    case TableAction::kDrop: return read_buckets(message) <= kBuckets && answer_body == 0;
    case TableAction::kSnapshot:
    case TableAction::kInstall: return read_buckets(message) == 1 && answer_body == 0;
    case TableAction::kRead: return body == 0;
    case TableAction::kSave:
    case TableAction::kWrite: return answer_body == 0;
  }
  return false;
}

}  // namespace

TableMessage TableMessage::decode(std::string_view payload, std::size_t answer_bytes) {
  TableMessage message{fields::take_value<TableRequest>(payload)};
  const TableRequest& request = message.request;
  if (request.name_bytes > kMaxTableNameBytes) throw ProtocolError("an overlong name of a table");
  message.name =
      fields::take(payload, round_up(request.name_bytes, 8)).substr(0, request.name_bytes);
  message.body = payload;
  if (!is_well_formed(request.definition)) throw ProtocolError("an impossible table");
  if (answer_bytes < sizeof(TableAnswer) ||
      !has_fitting_sizes(message, answer_bytes - sizeof(TableAnswer))) {
    throw ProtocolError("a request to a table that does not fit its action");
  }
  return message;
}

std::byte* TableMessage::write(TableRequest request, std::string_view name, std::byte* to) {
  request.name_bytes = static_cast<std::uint32_t>(name.size());
  std::memset(to, 0, bytes_before_body(name));
  std::memcpy(to, &request, sizeof request);
  name.copy(reinterpret_cast<char*>(to + sizeof request), name.size());
  return to + bytes_before_body(name);
}

}  // namespace bps
