#include "bindings/python_wait.h"

#include <unistd.h>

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

// The thread is off the list while it runs signal handlers, which may make calls of their own.
bool wait_on_list(Process& process, Event& event, Milliseconds limit) {
  std::list<WaitingThread>& list = listed_threads();
  const auto entry =
      list.insert(list.end(), {PyThread_get_thread_ident(), gettid(), &process, &event});
  const bool done = wait_without_gil(process, event, limit);
  list.erase(entry);
  return done;
}

}  // namespace

std::vector<WaitingThread> waiting_threads(const Process& process) {
  std::vector<WaitingThread> threads;
  for (const WaitingThread& each : listed_threads()) {
    if (each.process == &process && !each.event->done()) threads.push_back(each);
  }
  return threads;
}

bool wait_for(Process& process, Event& event, Milliseconds limit, bool is_long) {
  if (!event.done()) process.refuse_if_inherited();
  if (event.done() || (is_long ? wait_on_list : wait_without_gil)(process, event, limit)) {
    if (!event.status().ok()) throw Error(event.status().code, event.status().message);
    return true;
  }
  if (PyErr_CheckSignals() == 0) return false;
  nb::python_error interruption;
  // The peers may already be adding this rank's part, so the call cannot just be withdrawn.
  process.abort(Code::kPeerLost, "was interrupted");
  while (!wait_without_gil(process, process.closed(), kSignalCheck)) continue;
  throw std::move(interruption);
}

void wait(Process& process, Event& event) {
  for (bool is_long = false; !wait_for(process, event, kSignalCheck, is_long);) is_long = true;
}

View::View(nb::handle object, bool writable) {
  // No format is asked for, since NumPy has none for bfloat16.
  const int flags = PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0);
  if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
}

Buffer View::buffer() const {
  return {static_cast<std::byte*>(view_.buf), static_cast<std::size_t>(view_.len), nullptr};
}

Handle::Handle(std::shared_ptr<Worker> worker, Request request, nb::handle input, nb::handle output,
               bool blocking)
    : worker_(std::move(worker)),
      loan_(std::make_unique<Loan>(input, output)),
      output_(nb::borrow(output)) {
  while (!orphans().empty() && orphans().front().ended->event.done()) {
    // Releasing an array can run Python code, which may come back here.
    const Orphan orphan = std::move(orphans().front());
    orphans().pop_front();
  }
  request.shape = loan_->input.shape();
  request.input = loan_->input.buffer().data;
  if (loan_->output) request.output = loan_->output->buffer();
  const std::size_t bytes = loan_->input.buffer().size;
  if (request.bytes() != bytes || (loan_->output && request.output.size != bytes)) {
    throw Error(Code::kInvalid, "the input and the output differ in size");
  }
  const Status fault = worker_->fault_of(request);
  if (!fault.ok()) throw Error(fault.code, fault.message);
  request.event = &ended_->event;
  request.done = [ended = ended_](Outcome&& outcome) {
    ended->outcome = std::move(outcome);
    ended->event.set(ended->outcome.status);
  };
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  worker_->submit(std::move(requests), !blocking);
}

Handle::~Handle() {
  if (!done()) orphans().push_back({ended_, std::move(loan_)});
}

nb::object Handle::wait() {
  python::wait(*worker_, ended_->event);
  const auto returned = std::move(loan_);
  if (output_.is_none()) output_ = nb::cast(std::move(ended_->outcome.output));
  return output_;
}

// Guarded by the GIL, and never destroyed, since that would need it.
std::deque<Handle::Orphan>& Handle::orphans() {
  static auto* const list = new std::deque<Orphan>;
  return *list;
}

}  // namespace bps::python
