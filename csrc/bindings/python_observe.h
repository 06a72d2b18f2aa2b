#pragma once

#include <nanobind/nanobind.h>

#include "sum/server.h"
#include "worker/worker.h"

namespace bps::python {

// Decodes with replacement characters: the text may come from a peer, or have been cut inside a
// character.
nanobind::str as_text(std::string_view text);

// What only looks at an engine: figures, long waits and the timeline.
void bind_observers(nanobind::class_<Server, Process>& server,
                    nanobind::class_<Worker, Process>& worker);

}  // namespace bps::python
