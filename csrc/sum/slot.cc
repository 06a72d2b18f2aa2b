#include "sum/slot.h"

#include <algorithm>
#include <cstring>

#include "sum/kernel.h"

namespace bps {
namespace {

Header result_header(const Header& push, const Contribution& part) {
  return {.kind = Kind::kResult,
          .key = push.key,
          .piece = push.piece,
          .piece_bytes = push.piece_bytes,
          .ticket = part.ticket};
}

}  // namespace

bool Slot::has_payload() const {
  return std::ranges::any_of(parts, [](const auto& part) { return !part.payload.empty(); });
}

void Slot::reduce_into(std::span<std::byte* const> destinations) const {
  std::vector<const std::byte*> sources;
  sources.reserve(parts.size());
  for (const Contribution& part : parts) {
    if (!part.payload.empty()) sources.push_back(part.payload.data);
  }
  if (!sources.empty() && header.reduction != Reduction::kCopy) {
    sum({header.dtype, header.piece_bytes, sources.data(), sources.size(), destinations.data(),
         destinations.size(), header.divisor, header.reduction});
    return;
  }
  for (std::byte* destination : destinations) {
    if (sources.empty()) {
      std::memset(destination, 0, header.piece_bytes);
    } else if (destination != sources.front()) {
      std::memmove(destination, sources.front(), header.piece_bytes);
    }
  }
}

void Slot::answer(Mesh& mesh, const Buffer& payload) const {
  for (const Contribution& part : parts) {
    const bool carried = part.takes_result && part.reply_to.empty();
    mesh.send(part.from,
              {.header = result_header(header, part), .payload = carried ? payload : Buffer{}});
  }
}

void Slot::answer_dropped(Mesh& mesh, const Contribution& part) const {
  Header result = result_header(header, part);
  result.flags = kDropped;
  mesh.send(part.from, {.header = result});
}

void FinalReducer::reduce(Slot&& slot) {
  if (slot.header.encoding != 0) return reduce_encoded(slot);
  std::vector<std::byte*> destinations;
  destinations.reserve(slot.parts.size());
  Buffer carried;
  for (const Contribution& part : slot.parts) {
    if (!part.takes_result) continue;
    if (!part.reply_to.empty()) {
      destinations.push_back(part.reply_to.data);
    } else if (carried.empty()) {
      carried = mesh_.pool().allocate(slot.header.piece_bytes);
      destinations.push_back(carried.data);
    }
  }
  slot.reduce_into(destinations);
  slot.answer(mesh_, carried);
}

void FinalReducer::reduce_encoded(const Slot& slot) {
  std::vector<Buffer> encoded;
  for (const Contribution& part : slot.parts) {
    if (!part.payload.empty()) encoded.push_back(part.payload);
  }
  if (encoded.empty()) throw ProtocolError("a compressed piece to which nobody gives");
  const Preamble first = Preamble::of(encoded.front());
  Buffer values = mesh_.pool().allocate(first.count * sizeof(float));
  Encoder::decode(encoded, values);

  Codec codec = first.codec;
  codec.momentum = 0;  // the nodes have applied it
  Header header = slot.header;
  header.position = header.contributors;
  const Encoder::Draft draft = encoder_.encode(codec, header, std::move(values));
  encoder_.commit(draft);
  for (const Contribution& part : slot.parts) {
    if (!part.reply_to.empty())
      std::memcpy(part.reply_to.data, draft.encoded.data, draft.encoded.size);
  }
  slot.answer(mesh_, draft.encoded);
}

}  // namespace bps
