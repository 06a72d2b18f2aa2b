"""BytePS's `DistributedDataParallel`."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from byteps_like._core.compression import Compression
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._ops.torch_internals import untraced
from byteps_like.torch._train import broadcasts
from byteps_like.torch._train.reducer import Options, Reducer

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(torch.nn.Module):
    """Gives every rank rank 0's `module`, and averages its gradients when `backward` returns.

    Use it with a plain optimizer. It moves no input, so `device_ids` only has to name one device.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[Any] | None = None,
        broadcast_buffers: bool = True,
        compression: Any = Compression.none,
    ) -> None:
        super().__init__()
        if device_ids is not None and len(device_ids) != 1:
            raise AssertionError(f"a process has one device, but device_ids is {device_ids}")
        self.module, self.device_ids, self.broadcast_buffers = module, device_ids, broadcast_buffers
        self._options = Options(BYTEPS, compression=compression)
        state = {k: v for k, v in module.state_dict().items() if isinstance(v, torch.Tensor)}
        broadcasts.overwrite(BYTEPS, "Parameter", state, 0)
        self._hook_parameters().take_names()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if torch.is_grad_enabled():
            self._begin_step()
        return self.module(*inputs, **options)

    @untraced
    def synchronize(self) -> None:
        """Averages the gradients, unless a backward pass has done so since the forward pass."""
        self._reducer.synchronize()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A scope in which backward passes only add to this rank's gradients."""
        earlier, self._reducer.is_paused = self._reducer.is_paused, True
        try:
            yield
        finally:
            self._reducer.is_paused = earlier

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reducer"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hook_parameters()

    def _hook_parameters(self) -> Reducer:
        module = weakref.ref(self.module)

        def named() -> dict[str, Any] | None:
            return None if (alive := module()) is None else dict(alive.named_parameters())

        self._reducer = Reducer(self._options, named, None)
        self._reducer.refresh(claims=True)
        return self._reducer

    @untraced
    def _begin_step(self) -> None:
        """In evaluation it exchanges nothing, so that one rank can validate alone."""
        self._reducer.restart()
        buffers = dict(self.module.named_buffers())
        if self.training and self.broadcast_buffers and buffers and self._options.communicates():
            broadcasts.overwrite(BYTEPS, "Buffer", buffers, 0)
