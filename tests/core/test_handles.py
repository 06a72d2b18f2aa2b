"""The asynchronous forms of the collectives, and their handles."""

import os
import queue
import signal
import sys
import threading

import numpy as np
import pytest

import byteps_like as bps
from support.bare import BareJob
from support.jobs import MAIN_LAYOUTS, on_every_rank, running_job
from support.reference import values
from support.tiers import quick_only


@pytest.fixture(scope="module", params=quick_only(["host", "cluster"], MAIN_LAYOUTS))
def job(request, tmp_path_factory):
    with running_job(request.param, tmp_path_factory.mktemp("job")) as job:
        yield job


def before_the_others(name, prepare, array=1.0, **options):
    """Rank 0 begins a sum and calls `prepare(handle)`. Only then do the other ranks begin it."""
    if bps.rank() == 0:
        handle = bps.push_pull_async(array, name, bps.Sum, **options)
        prepare(handle)
    bps.push_pull(0.0, "prepared")
    return handle if bps.rank() == 0 else bps.push_pull_async(array, name, bps.Sum, **options)


@on_every_rank
def test_each_form_gives_what_the_blocking_one_does_in_any_order():
    own, step = values(bps.rank(), (2 * bps.size(), 3)), 1 - bps.rank() % 2 * 2
    calls = {
        "push_pull": (own,),
        "allreduce": (own,),
        "broadcast": (own, 1),
        "allgather": (own[: bps.rank()],),
        "alltoall": (own, [1] * bps.size()),
        "reducescatter": (own,),
        "broadcast_object": ({"rank": bps.rank()}, 1),
        "allgather_object": (bps.rank(),),
    }
    order = list(calls)[::step]
    handles = {name: getattr(bps, f"{name}_async")(*calls[name], name=name) for name in order}
    assert bps.barrier_async().wait() is None
    for name, arguments in calls.items():
        assert isinstance(handles[name], bps.Handle)
        np.testing.assert_equal(handles[name].wait(), getattr(bps, name)(*arguments))
        assert handles[name].done()
        assert handles[name].wait() is handles[name].wait(0)


@on_every_rank
def test_a_time_out_leaves_the_exchange_and_the_job_usable():
    def time_out(handle):
        for seconds in (-1, 0, 0.01, 0.25):
            with pytest.raises(TimeoutError):
                handle.wait(seconds)
        with pytest.raises(ValueError, match="nan"):
            handle.wait(float("nan"))
        assert not handle.done()

    assert before_the_others("late", time_out).wait(timeout=float("inf")) == bps.size()


@on_every_rank
def test_callbacks_run_in_order_on_another_thread_whatever_they_raise():
    seen = queue.SimpleQueue()

    def add(handle):
        handle.add_done_callback(lambda _: 1 / 0)
        handle.add_done_callback(lambda _: seen.put(threading.current_thread().name))
        handle.add_done_callback(lambda _: sys.exit(3))
        handle.add_done_callback(lambda ended: seen.put(ended.wait(0)))

    handle = before_the_others("called back", add)
    if bps.rank() == 0:
        assert [seen.get(), seen.get()] == ["bps-callbacks", bps.size()]
    handle.wait()
    handle.add_done_callback(seen.put)
    assert seen.get_nowait() is handle
    with pytest.raises(TypeError, match="callable"):
        handle.add_done_callback(None)


@on_every_rank
def test_a_callback_of_a_dropped_handle_may_make_calls_but_not_leave():
    seen = queue.SimpleQueue()

    def go_on(handle):
        with pytest.raises(bps.UsageError, match="a callback cannot"):
            bps.shutdown()
        seen.put(bps.push_pull(handle.wait(), "second", bps.Sum))

    before_the_others("first", lambda handle: handle.add_done_callback(go_on))
    total = seen.get() if bps.rank() == 0 else bps.push_pull(1.0, "second", bps.Sum)
    assert total == 2 * bps.size() - 1


@on_every_rank
def test_a_callback_hears_of_a_failure():
    seen = queue.SimpleQueue()
    bps.allgather_async(np.ones((1, 1 + bps.rank())), "odd").add_done_callback(seen.put)
    handle = seen.get()
    assert handle.done()
    for _ in range(2):
        with pytest.raises(bps.MismatchError, match="odd"):
            handle.wait()


@on_every_rank
def test_many_callbacks_each_run_once():
    seen = queue.SimpleQueue()
    for number in range(500):
        handle = bps.push_pull_async(float(number), f"many {number % 7}", priority=number % 5)
        handle.add_done_callback(lambda ended: seen.put(float(ended.wait())))
    assert sorted(seen.get() for _ in range(500)) == list(range(500))
    bps.barrier()
    assert seen.empty()


@on_every_rank
def test_a_forked_child_cannot_wait_for_its_parents_exchange():
    seen = queue.SimpleQueue()

    def fork(handle):
        handle.add_done_callback(seen.put)
        if (child := os.fork()) == 0:
            code = 1
            try:
                with pytest.raises(bps.JobError, match="forked child"):
                    handle.wait(1)
                with pytest.raises(bps.JobError, match="forked child"):
                    handle.add_done_callback(print)
                bps.shutdown()
                code = 0
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0

    handle = before_the_others("forked", fork)
    assert (seen.get() if bps.rank() == 0 else handle).wait() == bps.size()


@pytest.mark.parametrize("ending", ["bps.shutdown(); assert ran", "pass"])
def test_callbacks_have_run_when_a_rank_has_left(sandbox, ending):
    body = f"""
ran = []
def note(handle):
    time.sleep(0.2)
    ran.append(print("total", handle.wait()))
if bps.rank() == 1: wait_for_file()
bps.push_pull_async(1.0, "last", bps.Sum).add_done_callback(note)
open("go", "w").close()
{ending}
"""
    for worker in BareJob(sandbox, "shm", body, servers=0).workers:
        assert "total 2.0" in worker.expect(0)


def test_ctrl_c_in_a_timed_wait_ends_the_job_and_the_callbacks_hear_of_it(sandbox):
    body = """
import signal
handle = bps.push_pull_async(1.0, f"only {bps.rank()}")
handle.add_done_callback(lambda ended: print("called back", ended.done()))
if bps.rank() == 0:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1)
handle.wait(200)
"""
    first, second = BareJob(sandbox, "shm", body, servers=0).workers
    output = first.expect(-signal.SIGINT)
    assert "KeyboardInterrupt" in output
    assert "called back True" in output
    assert "was interrupted" in second.expect(1)


@on_every_rank
def test_a_long_chain_of_callbacks_on_ended_exchanges_does_not_nest():
    ended, finished, left = bps.barrier_async(), threading.Event(), [2000]
    ended.wait()

    def step(_):
        left[0] -= 1
        ended.add_done_callback(step) if left[0] else finished.set()

    step(None)
    assert finished.wait(60)
