// The exchange as a custom call in a function that XLA compiles for the CPU. Its last input and
// output are a byte that chains a function's calls. XLA does not tell one run from another, so only
// that keeps a call from starting, in a new epoch, after an earlier one has failed.
#include <cstring>
#include <mutex>

#include "bindings/tensorflow_support.h"
#include "bindings/xla_api.h"
#include "common/symbol.h"

namespace bps::xla {
namespace {

// XLA's numbers, in the order of DType.
constexpr std::array<int, kDTypes.size()> kArrayTypes{6,  7,  8,  9,  2,  3,  4, 5,
                                                      10, 16, 11, 12, 15, 18, 1};

template <typename Arguments>
Arguments sized(Arguments arguments) {
  arguments.head.size = sizeof arguments;
  return arguments;
}

Failure* failure_of(const Api& api, const Status& status, bool for_horovod) {
  const auto [code, message] = tf::as_failure(status, for_horovod);
  auto arguments = sized(FailureArguments{.message = message.c_str(), .code = code});
  return api.make_failure(&arguments);
}

// One execution. XLA goes on when the last request lets go of this. Blocking instead would deadlock
// ranks whose runtimes chose different orders for two calls.
class Call {
 public:
  Call(const Api& api, Future* future, bool for_horovod)
      : api_(api), future_(future), for_horovod_(for_horovod) {}
  Call(const Call&) = delete;

  ~Call() {
    auto arguments = sized(FutureArguments{.future = future_});
    if (!failure_.ok()) arguments.failure = failure_of(api_, failure_, for_horovod_);
    (failure_.ok() ? api_.complete_future : api_.fail_future)(&arguments);
  }

  void report(const Status& status) {
    const std::scoped_lock lock(mutex_);
    if (failure_.ok()) failure_ = status;
  }

 private:
  const Api& api_;
  Future* future_;
  bool for_horovod_;
  std::mutex mutex_;
  Status failure_;
};

OpSpec read_spec(const CallFrame& frame) {
  const Attributes& attributes = frame.attributes;
  if (attributes.count != 1 || attributes.kinds[0] != kTextAttribute) {
    throw Error(Code::kInvalid, "the call needs a spec");
  }
  const auto& text = *static_cast<const Text*>(attributes.items[0]);
  OpSpec spec = OpSpec::decode({text.data, text.size});
  if (frame.inputs.count != std::ssize(spec.tensors) + 1 ||
      frame.outputs.count != frame.inputs.count) {
    throw Error(Code::kInvalid, "each tensor needs one name");
  }
  return spec;
}

void submit(const OpSpec& spec, const CallFrame& frame, const std::shared_ptr<Call>& call) {
  std::memset(frame.outputs.items[frame.outputs.count - 1]->data, 0, 1);
  std::vector<Request> requests = spec.requests();
  for (std::size_t index = 0; Request& request : requests) {
    const Array& input = *frame.inputs.items[index];
    tf::set_dtype(request, kArrayTypes, input.dtype);
    request.shape.assign(input.extents, input.extents + input.rank);
    request.input = static_cast<const std::byte*>(input.data);
    request.output = {static_cast<std::byte*>(frame.outputs.items[index++]->data), request.bytes()};
    request.done = [call](Outcome&& outcome) { call->report(outcome.status); };
  }
  tf::running_worker(spec.common.for_horovod)->submit_and_help(std::move(requests), [&call] {
    return call.use_count() == 1;
  });
}

Failure* execute(CallFrame* frame) {
  if (Extension* asked = frame->head.extensions;
      asked != nullptr && asked->type == kMetadataExtension) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(asked)->metadata;
    metadata.version = sized(Version{.major = kMajorVersion, .minor = kMinorVersion});
    metadata.traits = 0;
    return nullptr;
  }
  std::shared_ptr<Call> call;
  try {
    const OpSpec spec = read_spec(*frame);
    auto made = sized(FutureArguments{});
    if (Failure* failure = frame->api->make_future(&made)) return failure;
    frame->future = made.future;
    call = std::make_shared<Call>(*frame->api, made.future, spec.common.for_horovod);
    submit(spec, *frame, call);
  } catch (const std::exception& error) {
    if (!call) return failure_of(*frame->api, status_of(error), false);
    call->report(status_of(error));
  }
  return nullptr;
}

bool register_handler() {
  const Api* (*get_api)() = nullptr;
  resolve(tf::framework_library(), "TensorFlow", "XLA_FFI_GetApi", get_api);
  const Api& api = *get_api();
  if (api.version.major != kMajorVersion || api.version.minor < kMinorVersion) return false;
  const std::string name = "byteps_like_exchange";
  const std::string platform = "Host";
  auto registration = sized(Registration{.name = {name.data(), name.size()},
                                         .platform = {platform.data(), platform.size()},
                                         .execute = execute});
  return api.register_handler(&registration) == nullptr;
}

}  // namespace
}  // namespace bps::xla

// Python calls this when it first traces for XLA, so that no other program depends on it.
extern "C" [[gnu::visibility("default")]] bool byteps_like_register_with_xla() {
  try {
    static const bool registered = bps::xla::register_handler();
    return registered;
  } catch (const std::exception&) {
    return false;
  }
}
