#pragma once

#include <map>

#include "transport/mesh.h"

namespace bps {

// The tensors that this rank has published, for its peers to fetch whatever it is doing.
class Showcase {
 public:
  explicit Showcase(Mesh& mesh) : mesh_(mesh) {}

  void publish(const Key& key, std::uint64_t signature, const Buffer& value,
               std::size_t piece_bytes);
  // Answers as dropped unless such a tensor is on show.
  void on_fetch(PeerId from, Message&& message);
  void on_departure(PeerId peer);
  bool empty() const { return exhibits_.empty(); }
  void clear() { exhibits_.clear(); }

 private:
  struct Reader {
    Key key;
    Buffer value;  // all pieces of one fetch are of the same publication
    std::size_t unread = 0;
  };
  struct Exhibit {
    std::uint64_t signature = 0;
    std::size_t piece_bytes = 0;
    Buffer value;
    std::map<PeerId, Reader> readers;
  };

  Mesh& mesh_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, Exhibit> exhibits_;  // by set and name
};

}  // namespace bps
