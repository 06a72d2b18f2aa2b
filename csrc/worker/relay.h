#pragma once

#include "sum/slot.h"
#include "worker/op.h"

namespace bps {

// The reducer of a piece's local owner: it pushes the node's sum to the global shard, and passes
// the result on to the node's workers.
class Relay final : public Reducer {
 public:
  Relay(Mesh& mesh, Sender& sender, const Ops& ops) : mesh_(mesh), sender_(sender), ops_(ops) {}

  void reduce(Slot&& slot) override;

 private:
  void pass_on(const Slot& slot, const Buffer& result);
  void drop(const Slot& slot);

  Mesh& mesh_;
  Sender& sender_;
  const Ops& ops_;
};

}  // namespace bps
