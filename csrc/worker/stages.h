#pragma once

#include "worker/courier.h"

// What each collective does, as a series of stages. A stage ends when its pushes are delivered.
namespace bps {

// Whether even the first stage needs the counts that come with the verdict.
constexpr bool needs_counts(Collective collective) {
  return collective == Collective::kAllgather || collective == Collective::kAlltoall;
}

// Runs stage `op.stage`. Returns false if that was the last, which pushes nothing.
bool run_stage(Op& op, Courier& courier);

}  // namespace bps
