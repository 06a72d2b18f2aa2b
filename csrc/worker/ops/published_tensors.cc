#include "worker/ops/published_tensors.h"

#include <cstring>

#include "sum/slot.h"

namespace bps {

void PublishedTensors::publish(const Key& key, std::uint64_t signature, const Buffer& value,
                               std::size_t piece_bytes) {
  if (value.empty()) return;
  Publication& publication = publications_[{key.process_set, key.name}];
  publication.signature = signature;
  publication.piece_bytes = piece_bytes;
  publication.value = mesh_.pool().copy(value);
}

void PublishedTensors::on_fetch(PeerId from, Message&& message) {
  const Header& header = message.header;
  const Slot slot{header,
                  {{.takes_result = true,
                    .from = from,
                    .ticket = header.ticket,
                    .reply_to = message.reply_to}}};
  const auto found = publications_.find({header.key.process_set, header.key.name});
  if (found == publications_.end() || found->second.signature != header.signature) {
    return slot.answer_dropped(mesh_, slot.parts.front());
  }
  Publication& publication = found->second;
  Reader& reader = publication.readers[from];
  if (reader.unread == 0 || reader.key != header.key) {
    reader = {header.key, publication.value, publication.value.size};
  }
  const std::size_t offset = header.piece * publication.piece_bytes;
  if (header.piece_bytes > reader.unread || offset > reader.value.size - header.piece_bytes) {
    throw ProtocolError("a request for a piece that its tensor does not have");
  }
  const Buffer piece = reader.value.slice(offset, header.piece_bytes);
  if (!message.reply_to.empty()) std::memcpy(message.reply_to.data, piece.data, piece.size);
  slot.answer(mesh_, piece);
  reader.unread -= piece.size;
  if (reader.unread == 0) publication.readers.erase(from);
}

void PublishedTensors::on_departure(PeerId peer) {
  for (auto& [name, publication] : publications_) publication.readers.erase(peer);
}

}  // namespace bps
