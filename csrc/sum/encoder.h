#pragma once

#include <map>
#include <vector>

#include "sum/compression.h"
#include "transport/pool.h"
#include "wire/message.h"

namespace bps {

// Compresses partitions, and remembers each one's momentum and what its encodings have lost.
class Encoder {
 public:
  // Nothing is remembered until commit(), so a round that fails or overflows leaves no trace.
  struct Draft {
    Buffer encoded;
    Buffer residual;  // both are empty if there is nothing to remember
    Buffer velocity;
    Key key;
    std::uint32_t piece = 0;
    std::uint64_t stream = 0;
  };

  explicit Encoder(Pool& pool) : pool_(pool) {}

  // Uses up `values`, the floats of the piece that `header` names. Its position seeds the
  // dithering.
  Draft encode(const Codec& codec, const Header& header, Buffer values);
  void commit(const Draft& draft);

  // The sum of encoded pieces, or the values of one. Throws ProtocolError unless they fit `values`.
  // Returns whether they were finite.
  static bool decode(std::span<const Buffer> encoded, const Buffer& values);

 private:
  struct Memory {
    std::vector<float> residual;
    std::vector<float> velocity;
    std::uint64_t last_use = 0;
  };
  // Those that share a name and a piece.
  struct Streams {
    std::map<std::uint64_t, Memory> memories;
    std::uint64_t uses = 0;
  };

  Streams& streams_of(const Draft& draft) {
    return streams_[{draft.key.process_set, draft.key.name, draft.piece}];
  }

  Pool& pool_;
  std::map<std::tuple<std::uint32_t, std::uint64_t, std::uint32_t>, Streams> streams_;
};

}  // namespace bps
