#include "worker/tree.h"

#include <algorithm>
#include <bit>

#include "wire/hash.h"

namespace bps {

Tree::Tree(const std::vector<std::vector<PeerId>>& nodes, PeerId self, std::uint32_t workers)
    : place_in_node_(workers, workers),
      self_(self),
      nodes_(static_cast<std::uint32_t>(nodes.size())) {
  std::size_t listed = 0;
  for (std::uint32_t node = 0; node < nodes.size(); ++node) {
    for (std::uint32_t place = 0; place < nodes[node].size(); ++place, ++listed) {
      const PeerId rank = nodes[node][place];
      if (rank < workers) place_in_node_[rank] = place;
      if (rank == self) node_ = node;
    }
    largest_node_ = std::max(largest_node_, nodes[node].size());
  }
  if (self >= workers || listed != workers || std::ranges::count(place_in_node_, workers) > 0) {
    throw Error(Code::kInvalid, "the nodes must list every rank once");
  }
  siblings_ = nodes[node_];
}

// A shard in this node's own worker is its pieces' owner too, which saves them a hop.
PeerId Tree::owner(const Header& header, const Piece& piece) const {
  const bool in_worker = piece.shard < place_in_node_.size();
  const std::uint64_t turn =
      in_worker ? place_in_node_[piece.shard] : scramble(header.key.name) + piece.number;
  return siblings_[turn % siblings_.size()];
}

// A node's float16 sum could overflow where the mean does not. Dividing it by a power of two
// prevents that, and rounds nothing but subnormals.
double Tree::node_divisor(const Header& header, bool average) const {
  const bool narrow = average && header.dtype == DType::kFloat16;
  return narrow ? static_cast<double>(std::bit_ceil(largest_node_)) : 1;
}

void Tree::address_node(Header& header, bool average) const {
  header.flags |= kNodeLevel;
  header.position = place_in_node_[self_];
  header.contributors = static_cast<std::uint32_t>(siblings_.size());
  header.divisor = node_divisor(header, average);
}

void Tree::address_global(Header& header, bool average) const {
  const auto workers = static_cast<double>(place_in_node_.size());
  header.flags &= static_cast<std::uint8_t>(~kNodeLevel);
  header.position = node_;
  header.contributors = nodes_;
  header.divisor = average ? workers / node_divisor(header, average) : 1;
}

}  // namespace bps
