#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "wire/types.h"

namespace bps::python {

// Tensors that are borrowed through DLPack.
using Input = nanobind::ndarray<nanobind::ro, nanobind::c_contig, nanobind::device::cpu>;
using Output = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;

// The way into the engine: requests, their stored form, and the exchanges that they begin.
void bind_requests(nanobind::module_& module);

}  // namespace bps::python
