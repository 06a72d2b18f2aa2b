#include "common/forks.h"

#include <pthread.h>

namespace bps {

unsigned fork_depth() {
  static unsigned depth = 0;
  [[maybe_unused]] static const int installed = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

}  // namespace bps
