#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "worker/worker.h"

// Waiting for the engine from Python: without the GIL, and open to Ctrl-C.
namespace bps::python {

inline Milliseconds from_seconds(double seconds) {
  return std::chrono::duration_cast<Milliseconds>(std::chrono::duration<double>(seconds));
}

// Waits for the event, for at most `seconds` if those are given. Returns whether it has come, and
// throws if it is a failure. If a signal handler raises, the job is aborted and that exception is
// passed on.
bool wait(Process& process, Event& event, std::optional<double> seconds = std::nullopt);

struct WaitingThread {
  unsigned long ident;  // Python's
  pid_t native_id;
  const Process* process;
  const Event* event;
  bool is_timed;  // it goes on after a while, whether or not the event comes
};

// Those that are in a long wait for an event that has not come. Needs the GIL.
std::vector<WaitingThread> waiting_threads(const Process& process);

}  // namespace bps::python
