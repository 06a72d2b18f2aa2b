#include "worker/compressed_tensors.h"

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

void CompressedTensors::admit(Request& request, std::size_t least_bytes) {
  Codec& codec = request.codec;
  if (!codec || codec.accesses_memory()) return;
  const bool is_small = request.bytes() < least_bytes;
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
  }
  entry->second.last_use = ++uses_;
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
