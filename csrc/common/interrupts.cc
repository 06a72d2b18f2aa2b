#include "common/interrupts.h"

#include <atomic>
#include <csignal>

namespace bps {
namespace {

std::atomic<unsigned> count = 0;
std::atomic<void (*)(int)> earlier_handler = nullptr;

void on_interrupt(int number) {
  ++count;
  earlier_handler.load()(number);
}

}  // namespace

void count_interrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  const bool is_plain_function =
      (action.sa_flags & SA_SIGINFO) == 0 && handler != SIG_DFL && handler != SIG_IGN;
  if (!is_plain_function || handler == on_interrupt) return;
  // Any other may have been installed over this one, and pass the signal back to it.
  if (earlier_handler != nullptr && earlier_handler != handler) return;
  earlier_handler = handler;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

unsigned interrupts() { return count.load(std::memory_order_relaxed); }

}  // namespace bps
