#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "worker/request.h"

namespace bps {

// The requests of one op in a framework's graph, without their memory. A graph stores them as one
// attribute, and saved graphs must keep loading; only op_spec.cc knows that attribute's layout.
struct OpSpec {
  struct Tensor {
    std::string name;
    std::string label;
    std::uint64_t stream = 0;  // see Codec
  };

  Request common;  // what the tensors share; its priority is the first tensor's
  std::vector<Tensor> tensors;
  bool in_graph = false;

  std::string encode() const;
  // Throws Error.
  static OpSpec decode(std::string_view text);

  // One for each tensor.
  std::vector<Request> requests() const;
};

}  // namespace bps
