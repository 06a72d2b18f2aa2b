#include "sum/compression/memories.h"

#include <algorithm>
#include <atomic>
#include <cstdio>

namespace bps {
namespace {

// A tensor whose name has been used this often without it belongs to a model that is gone. A count,
// unlike a time, keeps the results the same on every run.
constexpr std::uint64_t kUsesRemembered = 1024;

}  // namespace

const Memories::Memory& Memories::recall(const Address& address) const {
  static const Memory nothing;
  const auto tensor = tensors_.find(address.tensor);
  if (tensor == tensors_.end()) return nothing;
  const auto found = tensor->second.pieces.find(address.piece);
  return found == tensor->second.pieces.end() ? nothing : found->second;
}

Memories::Memory& Memories::use(const Address& address, std::size_t bytes) {
  Tensor& tensor = tensors_[address.tensor];
  by_last_use_.erase(tensor.last_use);
  tensor.last_use = ++uses_;
  by_last_use_.emplace(tensor.last_use, address.tensor);
  const std::size_t weight = std::max(tensor.weight, std::clamp(bytes, kLeastWeight, kFullWeight));
  weight_ += weight - std::exchange(tensor.weight, weight);
  while (tensors_.size() > 1 && divide_up(weight_, kFullWeight) > most_tensors_) forget_oldest();
  Memory& memory = tensor.pieces[address.piece];
  memory.missed_uses = 0;
  age_namesakes(address);
  return memory;
}

void Memories::age_namesakes(const Address& address) {
  const auto [process_set, name, stream] = address.tensor;
  const auto end = tensors_.upper_bound({process_set, name, UINT64_MAX});
  for (auto tensor = tensors_.lower_bound({process_set, name, 0}); tensor != end;) {
    auto& pieces = tensor->second.pieces;
    const auto piece = tensor->first == address.tensor ? pieces.end() : pieces.find(address.piece);
    if (piece != pieces.end() && ++piece->second.missed_uses > kUsesRemembered) pieces.erase(piece);
    tensor = pieces.empty() ? forget(tensor) : std::next(tensor);
  }
}

Memories::Tensors::iterator Memories::forget(Tensors::iterator tensor) {
  by_last_use_.erase(tensor->second.last_use);
  weight_ -= tensor->second.weight;
  return tensors_.erase(tensor);
}

void Memories::forget_oldest() {
  forget(tensors_.find(by_last_use_.begin()->second));
  static std::atomic<bool> has_warned = false;
  if (has_warned.exchange(true)) return;
  std::fprintf(stderr,
               "byteps_like: warning: this process holds the state of %zu compressed tensors, and "
               "now forgets the feedback and momentum of those unused for longest. If the program "
               "still uses them, raise BYTEPS_MAX_COMPRESSED_TENSORS.\n",
               most_tensors_);
}

}  // namespace bps
