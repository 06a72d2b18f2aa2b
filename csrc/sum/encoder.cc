#include "sum/encoder.h"

#include <algorithm>
#include <cstring>

#include "sum/float_mode.h"
#include "wire/hash.h"

namespace bps {
namespace {

// A tensor whose name has been used this often without it belongs to a model that is gone. A count,
// unlike a time, keeps the results the same on every run.
constexpr std::uint64_t kUsesRemembered = 1024;

std::span<float> floats_in(const Buffer& buffer) {
  return {reinterpret_cast<float*>(buffer.data), buffer.size / sizeof(float)};
}

// All nodes and the shard keep the same random indices, so those need not travel, and the shard's
// encoding loses nothing. Their rounding must be independent.
std::uint64_t draw_for(const Codec& codec, const Header& header) {
  const std::uint64_t own = codec.scheme == Scheme::kDithering ? header.position : 0;
  std::uint64_t draw = codec.seed;
  for (const std::uint64_t part : {header.key.name, header.key.round, own,
                                   (std::uint64_t{header.key.epoch} << 32U) + header.piece}) {
    draw = scramble(scramble(draw) + part + 1);
  }
  return draw;
}

void add_momentum(float momentum, std::span<const float> before, std::span<float> velocity,
                  std::span<float> values) {
  if (before.size() != values.size()) {
    std::ranges::fill(velocity, 0.0F);
    before = velocity;
  }
  for (std::size_t index = 0; index < values.size(); ++index) {
    velocity[index] = (momentum * before[index]) + values[index];
    values[index] += momentum * velocity[index];
  }
}

}  // namespace

Encoder::Draft Encoder::encode(const Codec& codec, const Header& header, Buffer values) {
  const DefaultFloatMode mode;
  const std::span<float> floats = floats_in(values);
  Draft draft{.key = header.key, .piece = header.piece, .stream = codec.stream};
  if (codec.momentum != 0 || codec.has(Codec::kFeedback)) {
    const Memory& memory = streams_of(draft).memories[codec.stream];
    if (codec.momentum != 0) {
      draft.velocity = pool_.allocate(values.size);
      add_momentum(codec.momentum, memory.velocity, floats_in(draft.velocity), floats);
    }
    if (memory.residual.size() == floats.size()) {
      std::ranges::transform(floats, memory.residual, floats.begin(), std::plus{});
    }
  }
  Preamble preamble{codec, draw_for(codec, header), static_cast<std::uint32_t>(floats.size())};
  draft.encoded = pool_.allocate(preamble.encoded_bytes());
  bps::encode(preamble, floats.data(), draft.encoded.data);
  if (!preamble.is_finite()) {
    draft.velocity = {};
  } else if (codec.has(Codec::kFeedback)) {
    add_decoded(preamble, draft.encoded.data, -1, floats.data());
    draft.residual = std::move(values);
  }
  return draft;
}

void Encoder::commit(const Draft& draft) {
  if (draft.residual.empty() && draft.velocity.empty()) return;
  Streams& streams = streams_of(draft);
  Memory& memory = streams.memories[draft.stream];
  const auto remember = [](const Buffer& from, std::vector<float>& to) {
    const std::span<float> floats = floats_in(from);
    to.assign(floats.begin(), floats.end());
  };
  remember(draft.residual, memory.residual);
  remember(draft.velocity, memory.velocity);
  memory.last_use = ++streams.uses;
  std::erase_if(streams.memories, [&](const auto& entry) {
    return streams.uses - entry.second.last_use > kUsesRemembered;
  });
}

bool Encoder::decode(std::span<const Buffer> encoded, const Buffer& values) {
  const DefaultFloatMode mode;
  std::memset(values.data, 0, values.size);
  bool finite = true;
  for (const Buffer& each : encoded) {
    const Preamble preamble = Preamble::of(each);
    if (preamble.count * sizeof(float) != values.size) {
      throw ProtocolError("an encoding of another partition");
    }
    add_decoded(preamble, each.data, 1, floats_in(values).data());
    finite = finite && preamble.is_finite();
  }
  return finite;
}

}  // namespace bps
