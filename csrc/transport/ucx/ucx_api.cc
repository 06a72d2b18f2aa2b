#include "transport/ucx/ucx_api.h"

#include "common/symbol.h"

namespace bps {

UcxApi UcxApi::load(const std::string& library) {
  // It is never closed: UCX installs hooks and threads that outlive its contexts.
  void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    throw Error(Code::kInvalid,
                cat("cannot load UCX (", dlerror(),  // NOLINT(concurrency-mt-unsafe): per thread
                    "); install libucx-cu12, or point BYTEPS_UCX_LIBRARY at a libucp.so.0"));
  }
  UcxApi api;
#define BPS_RESOLVE(name) resolve(handle, "UCX library", #name, api.name);
  BPS_UCX_FUNCTIONS(BPS_RESOLVE)
#undef BPS_RESOLVE

  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  api.ucp_get_version(&major, &minor, &patch);
  if (major != kMajor || minor < kMinor) {
    throw Error(Code::kInvalid, cat("found UCX ", major, ".", minor, ", but need ", kMajor, ".",
                                    kMinor, " or a later 1.x; see BYTEPS_UCX_LIBRARY"));
  }
  return api;
}

void UcxApi::check(ucs_status_t status, const char* action) const {
  if (status != UCS_OK) {
    throw Error(Code::kInternal, cat("UCX cannot ", action, ": ", ucs_status_string(status)));
  }
}

}  // namespace bps
