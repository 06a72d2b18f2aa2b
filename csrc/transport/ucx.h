#pragma once

#include <memory>

#include "transport/pool.h"
#include "transport/transport.h"

namespace bps {

// UCX takes its devices and protocols from the UCX_* variables as they are during this call.
std::unique_ptr<Transport> make_ucx_transport(std::shared_ptr<Pool> pool,
                                              const std::string& library);

}  // namespace bps
