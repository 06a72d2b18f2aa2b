#pragma once

#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "transport/mesh.h"
#include "worker/request.h"

namespace bps {

// The tensors that this rank has had compressed, and of which its node or the shards remember
// something. A backup goes by this list. Thread-safe.
class CompressedTensors {
 public:
  struct Entry {
    std::int32_t process_set = 0;
    std::string name;
    std::string compressor;    // in words
    std::uint64_t source = 0;  // the stream that the caller gave
    std::size_t values = 0;
    std::vector<MemoryPart> parts;
    std::uint64_t last_use = 0;
  };

  // A list shares one codec, but only its larger float32 tensors are compressed. This gives a
  // request the codec that it travels with, and notes it.
  void admit(Request& request, const Membership& job);

  std::uint64_t uses() const;
  std::vector<Entry> used_since(std::uint64_t uses) const;

  // The codec for an op of the entry's name that reads or writes one part of its memory.
  static Codec accessor(const Entry& entry, MemoryPart part, bool writes);

 private:
  void count(const Entry& entry, const Membership& job);

  mutable std::mutex mutex_;
  std::map<std::tuple<std::int32_t, std::uint64_t, std::uint64_t>, Entry> entries_;
  std::uint64_t uses_ = 0;
  std::size_t large_entries_ = 0;
};

}  // namespace bps
