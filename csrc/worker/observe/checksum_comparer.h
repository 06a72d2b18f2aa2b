#pragma once

#include <cstdio>
#include <cstring>
#include <unordered_map>

#include "worker/ops/op.h"

namespace bps {

// Compares the checksums that a group's members send to the first of them, and prints a warning if
// they differ. Nobody waits for it, so a rank that never sends one cannot stall the job. Only
// graphs that an earlier release has saved send them; _observe/divergence.py compares the weights.
class ChecksumComparer {
 public:
  // The request's input and output are the checksum, and its detail the warning.
  static void send(Mesh& mesh, Op& op) {
    Header header{.kind = Kind::kChecksum,
                  .key = op.key,
                  .contributors = static_cast<std::uint32_t>(op.group->members.size())};
    std::memcpy(&header.signature, op.request.input, sizeof header.signature);
    std::memcpy(op.output(mesh.pool(), sizeof header.signature), &header.signature,
                sizeof header.signature);
    mesh.send(op.group->members.front(), text_message(header, op.request.detail));
  }

  void on_checksum(const Message& message) {
    const Header& header = message.header;
    if (comparisons_.size() > kMostOpen) comparisons_.clear();
    Comparison& comparison =
        comparisons_.try_emplace(header.key, Comparison{header.signature}).first->second;
    if (header.signature != comparison.checksum && !std::exchange(comparison.warned, true)) {
      std::fprintf(stderr, "%s\n", std::string(message.payload.text()).c_str());
    }
    if (++comparison.arrived >= header.contributors) comparisons_.erase(header.key);
  }

 private:
  // Beyond this many, open comparisons are dropped: one that lacks a joined rank never ends.
  static constexpr std::size_t kMostOpen = 1024;

  struct Comparison {
    std::uint64_t checksum;
    std::uint32_t arrived = 0;
    bool warned = false;
  };

  std::unordered_map<Key, Comparison, KeyHash> comparisons_;
};

}  // namespace bps
