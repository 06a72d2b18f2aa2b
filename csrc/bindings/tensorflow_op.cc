// The op BytepsLikeExchange: it hands a list of tensors to the engine, and returns at once.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "bindings/tensorflow_api.h"
#include "worker/worker.h"

namespace bps::tf {
namespace {

constexpr const char* kOpName = "BytepsLikeExchange";

// TF_DataType's numbers, in the order of DType.
constexpr std::array<int, kDTypes.size()> kTensorTypes{4,  17, 22, 23, 6, 5,  3, 9,
                                                       19, 14, 1,  2,  8, 18, 10};

using TensorPtr = std::unique_ptr<Tensor, void (*)(Tensor*)>;

// Never ABORTED or UNAVAILABLE, on which MonitoredTrainingSession retries for ever.
ErrorCode error_code(Code code) {
  switch (code) {
    case Code::kInvalid: return kInvalidArgument;
    case Code::kMismatch:
    case Code::kClosed: return kFailedPrecondition;
    case Code::kTimeout: return kDeadlineExceeded;
    default: return kInternal;
  }
}

class Attributes {
 public:
  explicit Attributes(Construction* from) : from_(from) {}

  std::int32_t integer(const char* name) const {
    std::int32_t value = 0;
    api().OpKernelConstruction_GetAttrInt32(from_, name, &value, status_.get());
    status_.check();
    return value;
  }

  bool flag(const char* name) const {
    unsigned char value = 0;
    api().OpKernelConstruction_GetAttrBool(from_, name, &value, status_.get());
    status_.check();
    return value != 0;
  }

  std::string text(const char* name) const {
    std::string value(measure(name).second, '\0');
    api().OpKernelConstruction_GetAttrString(from_, name, value.data(), value.size(),
                                             status_.get());
    status_.check();
    return value;
  }

  std::vector<std::string> texts(const char* name) const {
    const auto [count, bytes] = measure(name);
    std::vector<char*> starts(count);
    std::vector<std::size_t> sizes(count);
    std::string storage(bytes, '\0');
    api().OpKernelConstruction_GetAttrStringList(from_, name, starts.data(), sizes.data(),
                                                 static_cast<int>(count), storage.data(), bytes,
                                                 status_.get());
    status_.check();
    std::vector<std::string> values(count);
    for (std::size_t index = 0; index < count; ++index)
      values[index].assign(starts[index], sizes[index]);
    return values;
  }

 private:
  std::pair<std::size_t, std::size_t> measure(const char* name) const {
    std::int32_t count = 0;
    std::int32_t bytes = 0;
    api().OpKernelConstruction_GetAttrSize(from_, name, &count, &bytes, status_.get());
    status_.check();
    return {std::max(count, 0), std::max(bytes, 0)};
  }

  Construction* from_;
  ScopedStatus status_;
};

// What the attributes say about each tensor of the op.
struct Kernel {
  explicit Kernel(const Attributes& attributes) : in_graph(attributes.flag("in_graph")) {
    Request request;
    request.detail = attributes.text("detail");
    request.function = attributes.text("function");
    request.collective = static_cast<Collective>(attributes.integer("collective"));
    request.root = static_cast<PeerId>(attributes.integer("root"));
    request.priority = attributes.integer("priority");
    request.has_siblings = in_graph || attributes.flag("in_list");
    const std::vector<std::string> labels = attributes.texts("labels");
    for (std::string& name : attributes.texts("names")) {
      request.name = std::move(name);
      if (requests.size() < labels.size()) request.label = labels[requests.size()];
      requests.push_back(request);
      ++request.priority;
    }
    if (request.collective > Collective::kBroadcast)
      throw Error(Code::kInvalid, "no such collective");
  }

  bool in_graph;
  std::vector<Request> requests;
};

// One execution. The op ends when the last request lets go of this.
class Call {
 public:
  Call(Context* context, DoneCallback* done) : context_(context), done_(done) {}
  Call(const Call&) = delete;

  ~Call() {
    inputs_.clear();
    if (!failure_.ok()) {
      const ScopedStatus status;
      api().SetStatus(status.get(), error_code(failure_.code), failure_.message.c_str());
      api().OpKernelContext_Failure(context_, status.get());
    }
    api().RunAsyncOpKernelDoneCallback(done_);
  }

  void report(const bps::Status& status) {
    const std::scoped_lock lock(mutex_);
    if (failure_.ok()) failure_ = status;
  }

