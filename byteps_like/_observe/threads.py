"""Decides whether a rank is stuck: none of its threads can make a call until an exchange ends.

Whatever is not known to be blocked counts as a thread that may yet make a call.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from byteps_like import _native
from byteps_like._observe import helpers
from byteps_like._observe.stacks import Stack, is_framework, is_standard
from byteps_like._observe.tasks import State, Task, read_tasks
from byteps_like._observe.waits import Kind, View, Wait, name_in


class FrameworkCall(NamedTuple):
    """An exchange, or a graph, that a thread has handed to a framework and now waits for."""

    # Whether it has nothing to wait for but exchanges, Python and this process's own computing.
    is_closed: bool
    names: frozenset[int] | None = None  # of a graph's exchanges, hashed as in their keys
    may_call_anything: bool = False  # it runs Python, or joins


# Each gives None for a thread that is not in such a call of its framework.
framework_readers: list[Callable[[Stack], FrameworkCall | None]] = []


@dataclass
class Thread:
    name: str
    stack: Stack
    native_id: int | None  # unknown for a library's thread that has called into Python
    is_main: bool
    is_native: bool  # whether it is such a library's thread
    event: int  # that it waits for in the engine, or 0
    is_timed: bool  # whether that wait has a time-out
    call: FrameworkCall | None

    def waits_among(self, view: View) -> list[Wait]:
        if self.event:
            own = [wait for wait in view.waits if wait.event == self.event]
            # A join begins only once all that is pending has ended, and holds later calls back.
            return own or (view.waits if view.is_joining else [])
        if self.call is None:
            return []
        waits, names = [wait for wait in view.waits if wait.is_of_framework], self.call.names
        if names is None:
            return waits
        may_join = self.call.may_call_anything
        return [w for w in waits if (may_join if w.kind == Kind.JOIN else name_in(w.key) in names)]


@dataclass
class Survey:
    doubt: str = ""  # why the rank may yet make a call; empty if it is stuck
    may_begin: set[int] = field(default_factory=set)  # hashed names that its graphs can begin
    fingerprint: object = None  # it changes if a Python thread has run
    native_ticks: int = 0  # the processor time of the other threads


def list_threads(engine: _native.Worker) -> list[Thread]:
    """Lists the threads that run Python, except the helpers. The main thread is the first."""
    known = {thread.ident: thread for thread in _started_by_python()}
    waiting = {each[0]: each[1:] for each in engine.waiting_threads()}
    threads = []
    for ident, frame in _current_frames().items():
        stack, thread = Stack(frame), known.get(ident)
        if thread is not None and ident not in waiting and helpers.is_helper(thread, stack):
            continue
        elsewhere = _native_id(thread) if thread else None, 0, False
        native_id, event, timed = waiting.get(ident, elsewhere)
        call = None if event else next(filter(None, (r(stack) for r in framework_readers)), None)
        name = f"thread {thread.name!r}" if thread else "background thread"
        is_main = thread is threading.main_thread()
        name = "main thread" if is_main else name
        threads.append(Thread(name, stack, native_id, is_main, thread is None, event, timed, call))
    return sorted(threads, key=lambda each: not each.is_main)


def awaited_in(view: View, threads: list[Thread]) -> list[Wait]:
    """The exchanges whose end lets the rank go on. A pending handle is not one by itself."""
    events = {thread.event for thread in threads}
    return [
        wait
        for wait in view.waits
        if wait.kind != Kind.STAND_IN
        and (wait.is_of_framework or wait.event in events or view.is_joining)
    ]


def survey(view: View, threads: list[Thread]) -> Survey:
    try:
        tasks = read_tasks()
    except OSError:
        return Survey("its threads cannot be seen without /proc")
    of_python = set(map(_native_id, _started_by_python()))
    of_python |= {thread.native_id for thread in threads}
    natives = {
        number: task
        for number, task in tasks.items()
        if number not in of_python and not task.name.startswith(helpers.NATIVE_HELPERS)
    }
    found = Survey(native_ticks=sum(task.ticks for task in natives.values()))
    states = [task.state for task in natives.values()]
    marks: list[object] = []
    for thread in threads:
        task = tasks.get(thread.native_id or 0)
        if not _is_blocked(thread, task, view, threads, states):
            return Survey(f"its {thread.name} may yet make a call")
        if thread.call is not None and not thread.call.is_closed:
            found.may_begin.update(thread.call.names or ())
        # Ignore the switches of a thread that waits in the engine: it wakes to look for signals.
        frame, switches = thread.stack.innermost, task.switches if task and not thread.event else 0
        marks.append((thread.native_id, id(frame.f_code), frame.f_lasti, thread.event, switches))
    # An idle tf.data has one thread that sleeps. Others tune it, and wait with a time limit.
    if State.WORKING in states or states.count(State.SLEEPING) > ("tensorflow" in sys.modules):
        return Survey("a native thread, such as a graph's or an input pipeline's, is at work")
    # Python runs no handler while its main thread is inside a framework.
    main = threads[0]
    if main.call is None and (name := helpers.handler_that_may_call(bool(main.event))):
        return Survey(f"its handler of {name} may yet make a call")
    found.fingerprint = view.ops_begun, [wait.key for wait in view.waits], marks, sorted(natives)
    return found


def _current_frames() -> dict[int, FrameType]:
    """Reads the frames with garbage collection off, which could freeze Python before 3.11.9."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def _started_by_python() -> list[threading.Thread]:
    return [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]


def _native_id(thread: threading.Thread) -> int | None:
    """A thread's id in the kernel. After a fork, Python 3.11 has a stale id for the main one."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def _is_blocked(
    thread: Thread, task: Task | None, view: View, threads: list[Thread], natives: list[State]
) -> bool:
    """Whether only another of the threads, or the end of an exchange, can wake it."""
    if thread.event:
        return not thread.is_timed and bool(thread.waits_among(view))
    call = thread.call
    if thread.is_native:
        return call is not None and call.is_closed
    if task is None or task.state is not State.PARKED:
        return False
    if call is not None and (call.is_closed or call.may_call_anything):
        return call.is_closed
    # A graph does not end before its exchanges have, so it can only begin others of its own.
    if thread.waits_among(view):
        return True
    if is_framework(thread.stack.innermost):
        return _is_input_blocked(threads, natives)
    if helpers.is_in_quiet_library(thread.stack):
        return False
    # Otherwise it may wait for a native thread, rather than for one of Python's locks.
    return is_standard(thread.stack.innermost) or set(natives) <= {State.PARKED}


def _is_input_blocked(threads: list[Thread], natives: list[State]) -> bool:
    """Whether an input pipeline's Python waits for an exchange, and no native thread polls."""
    is_in_exchange = any(each.is_native and (each.event or each.call) for each in threads)
    return is_in_exchange and State.POLLING not in natives
