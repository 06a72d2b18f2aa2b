#include "worker/compressed_tensors.h"

#include <cstdio>

#include "sum/compression/memories.h"
#include "wire/hash.h"

namespace bps {
namespace {

std::uint64_t stream_of(const std::string& compressor, std::uint64_t source, std::size_t values) {
  return hash_text(compressor, scramble(source) + values);
}

std::vector<MemoryPart> parts_of(const Codec& codec) {
  std::vector<MemoryPart> parts;
  if (codec.is_random()) parts.push_back(MemoryPart::kTurns);
  if (codec.momentum != 0) parts.push_back(MemoryPart::kVelocity);
  if (codec.has(Codec::kFeedback)) {
    parts.push_back(MemoryPart::kNodeFeedback);
    parts.push_back(MemoryPart::kShardFeedback);
  }
  return parts;
}

}  // namespace

void CompressedTensors::admit(Request& request, const Membership& job) {
  Codec& codec = request.codec;
  if (!codec || codec.accesses_memory()) return;
  const bool is_small = request.bytes() < job.least_compressed_bytes;
  if (request.dtype != DType::kFloat32 || (is_small && codec.momentum == 0)) {
    codec = {};
    return;
  }
  const std::string words = codec.in_words();
  const std::uint64_t source = codec.stream;
  if (is_small) codec = {.scheme = Scheme::kWhole, .momentum = codec.momentum};
  codec.stream = stream_of(words, source, request.elements());

  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] =
      entries_.try_emplace({request.process_set, hash_text(request.name), codec.stream});
  if (is_new) {
    entry->second = {request.process_set, request.name,   words, source,
                     request.elements(),  parts_of(codec)};
    if (codec.has(Codec::kFeedback) || codec.momentum != 0) count(entry->second, job);
  }
  entry->second.last_use = ++uses_;
}

// Warns before anything is forgotten. The tensors are spread over the nodes and the shards, so only
// a rank sees how many there are.
void CompressedTensors::count(const Entry& entry, const Membership& job) {
  if (entry.values * sizeof(float) < Memories::kFullWeight) return;
  const std::size_t most = job.most_compressed_tensors;
  if (++large_entries_ != most - (most / 4) || job.self.id != 0) return;
  std::fprintf(
      stderr,
      "byteps_like: warning: this job has compressed %zu different tensors. Each name and "
      "size has its own feedback and momentum, so neither should change from step to step. "
      "A process keeps that state for up to %zu tensors (BYTEPS_MAX_COMPRESSED_TENSORS).\n",
      large_entries_, most);
}

std::uint64_t CompressedTensors::uses() const {
  const std::scoped_lock lock(mutex_);
  return uses_;
}

std::vector<CompressedTensors::Entry> CompressedTensors::used_since(std::uint64_t uses) const {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> used;
  for (const auto& [key, entry] : entries_) {
    if (entry.last_use > uses) used.push_back(entry);
  }
  return used;
}

Codec CompressedTensors::accessor(const Entry& entry, MemoryPart part, bool writes) {
  return {.scheme = Scheme::kWhole,
          .options = writes ? std::uint8_t{Codec::kWrites} : std::uint8_t{0},
          .part = part,
          .stream = stream_of(entry.compressor, entry.source, entry.values)};
}

}  // namespace bps
