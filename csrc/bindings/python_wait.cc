#include "bindings/python_wait.h"

#include <unistd.h>

#include <algorithm>
#include <list>

namespace nb = nanobind;

namespace bps::python {
namespace {

constexpr Milliseconds kSignalCheck{100};

bool wait_without_gil(Process& process, Event& event, Milliseconds limit) {
  const nb::gil_scoped_release released;
  return process.wait(event, limit);
}

// Guarded by the GIL, and never destroyed, since a daemon thread may wait while the process exits.
std::list<WaitingThread>& listed_threads() {
  static auto* const list = new std::list<WaitingThread>;
  return *list;
}

// Lists the thread while it waits. It is off the list while it runs signal handlers, which may make
// calls of their own.
bool wait_on_list(Process& process, Event& event, Milliseconds limit, bool is_timed) {
  std::list<WaitingThread>& list = listed_threads();
  const auto entry =
      list.insert(list.end(), {PyThread_get_thread_ident(), gettid(), &process, &event, is_timed});
  const bool done = wait_without_gil(process, event, limit);
  list.erase(entry);
  return done;
}

// Waits once, and then runs the signal handlers. Only a long wait is listed for the stall reports.
bool wait_briefly(Process& process, Event& event, Milliseconds limit, bool is_long, bool is_timed) {
  if (!event.done()) process.refuse_if_inherited();
  if (event.done() || (is_long ? wait_on_list(process, event, limit, is_timed)
                               : wait_without_gil(process, event, limit))) {
    if (!event.status().ok()) throw Error(event.status().code, event.status().message);
    return true;
  }
  if (PyErr_CheckSignals() == 0) return false;
  nb::python_error interruption;
  // Ends the job: the peers may already be adding this rank's part, so it cannot be withdrawn.
  process.abort(Code::kPeerLost, "was interrupted");
  while (!wait_without_gil(process, process.closed(), kSignalCheck)) continue;
  throw std::move(interruption);
}

}  // namespace

std::vector<WaitingThread> waiting_threads(const Process& process) {
  std::vector<WaitingThread> threads;
  for (const WaitingThread& each : listed_threads()) {
    if (each.process == &process && !each.event->done()) threads.push_back(each);
  }
  return threads;
}

bool wait(Process& process, Event& event, std::optional<double> seconds) {
  using Seconds = std::chrono::duration<double>;
  const Clock::time_point began = seconds ? Clock::now() : Clock::time_point{};
  for (bool is_long = false;; is_long = true) {
    const Seconds left = seconds ? Seconds(*seconds) - (Clock::now() - began) : kSignalCheck;
    const auto limit = std::chrono::ceil<Milliseconds>(std::clamp<Seconds>(left, {}, kSignalCheck));
    if (wait_briefly(process, event, limit, is_long, seconds.has_value())) return true;
    if (seconds && left <= kSignalCheck) return false;
  }
}

}  // namespace bps::python
