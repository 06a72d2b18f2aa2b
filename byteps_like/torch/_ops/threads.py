"""Runs tasks in the background, one after another for each key."""

import os
import queue
import threading
from collections.abc import Callable

from byteps_like._core import job as _job
from byteps_like._log import logger

# An idle thread ends after this long, so that it cannot hide a deadlock.
_IDLE_SECONDS = 0.5

_Tasks = queue.SimpleQueue[Callable[[], object] | None]

_lock = threading.Lock()
_lanes: dict[str, tuple[_Tasks, threading.Thread]] = {}


def in_order(key: str, task: Callable[[], object]) -> None:
    if (job := _job.running) is not None:
        job.after_leaving.add(_join_all)
    with _lock:
        if key not in _lanes:
            tasks = _Tasks()
            thread = threading.Thread(target=_run, args=(key, tasks), name="bps-torch", daemon=True)
            thread.start()
            _lanes[key] = tasks, thread
        _lanes[key][0].put(task)


def is_in_background() -> bool:
    return threading.current_thread().name == "bps-torch"


def _run(key: str, tasks: _Tasks) -> None:
    while True:
        try:
            task = tasks.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            task = None
        if task is None:
            with _lock:
                if tasks.empty():
                    del _lanes[key]
                    return
            continue
        try:
            task()
        except BaseException:
            logger.exception("error: the background part of an exchange has raised an exception")
        del task  # which may hold tensors


def _join_all() -> None:
    """A thread that is inside PyTorch when Python exits would abort the process."""
    with _lock:
        lanes = [each for each in _lanes.values() if each[1] is not threading.current_thread()]
    for tasks, thread in lanes:
        tasks.put(None)
        thread.join()


def _start_afresh() -> None:
    global _lock, _lanes
    _lock, _lanes = threading.Lock(), {}


os.register_at_fork(after_in_child=_start_afresh)
