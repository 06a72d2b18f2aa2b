#include "bindings/op_spec.h"

#include <algorithm>
#include <charconv>

namespace bps::tf {
namespace {

[[noreturn]] void refuse() {
  throw Error(Code::kInvalid, "the op was made by another version of byteps_like; trace it again");
}

template <typename T>
T parse(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end()) refuse();
  return value;
}

std::string_view take_field(std::string_view& text) {
  const std::size_t colon = text.find(':');
  if (colon == std::string_view::npos) refuse();
  const auto size = parse<std::size_t>(text.substr(0, colon));
  const std::string_view field = text.substr(colon + 1, size);
  if (field.size() != size) refuse();
  text.remove_prefix(colon + 1 + size);
  return field;
}

}  // namespace

OpSpec::OpSpec(std::string_view text) {
  const auto integer = [&text] { return parse<std::int32_t>(take_field(text)); };
  Request request{.interruptible = true};
  request.collective = static_cast<Collective>(integer());
  request.operation = static_cast<Operation>(integer());
  if (request.collective > Collective::kFetch || request.operation > Operation::kProduct) refuse();
  request.prescale = parse<double>(take_field(text));
  request.postscale = parse<double>(take_field(text));
  request.root = static_cast<PeerId>(integer());
  request.process_set = integer();
  request.allows_absent = integer() != 0;
  for_horovod = integer() != 0;
  request.detail = take_field(text);
  Codec& codec = request.codec;
  codec.scheme = static_cast<Scheme>(integer());
  if (codec) {
    codec.options = static_cast<std::uint8_t>(integer());
    codec.momentum = static_cast<float>(parse<double>(take_field(text)));
    codec.k = parse<double>(take_field(text));
    codec.seed = parse<std::uint64_t>(take_field(text));
  }
  request.function = take_field(text);
  request.priority = integer();
  in_graph = integer() != 0;
  request.has_siblings = integer() != 0 || in_graph;
  while (!text.empty()) {
    request.name = take_field(text);
    request.label = take_field(text);
    if (codec) codec.stream = parse<std::uint64_t>(take_field(text));
    requests.push_back(request);
    ++request.priority;
  }
}

std::shared_ptr<Worker> running_worker(bool for_horovod) {
  std::shared_ptr<Worker> worker = current_worker();
  if (worker) {
    worker->refuse_if_inherited();
    return worker;
  }
  throw Error(Code::kClosed, for_horovod ? "Horovod has not been initialized; use hvd.init()."
                                         : "BytePS has not been initialized; use bps.init().");
}

// Never ABORTED or UNAVAILABLE, on which MonitoredTrainingSession retries for ever.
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