  // Points `request` at input `index`, and at a new output from the pool.
  void bind(int index, Request& request, Pool& pool) {
    const ScopedStatus status;
    Tensor* input = nullptr;
    api().GetInput(context_, index, &input, status.get());
    status.check();
    inputs_.emplace_back(input, api().DeleteTensor);

    const int type = api().TensorType(input);
    const auto* const known = std::ranges::find(kTensorTypes, type);
    if (known == kTensorTypes.end()) {
      request.objection = "only numbers and bools can be exchanged";
      return;
    }
    request.dtype = static_cast<DType>(known - kTensorTypes.begin());
    const int dimensions = api().NumDims(input);
    for (int axis = 0; axis < dimensions; ++axis) request.shape.push_back(api().Dim(input, axis));
    request.input = static_cast<const std::byte*>(api().TensorData(input));
    try {
      request.output = pool.allocate(api().TensorByteSize(input));
    } catch (const Error& error) {
      request.objection = error.what();
      return;
    }

    const auto release = [](void*, std::size_t, void* held) { delete static_cast<Buffer*>(held); };
    const TensorPtr output(
        api().NewTensor(type, request.shape.data(), dimensions, request.output.data,
                        request.output.size, release, new Buffer(request.output)),
        api().DeleteTensor);
    // TensorFlow copies a buffer whose alignment it dislikes, and would then miss the result.
    if (!output ||
        (!request.output.empty() && api().TensorData(output.get()) != request.output.data)) {
      throw Error(Code::kInternal, "TensorFlow did not adopt the output buffer");
    }
    api().SetOutput(context_, index, output.get(), status.get());
    status.check();
  }

 private:
  Context* context_;
  DoneCallback* done_;
  std::vector<TensorPtr> inputs_;
  std::mutex mutex_;
  bps::Status failure_;
};

void submit(const Kernel& kernel, Context* context, const std::shared_ptr<Call>& call) {
  const std::shared_ptr<Worker> worker = current_worker();
  if (!worker) throw Error(Code::kClosed, "BytePS has not been initialized; use bps.init().");
  std::vector<Request> requests = kernel.requests;
  if (std::cmp_not_equal(api().NumInputs(context), requests.size())) {
    throw Error(Code::kInvalid, "each tensor needs one name");
  }
  for (int index = 0; Request& request : requests) {
    call->bind(index++, request, worker->pool());
    if (kernel.in_graph) request.step = api().StepId(context);
    request.done = [call](const bps::Status& status) { call->report(status); };
  }
  worker->submit_and_help(std::move(requests), [&call] { return call.use_count() == 1; });
}

void compute(void* kernel, Context* context, DoneCallback* done) {
  const auto call = std::make_shared<Call>(context, done);
  try {
    submit(*static_cast<const Kernel*>(kernel), context, call);
  } catch (const std::exception& error) {
    call->report(status_of(error));
  }
}

void* create(Construction* construction) {
  try {
    return new Kernel(Attributes(construction));
  } catch (const std::exception& error) {
    const ScopedStatus status;
    api().SetStatus(status.get(), kInvalidArgument, error.what());
    api().OpKernelConstruction_Failure(construction, status.get());
    return nullptr;
  }
}

void keep_shapes(ShapeContext* context, Status* status) {
  ShapeHandle* shape = api().NewShapeHandle();
  for (int index = 0; index < api().ShapeInferenceContextNumInputs(context); ++index) {
    api().ShapeInferenceContextGetInput(context, index, shape, status);
    api().ShapeInferenceContextSetOutput(context, index, shape, status);
  }
  api().DeleteShapeHandle(shape);
}

// It runs while tf.load_op_library loads this file, which only then makes a Python wrapper.
[[gnu::constructor]] void register_op() {
  try {
    OpBuilder* op = api().NewOpDefinitionBuilder(kOpName);
    for (const char* attribute :
         {"T: list(type)", "names: list(string)", "labels: list(string)", "detail: string",
          "function: string", "collective: int", "root: int", "priority: int", "in_graph: bool",
          "in_list: bool"}) {
      api().OpDefinitionBuilderAddAttr(op, attribute);
    }
    api().OpDefinitionBuilderAddInput(op, "tensors: T");
    api().OpDefinitionBuilderAddOutput(op, "results: T");
    api().OpDefinitionBuilderSetIsStateful(op, true);
    api().OpDefinitionBuilderSetShapeInferenceFunction(op, keep_shapes);
    const ScopedStatus status;
    api().RegisterOpDefinition(op, status.get());
    status.check();
    const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    api().RegisterKernelBuilder(
        kOpName, api().NewAsyncKernelBuilder(kOpName, "CPU", create, compute, destroy),
        status.get());
    status.check();
  } catch (const std::exception& error) {
    // Python then finds no op, and raises ImportError.
    std::fprintf(stderr, "byteps_like: cannot register its TensorFlow op: %s\n", error.what());
  }
}

}  // namespace
}  // namespace bps::tf
