#pragma once

#include <nanobind/nanobind.h>

#include "sum/server.h"
#include "worker/worker.h"

namespace bps::python {

// The text may come from a peer, or have been cut inside a character.
nanobind::object as_text(std::string_view text);

// What only looks at an engine: figures, long waits and the timeline.
void bind_insight(nanobind::class_<Server, Process>& server,
                  nanobind::class_<Worker, Process>& worker);

}  // namespace bps::python
