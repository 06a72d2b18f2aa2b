#pragma once

#include <map>

#include "transport/mesh.h"

namespace bps {

// The tensors that this rank has published, for its peers to fetch whatever it is doing.
class PublishedTensors {
 public:
  explicit PublishedTensors(Mesh& mesh) : mesh_(mesh) {}

  void publish(const Key& key, std::uint64_t signature, const Buffer& value,
               std::size_t piece_bytes);
  // Answers as dropped unless such a tensor has been published.
  void on_fetch(PeerId from, Message&& message);
  void on_departure(PeerId peer);
  bool empty() const { return publications_.empty(); }
  void clear() { publications_.clear(); }

 private:
  struct Reader {
    Key key;
    Buffer value;  // all pieces of one fetch are of the same publication
    std::size_t unread = 0;
  };
  struct Publication {
    std::uint64_t signature = 0;
    std::size_t piece_bytes = 0;
    Buffer value;
    std::map<PeerId, Reader> readers;
  };

  Mesh& mesh_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, Publication> publications_;  // by set and name
};

}  // namespace bps
