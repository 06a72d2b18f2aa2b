#pragma once

#include <optional>

#include "sum/roll.h"
#include "wire/descriptor.h"

namespace bps {

// The home of some asynchronous tensors. It has one rank seed each, and lets a rank at the pieces
// once that is done and the rank's descriptor agrees with the seeder's.
class Registrar {
 public:
  Registrar(Mesh& mesh, const Roll& roll) : mesh_(mesh), roll_(roll) {}

  void on_describe(PeerId from, const Message& message);
  void on_seeded(PeerId from, const Key& key);
  void on_departure(PeerId peer);
  void tick(Clock::time_point now);

 private:
  using Name = std::pair<std::uint32_t, std::uint64_t>;

  struct Applicant {
    PeerId rank;
    Header header;
    Descriptor descriptor;
    Clock::time_point came;

    bool has_seed() const { return header.reduction == Reduction::kCopy; }
  };

  // Answers those who can be answered. Returns whether that was all.
  bool admit(const Name& name, std::vector<Applicant>& applicants, Clock::time_point now);
  std::optional<std::size_t> choose_founder(const std::vector<Applicant>& applicants,
                                            Clock::time_point now) const;
  void answer(const Applicant& applicant, const Applicant& founder);
  void admit_all(Clock::time_point now);

  struct Tensor {
    Applicant founder;
    bool is_seeded;
  };

  Mesh& mesh_;
  const Roll& roll_;
  std::map<Name, Tensor> tensors_;
  std::map<Name, std::vector<Applicant>> waiting_;
};

}  // namespace bps
