#pragma once

namespace bps {

// Counts the forks that led to this process, from the first call on. An object that remembers the
// count can tell that it is in a forked child, more cheaply than by asking for the process id.
unsigned fork_depth();

}  // namespace bps
