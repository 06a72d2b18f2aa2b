#include "wire/descriptor.h"

#include <algorithm>

#include "wire/fields.h"

namespace bps {
namespace {

using fields::append;
using fields::take;
using fields::values_of;

// The codec and the time-out, if any, follow it; then the members, counts, title and action.
struct Prefix {
  std::uint64_t elements;
  Collective collective;
  Operation operation;
  DType dtype;
  std::uint8_t options;
  std::uint32_t members;
  std::uint32_t counts;
  std::uint32_t title_bytes;
};
static_assert(sizeof(Prefix) == 24, "a prefix has no padding");

constexpr unsigned kAllowsAbsent = 1, kHasCodec = 2, kHasTimeout = 4;

}  // namespace

std::string Descriptor::encode() const {
  const Prefix prefix{outline.elements,
                      outline.collective,
                      outline.operation,
                      outline.dtype,
                      static_cast<std::uint8_t>((outline.allows_absent ? kAllowsAbsent : 0) |
                                                (outline.codec ? kHasCodec : 0) |
                                                (timeout_ms != 0 ? kHasTimeout : 0)),
                      static_cast<std::uint32_t>(members.size()),
                      static_cast<std::uint32_t>(counts.size()),
                      static_cast<std::uint32_t>(title.size())};
  std::string bytes;
  bytes.reserve(sizeof prefix + title.size() + action.size());
  append(bytes, &prefix, 1);
  append(bytes, &outline.codec, outline.codec ? 1 : 0);
  append(bytes, &timeout_ms, timeout_ms != 0 ? 1 : 0);
  append(bytes, members.data(), members.size());
  append(bytes, counts.data(), counts.size());
  bytes.append(title).append(action);
  return bytes;
}

Descriptor Descriptor::decode(std::string_view bytes) {
  Prefix prefix{};
  std::ranges::copy(take(bytes, sizeof prefix), reinterpret_cast<char*>(&prefix));
  if (prefix.elements > kMaxElements || !is_known(prefix.collective) ||
      !is_known(prefix.operation) || static_cast<std::size_t>(prefix.dtype) >= kDTypes.size()) {
    throw ProtocolError("a descriptor of an impossible op");
  }
  Descriptor descriptor{.outline = {prefix.elements, prefix.collective, prefix.operation,
                                    prefix.dtype, (prefix.options & kAllowsAbsent) != 0}};
  if ((prefix.options & kHasCodec) != 0) {
    std::ranges::copy(take(bytes, sizeof(Codec)),
                      reinterpret_cast<char*>(&descriptor.outline.codec));
    if (!descriptor.outline.codec.is_valid() || prefix.collective != Collective::kAllreduce) {
      throw ProtocolError("a descriptor with an impossible codec");
    }
  }
  if ((prefix.options & kHasTimeout) != 0) {
    descriptor.timeout_ms = values_of<std::uint32_t>(take(bytes, sizeof(std::uint32_t))).front();
  }
  descriptor.members = values_of<PeerId>(take(bytes, prefix.members * sizeof(PeerId)));
  descriptor.counts = decode_counts(take(bytes, prefix.counts * sizeof(std::int64_t)));
  descriptor.title = take(bytes, prefix.title_bytes);
  descriptor.action = bytes;
  return descriptor;
}

std::string encode_counts(const std::vector<std::int64_t>& counts) {
  std::string bytes;
  append(bytes, counts.data(), counts.size());
  return bytes;
}

std::vector<std::int64_t> decode_counts(std::string_view bytes) {
  auto counts = values_of<std::int64_t>(bytes);
  const auto is_impossible = [](std::int64_t count) {
    return static_cast<std::uint64_t>(count) > kMaxElements;
  };
  if (std::ranges::any_of(counts, is_impossible)) throw ProtocolError("an impossible row count");
  return counts;
}

}  // namespace bps
