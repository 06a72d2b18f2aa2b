"""Batch normalization over all ranks' samples, from ordinary operations that any device has."""

from typing import Any, ClassVar

import torch

from byteps_like._core import job as _job
from byteps_like._core.operations import SUM
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError
from byteps_like.torch._ops import exchange, plans
from byteps_like.torch._ops.dialect import Dialect
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.torch_internals import BatchNorm, untraced
from byteps_like.torch._ops.waiting import wait


class SynchronizedBatchNorm(BatchNorm):
    _dialect: ClassVar[Dialect]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise UsageError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_local = not self.training and self.running_mean is not None
        if is_local or (_job.size() == 1 and not _job.is_elastic()):
            return super().forward(input)
        return self._normalize(input)

    @untraced
    def _normalize(self, input: Tensor) -> Tensor:
        count, mean, variance = _statistics(self._dialect, input.detach())
        if count < 2:
            raise UsageError("Expected more than 1 value per channel on all ranks together")
        if self.training and self.running_mean is not None:
            self.num_batches_tracked.add_(1)
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.to(self.running_mean), share)
            self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var), share)
        dtype = _working_type(input)
        statistics = mean.to(dtype), (variance + self.eps).rsqrt().to(dtype), count
        return _Normalize.apply(input, self.weight, self.bias, *statistics, self._dialect)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Any,
        bias: Any,
        mean: Tensor,
        scale: Tensor,
        count: int,
        dialect: Dialect,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, scale)
        ctx.count, ctx.dialect = count, dialect
        gain = scale if weight is None else scale * weight
        result = (input - _spread(mean, input)) * _spread(gain, input)
        return (result if bias is None else result + _spread(bias, input)).to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Tensor) -> Any:
        """The gradients of weight and bias stay local, for the optimizer to average."""
        input, weight, mean, scale = ctx.saved_tensors
        upstream = upstream.to(mean.dtype)
        normalized = (input - _spread(mean, input)) * _spread(scale, input)
        own = torch.stack([upstream.sum(_axes(input)), (upstream * normalized).sum(_axes(input))])
        of_input = None
        if ctx.needs_input_grad[0]:
            plan = plans.reduction(Request(Collective.ALLREDUCE, SUM), own)
            with ctx.dialect.errors():
                shift, slope = wait(exchange.begin("batch norm gradient", plan, True)) / ctx.count
            centered = upstream - _spread(shift, input) - normalized * _spread(slope, input)
            of_input = centered * _spread(scale if weight is None else scale * weight, input)
        of_bias, of_weight = (own[i] if ctx.needs_input_grad[2 - i] else None for i in (0, 1))
        return of_input, of_weight, of_bias, None, None, None, None


def _statistics(dialect: Dialect, input: Tensor) -> tuple[int, Tensor, Tensor]:
    """The number of values for each channel on all ranks, and their mean and variance."""
    own = input.new_zeros(1, 3, input.shape[1], dtype=torch.float64)
    if input.numel():
        own[0, 0] = input.numel() // input.shape[1]
        own[0, 2], own[0, 1] = torch.var_mean(
            input.to(_working_type(input)), _axes(input), correction=0
        )
    plan = plans.rows(Request(Collective.ALLGATHER, allows_absent=True), own)
    with dialect.errors():
        counts, means, variances = wait(exchange.begin("batch norm", plan, True))[0].unbind(1)
    shares = counts / (count := int(counts[:, 0].sum()))
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)


def _working_type(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(of_channels: Tensor, like: Tensor) -> Tensor:
    return of_channels.view(-1, *[1] * (like.dim() - 2))
