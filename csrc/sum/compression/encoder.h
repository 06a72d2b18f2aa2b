#pragma once

#include <map>
#include <vector>

#include "sum/compression/compression.h"
#include "transport/memory/pool.h"
#include "wire/message.h"

namespace bps {

// Compresses partitions, and remembers each one's momentum and what its encodings have lost.
class Encoder {
 public:
  // Which partition of which tensor.
  struct Address {
    Address(const Codec& codec, const Header& header)
        : name(header.key.process_set, header.key.name, header.piece), stream(codec.stream) {}

    std::tuple<std::uint32_t, std::uint64_t, std::uint32_t> name;
    std::uint64_t stream;
  };
  // Nothing is remembered until commit(), so a round that fails or overflows leaves no trace.
  struct Draft {
    Address address;
    Buffer encoded;
    Buffer residual;  // each of the rest is empty or 0 if there is nothing to remember
    Buffer velocity;
    std::uint64_t turn = 0;
  };

  explicit Encoder(Pool& pool) : pool_(pool) {}

  // How a node encodes the piece that `header` names. Its random choices depend on how often this
  // very tensor has been exchanged, and not on the round, so that a restored job repeats them.
  Preamble preamble_in_node(const Codec& codec, const Header& header,
                            std::size_t tensor_bytes) const;
  // How a shard encodes the sum of these. Throws ProtocolError.
  static Preamble preamble_in_shard(std::span<const Buffer> encoded);

  // Uses up `values`, the floats of the piece that `header` names.
  Draft encode(Preamble preamble, const Header& header, Buffer values);
  void commit(const Draft& draft);

  // The sum of encoded pieces, or the values of one. Throws ProtocolError unless they fit `values`.
  // Returns whether they were finite.
  static bool decode(std::span<const Buffer> encoded, const Buffer& values);

  // Replaces `codec.part` of a piece's memory with `bytes`, or fills them with it. What was never
  // remembered reads as zeros.
  void access(const Codec& codec, const Header& header, const Buffer& bytes);

 private:
  struct Memory {
    std::vector<float> residual;
    std::vector<float> velocity;
    std::uint64_t turn = 0;
    std::uint64_t last_use = 0;
  };
  // Those that share a name and a piece.
  struct Streams {
    std::map<std::uint64_t, Memory> memories;
    std::uint64_t uses = 0;
  };

  const Memory& recall(const Address& address) const;
  Memory& use(const Address& address);

  Pool& pool_;
  const Memory nothing_{};
  std::map<decltype(Address::name), Streams> streams_;
};

}  // namespace bps
