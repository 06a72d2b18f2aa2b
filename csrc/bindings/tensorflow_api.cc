#include "bindings/tensorflow_api.h"

#include "common/symbol.h"

namespace bps::tf {
namespace {

Api load() {
  void* library = framework_library();
  Api api;
#define BPS_RESOLVE(name, ...) resolve(library, "TensorFlow", "TF_" #name, api.name);
  BPS_TF_FUNCTIONS(BPS_RESOLVE)
#undef BPS_RESOLVE
  return api;
}

}  // namespace

// Python loads TensorFlow's symbols privately, so they have to be asked of the library itself.
void* framework_library() {
  void* library = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) throw Error(Code::kInvalid, "libtensorflow_framework is not loaded");
  return library;
}

const Api& api() {
  static const Api loaded = load();
  return loaded;
}

void ScopedStatus::check() const {
  if (api().GetCode(status_) != kOk) throw Error(Code::kInternal, api().Message(status_));
}

}  // namespace bps::tf
