#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>

#include "worker/worker.h"

// Waiting for the engine from Python: without the GIL, and open to Ctrl-C.
namespace bps::python {

// Waits for at most `limit`. Returns whether the event has come, and throws if it is a failure.
// If a signal handler raises, the job is aborted and that exception is passed on.
bool wait_for(Process& process, Event& event, Milliseconds limit, bool is_long = false);
void wait(Process& process, Event& event);

struct WaitingThread {
  unsigned long ident;  // Python's
  pid_t native_id;
  const Process* process;
  const Event* event;
};

// Those that are in a long wait for an event that has not come. Needs the GIL.
std::vector<WaitingThread> waiting_threads(const Process& process);

// The memory of a C-contiguous Python object. Needs the GIL, also to be destroyed.
class View {
 public:
  View(nanobind::handle object, bool writable);
  View(const View&) = delete;
  ~View() { PyBuffer_Release(&view_); }

  Buffer buffer() const;
  std::vector<std::int64_t> shape() const { return {view_.shape, view_.shape + view_.ndim}; }

 private:
  Py_buffer view_{};
};

// A request that has borrowed its arrays. The engine never takes the GIL, so it cannot release
// them: if the handle is dropped early, a later one does.
class Handle {
 public:
  Handle(std::shared_ptr<Worker> worker, Request request, nanobind::handle input,
         nanobind::handle output, bool blocking);
  Handle(const Handle&) = delete;
  ~Handle();

  bool done() const { return ended_->event.done(); }
  // Returns the output. If that was None, it is the memory that the engine allocated.
  nanobind::object wait();
  // Only after wait().
  const Outcome& outcome() const { return ended_->outcome; }

 private:
  struct Loan {
    Loan(nanobind::handle from, nanobind::handle to) : input(from, false) {
      if (!to.is_none()) output.emplace(to, true);
    }
    View input;
    std::optional<View> output;
  };
  struct Ending {
    Outcome outcome;
    Event event;
  };
  struct Orphan {
    std::shared_ptr<Ending> ended;
    std::unique_ptr<Loan> loan;
  };
  static std::deque<Orphan>& orphans();

  std::shared_ptr<Worker> worker_;
  std::shared_ptr<Ending> ended_ = std::make_shared<Ending>();
  std::unique_ptr<Loan> loan_;
  nanobind::object output_;
};

}  // namespace bps::python
