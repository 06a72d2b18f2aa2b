#pragma once

namespace bps {

// Counts SIGINTs from now on, and passes each to the handler that is installed. It stops when the
// program installs another.
void count_interrupts();
unsigned interrupts();

}  // namespace bps
