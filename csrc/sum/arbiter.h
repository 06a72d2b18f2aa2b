#pragma once

#include <set>
#include <unordered_map>
#include <vector>

#include "transport/mesh.h"
#include "wire/descriptor.h"

namespace bps {

// The home of some names. It collects every rank's descriptor of a round, and tells them all
// whether they agree. It alone knows who is missing, so it also times the round out.
class Arbiter {
 public:
  explicit Arbiter(Mesh& mesh) : mesh_(mesh) {}

  void on_describe(PeerId from, const Message& message);
  void cancel(PeerId from, const Key& key);
  // `rank` will describe nothing more.
  void on_leaving(PeerId rank);
  void tick(Clock::time_point now);

  // Why a round cannot succeed that lacks those of the leavers for which `lacks` holds.
  template <typename Predicate>
  std::string blame_leavers(const std::string& title, Predicate lacks) const {
    std::vector<PeerId> missing;
    for (const PeerId rank : leavers_) {
      if (lacks(rank)) missing.push_back(rank);
    }
    return missing.empty() ? std::string() : left_without(title, missing);
  }

 private:
  // The ranks that said the same.
  struct Camp {
    std::uint64_t signature;
    Descriptor descriptor;
    std::vector<PeerId> ranks;
  };

  struct Round {
    Clock::time_point began;
    std::vector<Camp> camps;
    std::vector<bool> present;
    std::uint32_t arrived = 0;
    std::uint8_t flags = 0;  // of all descriptors together

    const std::string& title() const { return camps.front().descriptor.title; }
  };

  // Sends the verdict if there can be one.
  bool decide(const Key& key, const Round& round);
  std::string left_without(const std::string& title, const std::vector<PeerId>& missing) const;
  std::string name_all(const std::vector<PeerId>& ranks) const;
  static std::string describe_camps(const Round& round);

  Mesh& mesh_;
  std::unordered_map<Key, Round, KeyHash> rounds_;
  std::set<PeerId> leavers_;
};

}  // namespace bps
