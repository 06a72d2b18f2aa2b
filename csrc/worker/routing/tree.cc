#include "worker/routing/tree.h"

#include <algorithm>
#include <bit>

#include "wire/hash.h"

namespace bps {

Tree::Tree(std::vector<std::vector<PeerId>> nodes, PeerId self, std::uint32_t workers)
    : nodes_(std::move(nodes)), positions_(workers), self_(self) {
  bool sound = true;
  for (std::uint32_t node = 0; node < nodes_.size(); ++node) {
    for (std::uint32_t place = 0; const PeerId rank : nodes_[node]) {
      sound = sound && rank < workers && !has(rank);
      if (sound) positions_[rank] = {node, place++};
    }
    sound = sound && !nodes_[node].empty();
    size_ += nodes_[node].size();
    largest_node_ = std::max(largest_node_, nodes_[node].size());
  }
  if (!sound || !has(self)) throw Error(Code::kInvalid, "the nodes must list every member once");
}

// A shard in this node's own worker is its pieces' owner too, which saves them a hop.
PeerId Tree::owner(const Header& header, const Piece& piece) const {
  const std::uint64_t turn =
      has(piece.shard) ? positions_[piece.shard].place : scramble(header.key.name) + piece.number;
  return siblings()[turn % siblings().size()];
}

PeerId Tree::forwarder(PeerId root, std::uint64_t turn) const {
  if (size_ == 1) return root;
  const auto other_than = [turn](std::size_t own, std::size_t count) {
    return (own + 1 + (turn % (count - 1))) % count;
  };
  const auto [node, place] = positions_[root];
  if (is_one_node()) return nodes_[node][other_than(place, size_)];
  const std::vector<PeerId>& ranks = nodes_[other_than(node, nodes_.size())];
  return ranks[turn / (nodes_.size() - 1) % ranks.size()];
}

// A node's float16 sum could overflow where the mean does not. Dividing it by a power of two
// prevents that, and rounds nothing but subnormals.
double Tree::node_divisor(const Header& header, bool average) const {
  const bool narrow = average && header.dtype == DType::kFloat16;
  return narrow ? static_cast<double>(std::bit_ceil(largest_node_)) : 1;
}

void Tree::address_node(Header& header, bool average) const {
  header.flags |= kNodeLevel;
  header.position = positions_[self_].place;
  header.contributors = static_cast<std::uint32_t>(siblings().size());
  header.divisor = node_divisor(header, average);
}

void Tree::address_global(Header& header, bool average) const {
  header.flags &= static_cast<std::uint8_t>(~kNodeLevel);
  header.position = positions_[self_].node;
  header.contributors = static_cast<std::uint32_t>(nodes_.size());
  header.divisor = average ? static_cast<double>(size_) / node_divisor(header, average) : 1;
}

}  // namespace bps
