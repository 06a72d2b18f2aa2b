#pragma once

#include <cstdint>
#include <vector>

#include "wire/message.h"
#include "worker/placement.h"

namespace bps {

// The way from one worker to a piece's global shard: through the piece's owner in the worker's
// node, or directly.
class Tree {
 public:
  // `nodes` lists each node's ranks; together they are the job's. Throws Error if not.
  Tree(const std::vector<std::vector<PeerId>>& nodes, PeerId self, std::uint32_t workers);

  // Whether a piece with this header is first summed in the node.
  bool has_node_level(const Header& header, bool average) const {
    return siblings_.size() > 1 || node_divisor(header, average) != 1;
  }

  double turn() const { return static_cast<double>(node_) / nodes_; }

  PeerId owner(const Header& header, const Piece& piece) const;

  // Fill in what a push says about its slot.
  void address_node(Header& header, bool average) const;
  void address_global(Header& header, bool average) const;

 private:
  double node_divisor(const Header& header, bool average) const;

  std::vector<PeerId> siblings_;
  std::vector<std::uint32_t> place_in_node_;  // by rank
  PeerId self_;
  std::uint32_t node_ = 0;
  std::uint32_t nodes_;
  std::size_t largest_node_ = 1;
};

}  // namespace bps
