#pragma once

#include <string_view>
#include <vector>

#include "bindings/tensorflow_api.h"
#include "worker/worker.h"

namespace bps::tf {

// What Python says about the tensors of one op, for TensorFlow's kernels and XLA's alike. It comes
// as one attribute, a series of "<length>:<text>"; _spec.py writes it.
struct OpSpec {
  // Throws Error.
  explicit OpSpec(std::string_view text);

  std::vector<Request> requests;
  bool in_graph = false;
  bool for_horovod = false;  // its errors are Horovod's
};

// Throws Error before init() and after shutdown().
std::shared_ptr<Worker> running_worker(bool for_horovod);

struct Failure {
  ErrorCode code;
  std::string message;
};
Failure as_failure(const bps::Status& status, bool for_horovod);

// Sets the request's type from its place in `codes`, which are in the order of DType.
void set_dtype(Request& request, const std::array<int, kDTypes.size()>& codes, int code);

}  // namespace bps::tf
