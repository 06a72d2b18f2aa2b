#pragma once

#include <map>

#include "transport/memory/pool.h"
#include "transport/ucx/ucx_api.h"

namespace bps {

// Registers memory with the RDMA devices a tensor or a segment at a time, where UCX would go piece
// by piece. UCX's cache keeps a registration, across steps, until its memory is unmapped.
class Registrations {
 public:
  Registrations(const UcxApi& ucx, ucp_context_h context, Pool& pool);
  // Only once the context is gone.
  ~Registrations();

  // Remembers a tensor, to register it if one of its pieces goes over the network.
  void expect(const Buffer& tensor);
  // Returns whether a device can use `piece`. It cannot if that is read-only, for one.
  bool admit(const Buffer& piece);
  // Memory from the pool, registered. Throws Error.
  Buffer allocate(std::size_t size);

 private:
  struct Tensor {
    std::size_t size;
    std::weak_ptr<void> owner;
    std::optional<bool> is_registered{};
  };
  struct Range {
    const std::byte* end;
    bool is_registered;
  };

  void forget_if_forked();
  bool admit_shared(const Buffer& piece, const Buffer& range);
  bool cache(std::byte* data, std::size_t size) const;

  const UcxApi& ucx_;
  ucp_context_h context_;
  Pool& pool_;
  std::map<const std::byte*, Range> shared_ranges_;  // of the pool, by their start
  std::map<std::byte*, Tensor> tensors_;
  std::size_t next_sweep_ = 0;  // a number of tensors
  std::uint64_t forks_seen_ = 0;
};

}  // namespace bps
