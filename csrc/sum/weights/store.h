#pragma once

#include <set>

#include "sum/slot.h"
#include "sum/weights/rank_progress.h"

namespace bps {

// A server's pieces of the asynchronous tensors. Each push seeds, updates or settles a piece, as
// its SoloAction says. A piece is forgotten once every member that is left has settled it.
class Store {
 public:
  Store(Mesh& mesh, const RankProgress& progress) : mesh_(mesh), progress_(progress) {}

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
  using UpdateCounts = std::vector<std::pair<std::uint64_t, PeerId>>;
  UpdateCounts update_counts(const PieceKey& key, const Weights& weights) const;
  std::optional<PeerId> rank_to_wait_for(const Held& push, const UpdateCounts& ranks) const;
  void release(PieceKey key);
  void apply(Weights& weights, std::span<const Held> pushes);

  Mesh& mesh_;
  const RankProgress& progress_;
  std::map<PieceKey, Weights> pieces_;
  std::set<PieceKey> blocked_;  // those with pushes held
};

}  // namespace bps
