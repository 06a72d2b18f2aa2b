#include "bindings/tensorflow_support.h"

#include <algorithm>

namespace bps::tf {
std::shared_ptr<Worker> running_worker(bool for_horovod) {
  std::shared_ptr<Worker> worker = current_worker();
  if (worker) {
    worker->refuse_if_inherited();
    return worker;
  }
  throw Error(Code::kClosed, for_horovod ? "Horovod has not been initialized; use hvd.init()."
                                         : "BytePS has not been initialized; use bps.init().");
}

// Picks TensorFlow's error code. It is never ABORTED or UNAVAILABLE, on which
// MonitoredTrainingSession retries for ever.
Failure as_failure(const bps::Status& status, bool for_horovod) {
  switch (status.code) {
    case Code::kInvalid: return {kInvalidArgument, status.message};
    case Code::kMismatch:
    case Code::kClosed: return {kFailedPrecondition, status.message};
    default: break;
  }
  if (for_horovod) return {kUnknown, "Horovod has been shut down: " + status.message};
  const bool is_endless = status.code == Code::kTimeout || status.code == Code::kDeadlock;
  return {is_endless ? kDeadlineExceeded : kInternal, status.message};
}

void set_dtype(Request& request, const std::array<int, kDTypes.size()>& codes, int code) {
  const auto* const known = std::ranges::find(codes, code);
  if (known == codes.end()) {
    request.objection = {Code::kInvalid, "only numbers and bools can be exchanged"};
  } else {
    request.dtype = static_cast<DType>(known - codes.begin());
  }
}

}  // namespace bps::tf
