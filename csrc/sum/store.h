#pragma once

#include <set>

#include "sum/roll.h"
#include "sum/slot.h"

namespace bps {

// A server's pieces of the asynchronous tensors. A push with a payload seeds a piece (kCopy), or is
// added and answered with the weights (kSum). One without settles: it is answered, and the piece
// forgotten, once every member that is left has sent one.
class Store {
 public:
  Store(Mesh& mesh, const Roll& roll) : mesh_(mesh), roll_(roll) {}

  void on_push(PeerId from, Message&& message);
  // After a milestone or a departure: fewer ranks may be holding the others back.
  void review();
  void tick(Clock::time_point now);
  void clear();

 private:
  // How far a rank is with one piece. Its updates are counted from its last milestone.
  using Progress = std::pair<Milestone, std::uint64_t>;

  struct PieceKey {
    std::uint32_t process_set;
    std::uint64_t name;
    std::uint64_t signature;
    std::uint32_t piece;
    auto operator<=>(const PieceKey&) const = default;
  };
  struct Held {
    Slot slot;  // of one push
    Progress progress;

    PeerId rank() const { return slot.parts.front().from; }
  };
  struct Weights {
    std::vector<std::byte> bytes;
    std::map<PeerId, Progress> progress;
    std::vector<Held> held;
    Clock::time_point last_push;
  };

  // The member that is least far, and how far that is.
  std::pair<Progress, PeerId> slowest(const PieceKey& key, const Weights& weights) const;
  void release(PieceKey key);
  void apply(Weights& weights, std::span<const Held> pushes);

  Mesh& mesh_;
  const Roll& roll_;
  std::map<PieceKey, Weights> pieces_;
  std::set<PieceKey> blocked_;  // those with pushes held
};

}  // namespace bps
