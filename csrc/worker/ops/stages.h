#pragma once

#include "worker/ops/push_planner.h"

// What each collective does, as a series of stages. A stage ends when its pushes are delivered.
namespace bps {

// Runs stage `op.stage`. Returns false if that was the last, which pushes nothing.
bool run_stage(Op& op, PushPlanner& planner);

}  // namespace bps
