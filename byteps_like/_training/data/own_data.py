"""`even_out`, for data that is a rank's own already."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from byteps_like._core import job as _job
from byteps_like._training.data.equal_steps import EvenPass, Opener, Policy, Reader, pads_for

_REMEDY = "Share the data out more evenly, or give files to shard_data with read=."

_serials = weakref.WeakKeyDictionary[_job.Job, Iterator[int]]()


def own_policy(remainder: str, call: str = "even_out") -> Policy:
    serial = next(_serials.setdefault(_job.current(), itertools.count()))
    return Policy(call, pads_for(remainder), serial, _REMEDY)


class OwnData:
    """A rank's own data. With `runs_once`, as for a generator, a pass continues the last one."""

    def __init__(
        self,
        plan: Callable[[], Opener],
        policy: Policy,
        runs_once: bool,
        copy: Callable[[Any], Any],
    ) -> None:
        """`plan` is called for each pass, and gives what opens that one, perhaps more than once."""
        self._plan, self._policy, self._runs_once, self._copy = plan, policy, runs_once, copy
        self._reader: Reader | None = None

    def evened(self) -> Iterator[Any]:
        is_continued = self._reader is not None
        even_pass = self._pass()
        yield from even_pass.elements()
        if is_continued and even_pass.steps == 0:
            warnings.warn(
                "This epoch is empty, since the generator that even_out was given is used up. "
                "Give the function that makes the generator, which is called for each epoch.",
                stacklevel=1,
            )

    def as_it_is(self) -> Iterator[Any]:
        reader = self._open(self._plan())
        while reader.has_more():
            yield reader.waiting.popleft()
        if reader.failure is not None:
            raise reader.failure

    def look(self) -> Any:
        return self._pass().look()

    def _pass(self) -> EvenPass:
        begin = self._plan()
        if self._runs_once:
            return EvenPass(self._open(begin), self._policy)
        return EvenPass(self._open(begin), self._policy, begin)

    def _open(self, begin: Opener) -> Reader:
        reader = self._reader or Reader(_lazily(begin), self._copy)
        self._reader = reader if self._runs_once else None
        return reader


def opener_of(data: Any) -> Opener:
    """Of an iterable, or of a function that returns one."""
    if isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        return lambda: iter(data)
    if callable(data):
        return lambda: iter(data())
    raise TypeError(f"give an iterable, or a function that returns one, not {type(data).__name__}")


@functools.singledispatch
def copied(element: Any) -> Any:
    """Copies an element's arrays and containers, which a generator may fill again.

    A framework whose tensors can change registers a function for them.
    """
    if isinstance(element, np.ndarray):
        return element.copy()
    if type(element) is dict:
        return {key: copied(each) for key, each in element.items()}
    if type(element) in (list, tuple):
        return type(element)(map(copied, element))
    if isinstance(element, tuple) and hasattr(element, "_make"):
        return element._make(map(copied, element))
    return element


def _lazily(begin: Opener) -> Iterator[Any]:
    """Opens the source at the first read, so that a failure to open it reaches all ranks."""
    yield from begin()
