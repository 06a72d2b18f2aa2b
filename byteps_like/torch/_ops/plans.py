"""Describes each collective's exchange: what is sent, and how the result is made from it."""

import math
from collections.abc import Callable
from typing import Any

import torch

from byteps_like._core import reductions
from byteps_like._core.compression import NoneCompressor
from byteps_like._core.operations import ADASUM, AVERAGE, SUM
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError
from byteps_like.torch._ops.exchange import Plan
from byteps_like.torch._ops.tensors import ENGINE_DTYPES, Tensor, copy_into, dense, movable, scaled


def reduction(
    request: Request,
    tensor: Tensor,
    in_place: bool = False,
    compression: Any = NoneCompressor,
    name: str = "",
) -> Plan:
    """An allreduce or a reducescatter. A compressor keeps its state under `name`."""
    source = dense(tensor)
    if source.dtype not in ENGINE_DTYPES:
        raise UsageError(f"cannot reduce {source.dtype}; cast the tensor to another type")
    restore: Callable[[Tensor], Tensor] | None = None
    sent, dtype = source, source.dtype
    is_narrow_adasum = request.operation == ADASUM and source.itemsize == 2
    if dtype.is_floating_point and (compression is not NoneCompressor or is_narrow_adasum):
        request, sent, restore = reductions.compress(
            request, name, source.detach(), compression, scaled
        )
        sent = dense(sent)
    out = None
    if request.keeps_shape:
        is_callers = sent.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
        out = torch.empty_like(sent) if is_callers and not in_place else sent
        if restore is None and (source is tensor or not in_place):
            return Plan(request, sent, out)

    def finish(received: Tensor, _: list[int]) -> Tensor:
        result = received if out is not None else received.clone()
        result = result if restore is None else restore(result).to(dtype)
        return copy_into(tensor, result) if in_place else result

    return Plan(request, sent, out, finish)


def copy(request: Request, tensor: Tensor, in_place: bool = False) -> Plan:
    """A broadcast, or another exchange that only moves bits and keeps the shape."""
    source = movable(dense(tensor))
    out = source if in_place else torch.empty_like(source)
    if source is tensor:
        return Plan(request, source, out)

    def finish(received: Tensor, _: list[int]) -> Tensor:
        result = received.view(tensor.dtype)
        return copy_into(tensor, result) if in_place else result

    return Plan(request, source, out, finish)


def rows(request: Request, tensor: Tensor) -> Plan:
    """An allgather or an alltoall. Its result is the tensor, and the rows from each member."""
    source = movable(dense(tensor))
    if request.collective is Collective.ALLGATHER and source.dim() == 0:
        source = source.detach().reshape(1)
    dtype = tensor.dtype
    return Plan(request, source, None, lambda joined, counts: (joined.clone().view(dtype), counts))


def sparse_sum(process_set: int, tensor: Tensor, op: int, members: int, **fields: Any) -> Plan:
    """Gives all ranks' entries as one uncoalesced tensor; for Average, divided by `members`.

    Each entry travels as one row of bytes, with its indices and then its values.
    """
    if tensor.layout is not torch.sparse_coo:
        raise UsageError(f"give a sparse COO tensor, not one of the layout {tensor.layout}")
    own = tensor.detach().coalesce()
    shape, dtype, dims = own.shape, own.dtype, own.sparse_dim()
    index_bytes, row_shape = 8 * dims, shape[dims:]
    entries = torch.cat(
        [_as_bytes(own.indices().t(), dims), _as_bytes(own.values(), math.prod(row_shape))], 1
    )
    detail = f"the {'mean' if op == AVERAGE else 'sum'} of sparse {dtype} {list(shape)}"
    request = Request(
        Collective.ALLGATHER,
        SUM,
        process_set=process_set,
        detail=detail,
        allows_absent=True,
        **fields,
    )

    def finish(joined: Tensor, _: list[int]) -> Tensor:
        count = len(joined)
        indices = _bits_as(joined[:, :index_bytes], torch.int64).view(count, dims).t()
        values = _bits_as(joined[:, index_bytes:], dtype).view(count, *row_shape)
        values = values / members if op == AVERAGE else values
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)

    return Plan(request, entries, None, finish)


def _as_bytes(tensor: Tensor, row_elements: int) -> Tensor:
    return _bits_as(tensor, torch.uint8).view(len(tensor), row_elements * tensor.itemsize)


def _bits_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(dtype)
