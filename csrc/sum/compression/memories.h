#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "wire/codec.h"
#include "wire/message.h"

namespace bps {

// What an encoder remembers of each partition from one exchange to the next.
class Memories {
 public:
  // Which partition of which tensor.
  struct Address {
    Address(const Codec& codec, const Header& header)
        : tensor(header.key.process_set, header.key.name, codec.stream), piece(header.piece) {}

    std::tuple<std::uint32_t, std::uint64_t, std::uint64_t> tensor;  // process set, name and stream
    std::uint32_t piece;
  };
  struct Memory {
    std::vector<float> residual;
    std::vector<float> velocity;
    std::uint64_t turn = 0;
    std::uint64_t missed_uses = 0;  // of its name, by other streams, since its own last use
  };

  // A tensor weighs as much as its largest partition, within these limits. So a model's many
  // biases, which have only momentum, count for little.
  static constexpr std::size_t kLeastWeight = std::size_t{1} << 10U;
  static constexpr std::size_t kFullWeight = std::size_t{64} << 10U;

  // Beyond `most_tensors` of full weight, the tensor that has been unused for longest is forgotten,
  // with a warning.
  explicit Memories(std::size_t most_tensors) : most_tensors_(most_tensors) {}

  // Empty if nothing is remembered.
  const Memory& recall(const Address& address) const;
  // For writing. `bytes` is the size of the values that the partition is to remember.
  Memory& use(const Address& address, std::size_t bytes);

 private:
  using TensorKey = decltype(Address::tensor);
  struct Tensor {
    std::map<std::uint32_t, Memory> pieces;
    std::size_t weight = 0;
    std::uint64_t last_use = 0;
  };

  using Tensors = std::map<TensorKey, Tensor>;

  void age_namesakes(const Address& address);
  void forget_oldest();
  Tensors::iterator forget(Tensors::iterator tensor);

  std::size_t most_tensors_;
  Tensors tensors_;
  std::map<std::uint64_t, TensorKey> by_last_use_;
  std::size_t weight_ = 0;  // of all tensors
  std::uint64_t uses_ = 0;
};

}  // namespace bps
