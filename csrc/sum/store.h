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
  struct PieceKey {
    std::uint32_t process_set;
    std::uint64_t name;
    std::uint64_t signature;
    std::uint32_t piece;
    auto operator<=>(const PieceKey&) const = default;
  };
  struct Held {
    Slot slot;  // of one push
    // The updates that every other rank must have made for it to go on.
    std::uint64_t needs = 0;

    PeerId rank() const { return slot.parts.front().from; }
  };
  struct Weights {
    std::vector<std::byte> bytes;
    std::optional<PeerId> seeder;  // until the first update
    std::map<PeerId, std::uint64_t> updates;
    std::vector<Held> held;
    Clock::time_point last_push;
  };

  void seed(Weights& weights, const Held& push, bool is_new);
  // The members that are left, with their numbers of updates; the slowest first.
  using Standings = std::vector<std::pair<std::uint64_t, PeerId>>;
  Standings standings(const PieceKey& key, const Weights& weights) const;
  std::optional<PeerId> obstacle(const Held& push, const Standings& ranks) const;
  void release(PieceKey key);
  void apply(Weights& weights, std::span<const Held> pushes);

  Mesh& mesh_;
  const Roll& roll_;
  std::map<PieceKey, Weights> pieces_;
  std::set<PieceKey> blocked_;  // those with pushes held
};

}  // namespace bps
