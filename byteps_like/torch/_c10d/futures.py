"""The futures of unfinished work, and the order of the collectives that their callbacks make.

A callback, such as PowerSGD's, runs on a background thread, or at once if its future has ended.
Either way its collectives have a name of their own, and one group's futures end in the order in
which they were made. So if callbacks are added in that order too, every rank makes their
collectives in the same order.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from byteps_like.torch._ops import threads
from byteps_like.torch._ops.devices import on_device
from byteps_like.torch._ops.torch_internals import AnyFuture, wrap_collect_all


class _ThisThread(threading.local):
    is_in_callback = False


this_thread = _ThisThread()
_ours = weakref.WeakSet[Any]()  # with the futures that `then` has made of them


def future_of(result: Callable[[], Any], device: torch.device, lane: str | None) -> Any:
    """A future of `result()`, which waits. It is called after those before it in its lane.

    Without a lane it is called at once.
    """
    inner = torch.futures.Future(devices=[device] if device.type == "cuda" else None)
    # `set_exception` only stores a value, which DDP's C++ would take for tensors, and crash. An
    # exception from a callback is an error that it sees.
    future = inner.then(lambda ended: ended.value())
    _ours.add(future)

    def complete() -> None:
        try:
            value = result()
        except Exception as error:
            inner.set_exception(error)
        else:
            with on_device(device):
                inner.set_result(value)

    # A callback may wait for it, on the very thread that would complete it.
    if lane is None or this_thread.is_in_callback or threads.is_in_background():
        complete()
    else:
        threads.in_order(lane, complete)
    return future


def _marking_callbacks(method: Callable[..., Any]) -> Callable[..., Any]:
    def add(future: Any, callback: Callable[[Any], Any]) -> Any:
        if future not in _ours:
            return method(future, callback)
        if (following := method(future, functools.partial(_call, callback))) is not None:
            _ours.add(following)
        return following

    return add


def _marking_collections(collect_all: Callable[..., Any]) -> Callable[..., Any]:
    def collect(futures: list[Any]) -> Any:
        collection = collect_all(futures)
        if any(each in _ours for each in futures):
            _ours.add(collection)
        return collection

    return collect


def _call(callback: Callable[[Any], Any], future: Any) -> Any:
    earlier, this_thread.is_in_callback = this_thread.is_in_callback, True
    try:
        return callback(future)
    finally:
        this_thread.is_in_callback = earlier


AnyFuture.then = _marking_callbacks(AnyFuture.then)
AnyFuture.add_done_callback = _marking_callbacks(AnyFuture.add_done_callback)
wrap_collect_all(_marking_collections)
