#pragma once

#include <vector>

#include "transport/transport.h"
#include "worker/placement.h"
#include "worker/request.h"
#include "worker/sender.h"

namespace bps {

// A request on its way. Every buffer that points into its memory shares its ownership, and the
// destructor reports to the caller: so that happens exactly once, and never too early.
struct Op {
  explicit Op(Request asked) : request(std::move(asked)) {}
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  ~Op() {
    request.output = {};  // first, so that the caller's next op can have the same memory
    request.done(status);
  }

  bool averages() const { return request.collective == Collective::kAverage; }

  Request request;
  Status status{Code::kInternal, "dropped"};

  Header header;  // what all its pushes have in common
  Urgency urgency;
  PeerId home = 0;
  std::vector<Piece> pieces;  // by number
  Clock::time_point began;
  std::size_t undelivered = 0;
  bool approved = false;
};

}  // namespace bps
