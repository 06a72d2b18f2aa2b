#pragma once

#include <cstdint>
#include <vector>

#include "wire/message.h"
#include "worker/routing/placement.h"

namespace bps {

// The way from one worker to a piece's global shard: through the piece's owner in the worker's
// node, or directly.
class Tree {
 public:
  // `nodes` lists the members in each node. Throws Error unless they are different ranks of a job
  // of `workers`, `self` among them.
  Tree(std::vector<std::vector<PeerId>> nodes, PeerId self, std::uint32_t workers);

  std::size_t size() const { return size_; }
  bool has(PeerId rank) const {
    return rank < positions_.size() && positions_[rank].node != kNowhere;
  }
  bool is_one_node() const { return nodes_.size() == 1; }

  // Whether a piece with this header is first summed in the node.
  bool has_node_level(const Header& header, bool average) const {
    return siblings().size() > 1 || node_divisor(header, average) != 1;
  }

  double turn() const {
    return static_cast<double>(positions_[self_].node) / static_cast<double>(nodes_.size());
  }

  PeerId owner(const Header& header, const Piece& piece) const;

  // The shard for a piece that `root` broadcasts. The other nodes take turns at passing pieces on,
  // so that no NIC, the root's included, carries the tensor more than once each way.
  PeerId forwarder(PeerId root, std::uint64_t turn) const;

  // Fill in what a push says about its slot.
  void address_node(Header& header, bool average) const;
  void address_global(Header& header, bool average) const;

 private:
  static constexpr std::uint32_t kNowhere = ~0U;

  struct Position {
    std::uint32_t node = kNowhere;
    std::uint32_t place = 0;
  };

  const std::vector<PeerId>& siblings() const { return nodes_[positions_[self_].node]; }
  double node_divisor(const Header& header, bool average) const;

  std::vector<std::vector<PeerId>> nodes_;
  std::vector<Position> positions_;  // by rank
  PeerId self_;
  std::size_t size_ = 0;
  std::size_t largest_node_ = 1;
};

}  // namespace bps
