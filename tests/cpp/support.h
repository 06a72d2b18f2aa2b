#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <memory>

#include "transport/mesh.h"
#include "transport/shm.h"
#include "transport/ucx.h"

namespace bps::testing {

inline constexpr Milliseconds kDeadline{30000};
inline constexpr Token kToken{17, 4};

struct Shm {
  static constexpr Route kRoute = Route::kShm;
};
struct Ucx {
  static constexpr Route kRoute = Route::kUcx;
};

inline std::unique_ptr<Transport> make_transport(Route route, const std::shared_ptr<Pool>& pool) {
  if (route == Route::kShm) return make_shm_transport(pool);
  // NOLINTBEGIN(concurrency-mt-unsafe): set before UCX has a thread
  static const std::string library = [] {
    for (const auto& [name, value] : {std::pair{"UCX_TLS", "tcp"},
                                      {"UCX_NET_DEVICES", "lo"},
                                      {"UCX_MEM_EVENTS", "n"},
                                      {"UCX_ERROR_SIGNALS", ""},
                                      {"UCX_VFS_ENABLE", "n"},
                                      {"UCX_TCP_CONN_NB", "y"},
                                      {"UCX_TCP_TX_SEG_SIZE", "260k"},
                                      {"UCX_TCP_RX_SEG_SIZE", "260k"}}) {
      setenv(name, value, 1);
    }
    const char* chosen = std::getenv("BYTEPS_UCX_LIBRARY");
    return chosen != nullptr ? chosen : BPS_WHEEL_UCX;
  }();
  // NOLINTEND(concurrency-mt-unsafe)
  return make_ucx_transport(pool, library);
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace bps::testing

TYPE_TO_STRING(bps::testing::Shm);
TYPE_TO_STRING(bps::testing::Ucx);
