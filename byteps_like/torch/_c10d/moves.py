"""torch.distributed's collectives that only move values."""

from collections.abc import Callable, Sequence

import torch

from byteps_like._core.arrays import summary
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError
from byteps_like.torch._c10d.reductions import into
from byteps_like.torch._ops.exchange import Plan
from byteps_like.torch._ops.tensors import Tensor, copy_into, dense, flat, movable


class Moves:
    """Makes the plans of one group. Whatever all ranks can know of the sizes, they compare."""

    def __init__(self, request: Callable[..., Request], rank: int, members: int) -> None:
        self._request, self._rank, self._members = request, rank, members

    def allgather(self, outputs: Sequence[Tensor], tensor: Tensor) -> Plan:
        sizes = self._sizes_of(outputs, "outputs")
        if sizes[self._rank] != tensor.numel():
            raise UsageError(
                f"the input has {tensor.numel()} values, but this rank's place among the outputs "
                f"has {sizes[self._rank]}"
            )
        request = self._request(Collective.ALLGATHER, detail=f"of {summary(sizes)} values")
        return _into_list(outputs, request, flat(dense(tensor)))

    def allgather_single(self, out: Tensor, tensor: Tensor) -> Plan:
        if out.numel() != self._members * tensor.numel():
            raise UsageError(
                f"the output has {out.numel()} values, but {self._members} inputs have "
                f"{self._members * tensor.numel()}"
            )
        request = self._request(Collective.ALLGATHER, detail=f"of {tensor.numel()} values each")
        source = flat(dense(tensor))
        # An input is often a slice of the output, and the smaller of the two to copy.
        is_inside = source.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()
        return into(out, request, source.clone() if is_inside else source)

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], detail: str = ""
    ) -> Plan:
        self._sizes_of(outputs, "outputs")
        splits = self._sizes_of(inputs, "inputs")
        request = self._request(Collective.ALLTOALL, splits=splits, detail=detail)
        return _into_list(outputs, request, joined(inputs))

    def alltoall_single(
        self, out: Tensor, tensor: Tensor, taken: Sequence[int], given: Sequence[int]
    ) -> Plan:
        wanted, splits = self._blocks(out, taken), self._blocks(tensor, given)
        plan = into(out, self._request(Collective.ALLTOALL, splits=splits), flat(dense(tensor)))

        def finish(received: Tensor, counts: list[int]) -> None:
            _expect(wanted, counts)
            if plan.finish is not None:
                plan.finish(received, counts)

        return plan._replace(finish=finish)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Plan:
        nothing = [tensor.new_empty(0)] * self._members
        inputs = [*nothing[:root], tensor, *nothing[root + 1 :]]
        detail = f"to gather {tensor.numel()} values each at the group's rank {root}"
        return self.alltoall(outputs if root == self._rank else nothing, inputs, detail)

    def scatter(self, out: Tensor, inputs: Sequence[Tensor], root: int) -> Plan:
        nothing = [out.new_empty(0)] * self._members
        outputs = [*nothing[:root], out, *nothing[root + 1 :]]
        detail = f"to scatter {out.numel()} values each from the group's rank {root}"
        return self.alltoall(outputs, inputs if root == self._rank else nothing, detail)

    def _sizes_of(self, tensors: Sequence[Tensor], what: str) -> list[int]:
        if len(tensors) != self._members:
            raise UsageError(f"there are {len(tensors)} {what}, but {self._members} ranks")
        return [each.numel() for each in tensors]

    def _blocks(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """The values for each rank, from its rows."""
        rows = len(tensor)
        splits = splits or [rows // self._members] * self._members
        if len(splits) != self._members or sum(splits) != rows:
            raise UsageError(
                f"{rows} rows do not split into {list(splits)} for {self._members} ranks; give "
                "split sizes that add up to the rows"
            )
        return [each * (tensor.numel() // rows if rows else 0) for each in splits]


def broadcast(request: Request, tensor: Tensor) -> Plan:
    """In place."""
    source = dense(tensor)
    values = flat(movable(source))
    finish = None if source is tensor else lambda *_: copy_into(tensor, source)
    return Plan(request, values, values, finish)


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([flat(dense(each)) for each in tensors])


def _into_list(outputs: Sequence[Tensor], request: Request, source: Tensor) -> Plan:
    if odd := [each.dtype for each in outputs if each.dtype != source.dtype]:
        raise UsageError(f"an output is {odd[0]}, but the input {source.dtype}; cast one")
    dtype = source.dtype

    def finish(received: Tensor, counts: list[int]) -> None:
        _expect([each.numel() for each in outputs], counts)
        for out, block in zip(outputs, received.view(dtype).split(counts), strict=True):
            copy_into(out, block)

    return Plan(request, movable(source), None, finish)


def _expect(wanted: list[int], counts: list[int]) -> None:
    if wanted != counts:
        raise UsageError(
            f"the outputs have room for {summary(wanted)} values from the ranks, but they sent "
            f"{summary(counts)}"
        )
