#pragma once

#include <optional>

#include "sum/weights/rank_progress.h"
#include "wire/descriptor.h"

namespace bps {

// The home of some asynchronous tensors. It has one rank seed each, and approves another rank's
// ops once that is done and that rank's descriptor agrees with the seeder's.
class WeightSeeder {
 public:
  WeightSeeder(Mesh& mesh, const RankProgress& progress) : mesh_(mesh), progress_(progress) {}

  void on_describe(PeerId from, const Message& message);
  void on_seeded(PeerId from, const Key& key);
  void on_departure(PeerId peer);
  void tick(Clock::time_point now);

 private:
  using Name = std::pair<std::uint32_t, std::uint64_t>;

  struct Caller {
    PeerId rank;
    Header header;
    Descriptor descriptor;
    Clock::time_point came;

    bool has_seed() const { return header.solo == SoloAction::kSeed; }
  };

  // Answers those who can be answered. Returns whether that was all.
  bool admit(const Name& name, std::vector<Caller>& callers, Clock::time_point now);
  std::optional<std::size_t> choose_seeder(const std::vector<Caller>& callers,
                                           Clock::time_point now) const;
  void answer(const Caller& caller, const Caller& seeder);
  void admit_all(Clock::time_point now);

  struct Tensor {
    Caller seeder;
    bool is_seeded;
  };

  Mesh& mesh_;
  const RankProgress& progress_;
  std::map<Name, Tensor> tensors_;
  std::map<Name, std::vector<Caller>> waiting_;
};

}  // namespace bps
