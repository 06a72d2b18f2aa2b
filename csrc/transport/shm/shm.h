#pragma once

#include <memory>

#include "transport/memory/pool.h"
#include "transport/transport.h"

namespace bps {

std::unique_ptr<Transport> make_shm_transport(std::shared_ptr<Pool> pool);

// Whether the process at a shared-memory address is on this host, as far as a socket can tell.
bool shm_reachable(const std::string& address);

}  // namespace bps
