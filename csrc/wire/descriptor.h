#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "wire/codec.h"
#include "wire/collectives.h"
#include "wire/types.h"

namespace bps {

// Lists with an entry for each rank must fit one message.
inline constexpr std::size_t kMaxListedRanks = 4096;
inline constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 48U;

// As much of an op as a rank that has joined needs, to take part with nothing.
struct Outline {
  std::uint64_t elements = 0;  // of one row, for an allgather
  Collective collective = Collective::kAllreduce;
  Operation operation = Operation::kSum;
  DType dtype = DType::kUint8;
  bool allows_absent = false;
  Codec codec;
};

// What a rank says about an op. The home only compares and quotes the action, so that is text.
struct Descriptor {
  std::string title;   // how messages call the tensor; it may differ between ranks
  std::string action;  // "asked for the sum of float32 [3, 4]"; it must not
  Outline outline;
  std::vector<PeerId> members;       // in order; empty for the whole job
  std::vector<std::int64_t> counts;  // the rows that it gives to everyone, or to each member
  std::uint32_t timeout_ms = 0;      // how long it may wait; 0 for as long as the job allows

  std::string encode() const;
  // Throws ProtocolError.
  static Descriptor decode(std::string_view bytes);
};

// The payload of a good verdict: the rows that come from each member, or a join's outcome.
std::string encode_counts(const std::vector<std::int64_t>& counts);
std::vector<std::int64_t> decode_counts(std::string_view bytes);

}  // namespace bps
