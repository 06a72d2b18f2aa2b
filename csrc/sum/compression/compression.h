#pragma once

#include <span>

#include "common/buffer.h"
#include "wire/codec.h"

// The encodings of one partition. Their size depends only on the codec and the number of values,
// so that an encoded piece travels like any other.
namespace bps {

// The encoded values follow it.
struct Preamble {
  Codec codec;
  std::uint64_t draw = 0;  // seeds the random choices
  std::uint32_t count = 0;
  float scale = 0;         // NaN if some value was not finite; then all decode to NaN
  std::uint64_t turn = 0;  // the earlier exchanges of this partition, if the scheme is random

  std::size_t encoded_bytes() const;
  bool is_finite() const;
  // Throws ProtocolError unless it is well-formed and fits the size of `encoded`.
  static Preamble of(const Buffer& encoded);
};
static_assert(sizeof(Preamble) == 56, "a preamble has no padding");

// Fills in the scale, and writes encoded_bytes().
void encode(Preamble& preamble, const float* values, std::byte* encoded);
// Adds `sign` times the decoded values. Throws ProtocolError.
void add_decoded(const Preamble& preamble, const std::byte* encoded, float sign, float* values);

}  // namespace bps
