#pragma once

#include <memory>

#include "transport/memory/pool.h"
#include "transport/transport.h"

namespace bps {

enum class Delivery : std::uint8_t {
  kEager,   // for TCP: a shard never refuses a piece, so a rendezvous would only add a round trip
  kDirect,  // for RDMA: the receiver reads a large payload from where it lies to where it belongs
};

// UCX takes its devices and protocols from the UCX_* variables as they are during this call.
std::unique_ptr<Transport> make_ucx_transport(std::shared_ptr<Pool> pool,
                                              const std::string& library, Delivery delivery);

}  // namespace bps
