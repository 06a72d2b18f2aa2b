#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "wire/types.h"

namespace bps::python {

// NumPy arrays that are borrowed through DLPack. They name no device, since an array over pinned
// memory reports CUDA's.
using Input = nanobind::ndarray<nanobind::ro, nanobind::c_contig>;
using Output = nanobind::ndarray<nanobind::c_contig>;

// The way into the engine: requests, their stored form, and the exchanges that they begin.
void bind_requests(nanobind::module_& module);

}  // namespace bps::python
