#pragma once

#include <memory>
#include <unordered_map>

#include "sum/slot.h"
#include "worker/op.h"
#include "worker/tree.h"

namespace bps {

using Ops = std::unordered_map<Key, std::shared_ptr<Op>, KeyHash>;

// The reducer of a piece's local owner: it pushes the node's sum to the global shard, and passes
// the result on to the node's workers.
class Relay final : public Reducer {
 public:
  Relay(Mesh& mesh, Sender& sender, const Tree& tree, const Ops& ops)
      : mesh_(mesh), sender_(sender), tree_(tree), ops_(ops) {}

  void reduce(Slot&& slot) override;

 private:
  void pass_on(const Slot& slot, const Buffer& result);
  void drop(const Slot& slot);

  Mesh& mesh_;
  Sender& sender_;
  const Tree& tree_;
  const Ops& ops_;
};

}  // namespace bps
