#pragma once

#include <dlfcn.h>

#include "common/status.h"
#include "common/text.h"

namespace bps {

// Points `function` at a symbol of a library that dlopen() returned, or throws Error.
template <typename Function>
void resolve(void* library, const char* library_name, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) {
    throw Error(Code::kInvalid, cat("this ", library_name, " has no function ", symbol));
  }
}

}  // namespace bps
