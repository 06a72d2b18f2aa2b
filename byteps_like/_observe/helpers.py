"""Tells the threads and signal handlers that never lead to a call from those that may."""

import builtins
import dis
import os
import signal
import threading
from types import FunctionType
from typing import Any

from byteps_like._observe.stacks import Stack, is_public, module_of

_OWN_THREADS = ("bps-monitor", "bps-reporter", "bps-saves", "bps-timeline", "bps-scheduler")
# The threads of these quiet libraries only show progress, write logs or serve a notebook.
_QUIET_MODULES = (
    "IPython.core.history.",
    "ipykernel.",
    "mlflow.",
    "prometheus_client.",
    "rich.live.",
    "sentry_sdk.",
    "tensorboard.",
    "tensorboardX.",
    "tensorflow.python.summary.",
    "tqdm.",
    "wandb.sdk.",
)
# The native threads of the engine, ZeroMQ, UCX, CUDA's driver, an allocator and PyTorch's store.
NATIVE_HELPERS = ("bps-engine", "ZMQbg/", "async", "ucs_", "cuda", "jemalloc", "pt_tcpstore")

# These signals ask a program to end, or to redraw. No program needs them in order to go on.
_UNNEEDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGWINCH)
_QUIET_GLOBALS = {"os", "sys", "faulthandler", "traceback", *dir(builtins)}
_QUIET_ATTRIBUTES = {"exit", "_exit", "abort", "stderr", "dump_traceback", "print_stack"}


def is_helper(thread: threading.Thread, stack: Stack) -> bool:
    if thread.name in _OWN_THREADS:
        return True
    if stack.has_program_frames or thread is threading.main_thread():
        return False
    if type(thread) is threading.Timer:
        return _is_watchdog(thread)
    return (
        _is_quiet_module(type(thread).__module__)
        or _runs_quiet_loop(stack)
        or _manages_idle_pool(stack)
    )


def is_in_quiet_library(stack: Stack) -> bool:
    """Whether a thread is inside a quiet library, where it may wait for a helper to flush."""
    return any(map(_is_quiet_module, map(module_of, stack.in_libraries())))


def handler_that_may_call(is_in_exchange: bool) -> str:
    """The name of a signal whose handler could make a call, or wake a thread that does.

    If the main thread is in an exchange, an exception from a handler only ends the job.
    """
    for number in signal.Signals:
        handler = signal.getsignal(number)
        if number in _UNNEEDED or not callable(handler) or (is_in_exchange and _is_quiet(handler)):
            continue
        if number is signal.SIGALRM and signal.getitimer(signal.ITIMER_REAL)[0] == 0:
            continue
        if not str(getattr(handler, "__module__", "")).startswith("byteps_like."):
            return number.name
    return ""


def _is_quiet_module(name: str) -> bool:
    return f"{name}.".startswith(_QUIET_MODULES)


def _runs_quiet_loop(stack: Stack) -> bool:
    """Whether a thread began in a quiet library's private function, as its own threads do."""
    first = next((each for each in stack.frames if module_of(each) != "threading"), None)
    return first is not None and _is_quiet_module(module_of(first)) and not is_public(first)


def _is_watchdog(timer: threading.Timer) -> bool:
    """Whether a timer only kills the process. A thread may be waiting for any other timer."""
    function = timer.function
    if function in (os._exit, os.abort):
        return True
    is_quiet = not (timer.args or timer.kwargs) and _is_quiet(function)
    return is_quiet and not {"_exit", "abort"}.isdisjoint(function.__code__.co_names)


def _manages_idle_pool(stack: Stack) -> bool:
    """Whether a thread manages a process pool that has no task, and so can wake no thread."""
    for frame in stack.frames:
        match module_of(frame), frame.f_code.co_name:
            case "multiprocessing.pool", "_handle_workers":
                return True
            case "multiprocessing.pool", "_handle_results":
                return not frame.f_locals.get("cache", True)
            case "concurrent.futures.process", "run":
                return not getattr(frame.f_locals.get("self"), "pending_work_items", True)
    return False


def _is_quiet(function: Any) -> bool:
    """Whether its code can do no more than set a flag, print, raise or exit."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType) or function.__defaults__ or function.__kwdefaults__:
        return False
    for each in dis.get_instructions(function):
        if each.opname == "LOAD_GLOBAL":
            is_shadowed = each.argval in function.__globals__ and hasattr(builtins, each.argval)
            is_quiet = each.argval in _QUIET_GLOBALS and not is_shadowed
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            is_quiet = each.argval in _QUIET_ATTRIBUTES
        else:
            is_quiet = each.opname not in ("LOAD_DEREF", "IMPORT_NAME", "MAKE_FUNCTION")
        if not is_quiet:
            return False
    return True
