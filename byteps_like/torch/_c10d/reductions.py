"""torch.distributed's reductions, including those that the engine lacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from byteps_like._core.arrays import summary
from byteps_like._core.operations import AVERAGE, MAX, MIN, PRODUCT, SUM
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError
from byteps_like.torch._ops import plans
from byteps_like.torch._ops.exchange import Plan
from byteps_like.torch._ops.tensors import ENGINE_DTYPES, Tensor, copy_into, dense, flat, movable

_Op = dist.ReduceOp
_OPERATIONS = {_Op.SUM: SUM, _Op.AVG: AVERAGE, _Op.MIN: MIN, _Op.MAX: MAX, _Op.PRODUCT: PRODUCT}
_OF_BOOLS = {
    _Op.SUM: MAX,
    _Op.MAX: MAX,
    _Op.BOR: MAX,
    _Op.MIN: MIN,
    _Op.PRODUCT: MIN,
    _Op.BAND: MIN,
}
_BITWISE = {_Op.BAND: torch.bitwise_and, _Op.BOR: torch.bitwise_or, _Op.BXOR: torch.bitwise_xor}


class Reductions:
    """Makes the plans of one group. As with Gloo, only the number of values must agree."""

    def __init__(self, process_set: int, members: int, timeout_ms: int) -> None:
        self._process_set, self._members, self._timeout_ms = process_set, members, timeout_ms
        self.request = functools.partial(Request, process_set=process_set, timeout_ms=timeout_ms)
        self._usual = {op: self.request(Collective.ALLREDUCE, c) for op, c in _OPERATIONS.items()}

    def allreduce(self, tensor: Tensor, op: Any, detail: str = "") -> Plan:
        """In place."""
        request = self._usual.get(kind := op.op)
        if tensor.is_sparse:
            return self._sparse(tensor, kind)
        source = dense(tensor)
        values = source if source.dim() == 1 else flat(source)
        if request is None or detail or (dtype := source.dtype) is torch.bool:
            plan = self._unusual(values, op, detail)
        elif dtype not in ENGINE_DTYPES:
            raise UsageError(f"cannot reduce {dtype}; cast the tensor to another type")
        else:
            plan = Plan(request, values, values)
        return plan if source is tensor else _then(plan, lambda: copy_into(tensor, source))

    def reduce_scatter(
        self, out: Tensor, source: Tensor, op: Any, rank: int, sizes: Sequence[int]
    ) -> Plan:
        """`source` is flat, and has `sizes` values for the members in turn."""
        if len(sizes) != self._members or sum(sizes) != len(source) or sizes[rank] != out.numel():
            raise UsageError(
                f"the input has {len(source)} values, and the output {out.numel()}; give one "
                f"output's worth for each of the {self._members} ranks"
            )
        if op.op not in (_Op.SUM, _Op.AVG, _Op.PREMUL_SUM) or source.dtype is torch.bool:
            whole = source.clone()
            plan = self.allreduce(whole, op, f"of which the ranks take {summary(list(sizes))}")
            return _then(plan, lambda: copy_into(out, whole.split(list(sizes))[rank]))
        splits = [] if len(set(sizes)) == 1 else sizes
        return into(out, self.request(Collective.REDUCESCATTER, splits=splits, **_how(op)), source)

    def _unusual(self, values: Tensor, op: Any, detail: str) -> Plan:
        if values.dtype is torch.bool and op.op in _OF_BOOLS:
            as_bytes = values.view(torch.uint8)
            request = self.request(Collective.ALLREDUCE, _OF_BOOLS[op.op], detail=f"bools {detail}")
            return Plan(request, as_bytes, as_bytes)
        if op.op not in _BITWISE:
            request = self.request(Collective.ALLREDUCE, detail=detail, **_how(op))
            return Plan(request, values, values)
        if values.is_floating_point() or values.is_complex():
            raise UsageError(f"{op.op.name} takes only integers and bools, not {values.dtype}")
        request = self.request(Collective.ALLGATHER, detail=f"for {op.op.name} {detail}")

        def fold(joined: Tensor, _: list[int]) -> None:
            copy_into(values, functools.reduce(_BITWISE[op.op], joined))

        return Plan(request, values.unsqueeze(0), None, fold)

    def _sparse(self, tensor: Tensor, kind: Any) -> Plan:
        if kind not in (_Op.SUM, _Op.AVG):
            raise UsageError(f"a sparse tensor takes only SUM and AVG, not {kind.name}")
        how = _OPERATIONS[kind], self._members
        plan = plans.sparse_sum(self._process_set, tensor, *how, timeout_ms=self._timeout_ms)
        assemble: Any = plan.finish

        def finish(joined: Tensor, counts: list[int]) -> None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(assemble(joined, counts).coalesce())

        return plan._replace(finish=finish)


def into(out: Tensor, request: Request, source: Tensor) -> Plan:
    """An exchange of a flat tensor, whose result is known to have as many values as `out`."""
    if out.dtype != source.dtype:
        raise UsageError(f"the output is {out.dtype}, but the input {source.dtype}; cast one")
    if dense(out) is out and out.dtype in ENGINE_DTYPES and not _overlap(source, out):
        return Plan(request, source, flat(out))
    source = movable(source)
    return Plan(request, source, None, lambda got, _: copy_into(out, got.view(out.dtype)))


def _overlap(first: Tensor, second: Tensor) -> bool:
    begin, other = first.data_ptr(), second.data_ptr()
    return bool(begin < other + second.nbytes and other < begin + first.nbytes)


def _then(plan: Plan, last: Callable[[], object]) -> Plan:
    def finish(received: Tensor, counts: list[int]) -> None:
        if plan.finish is not None:
            plan.finish(received, counts)
        last()

    return plan._replace(finish=finish)


def _how(op: Any) -> dict[str, Any]:
    if op.op == _Op.PREMUL_SUM:
        return {"operation": SUM, "prescale": float(op.__getstate__()[1])}
    if op.op not in _OPERATIONS:
        raise UsageError(f"the reduction {op.op.name} is not supported")
    return {"operation": _OPERATIONS[op.op]}
