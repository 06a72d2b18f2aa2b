#include "wire/asynchronous.h"

#include "wire/fields.h"

namespace bps {

std::string MilestoneReport::encode() const {
  std::string bytes;
  fields::append(bytes, &milestone.synchronous.first, 1);
  fields::append(bytes, &milestone.synchronous.second, 1);
  fields::append(bytes, &milestone.settlements, 1);
  fields::append(bytes, members.data(), members.size());
  return bytes;
}

MilestoneReport MilestoneReport::decode(std::string_view bytes) {
  const auto epoch = fields::take_value<std::uint32_t>(bytes);
  const auto ops = fields::take_value<std::uint64_t>(bytes);
  const auto settlements = fields::take_value<std::uint64_t>(bytes);
  return {{{epoch, ops}, settlements}, fields::values_of<PeerId>(bytes)};
}

std::string LossReport::encode() const {
  std::string bytes;
  fields::append(bytes, &worker, 1);
  return bytes + reason;
}

LossReport LossReport::decode(std::string_view bytes) {
  const auto worker = fields::take_value<PeerId>(bytes);
  return {worker, std::string(bytes)};
}

}  // namespace bps
