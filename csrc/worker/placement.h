#pragma once

#include <cstdint>
#include <vector>

#include "wire/types.h"

namespace bps {

struct Share {
  PeerId shard;
  std::uint32_t weight;
  std::size_t piece_bytes;  // but see Placement's constructor
};

struct Piece {
  std::uint64_t offset;
  std::uint32_t bytes;
  PeerId shard;
};

// Which shard sums which bytes: a pure function of a tensor's name and size, and of the shares.
class Placement {
 public:
  // A stripe that would have more than `depth` of its share's pieces gets larger ones, of up to
  // `largest_piece` bytes. Throws Error for shares or sizes that cannot work.
  Placement(std::vector<Share> shares, std::size_t largest_piece, std::size_t depth);

  const std::vector<Share>& shares() const { return shares_; }

  // The shard that gives a name's verdicts, and sums it if it is small.
  PeerId home(std::uint64_t name) const { return shares_[home_index(name)].shard; }

  // The pieces of a tensor, interleaved over the shards in proportion to their shares. Sent in
  // this order they keep every link busy to the end.
  std::vector<Piece> cut(std::uint64_t name, std::uint64_t bytes) const;

 private:
  std::size_t home_index(std::uint64_t name) const;

  std::vector<Share> shares_;
  std::vector<std::uint64_t> running_weight_;
  std::uint32_t least_weight_ = ~0U;
  std::size_t largest_piece_;
  std::size_t depth_;
  std::size_t largest_whole_;
};

}  // namespace bps
