"""Programs that are deadlocked, and programs that only look so, for test_deadlocks.py."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import multiprocessing.pool
import os
import queue
import signal
import subprocess
import threading
import time

import numpy as np

import byteps_like as bps
from support.scenarios import scenario

# Longer than a deadlock takes to be found.
SLOW = 14
# With this time-out, any other error says that the deadlock was not found in time.
IN_TIME = {"BYTEPS_TIMEOUT": 15}
REPORTING = {"BYTEPS_STALL_TIME": 4}


def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name="loader", daemon=True)
    thread.start()
    return thread


@scenario(**IN_TIME)
def different_calls(rank):
    if rank == 0:
        bps.push_pull(1.0, "loss")  # rank 0
    bps.barrier()  # rank 1


@scenario(**IN_TIME, BYTEPS_TRANSPORT="ucx")
def handles_in_another_order(rank):
    bps.push_pull_async(1.0, f"pending {rank}")
    if rank == 0:
        bps.push_pull_async(1.0, "first").wait()  # rank 0
    bps.allgather_object("second")  # rank 1


@scenario(4, **IN_TIME)
def ring_of_process_sets(rank):
    sets = [bps.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    # It waits for rank 3 until after the deadlock, and nobody waits for it.
    if rank < 3:
        bps.push_pull_async(1.0, "pending")
    if rank == 0:
        bps.push_pull(1.0, process_set=sets[0])  # rank 0
    elif rank == 1:
        bps.allgather([1.0], process_set=sets[1])  # rank 1
    elif rank == 2:
        bps.broadcast(1.0, 0, process_set=sets[2])  # rank 2
    time.sleep(18)
    bps.barrier()


@scenario(3, **IN_TIME)
def beside_a_joined_rank(rank):
    if rank == 0:
        bps.join()  # rank 0
    elif rank == 1:
        bps.push_pull(1.0, "one")  # rank 1
    bps.push_pull(1.0, "other")  # rank 2


@scenario(3, **IN_TIME)
def join_against_a_process_set(rank):
    pair = bps.add_process_set([0, 1])
    if rank != 1:
        bps.join()  # rank 0
    bps.push_pull(1.0, process_set=pair)  # rank 1


@scenario(**IN_TIME)
def joins_behind_pending_calls(rank):
    bps.push_pull_async(1.0, f"only {rank}")
    if rank == 0:
        bps.join()  # rank 0
    bps.join()  # rank 1


@scenario(**IN_TIME)
def against_an_iterator(rank):
    if rank == 0:
        bps.barrier()  # rank 0
    list(bps.even_out(range(30)))  # rank 1


@scenario(**IN_TIME)
def thousands_pending(rank):
    handles = [bps.push_pull_async(1.0, f"{rank} {i}") for i in range(3000)]
    if rank == 0:
        handles[-1].wait()  # rank 0
    handles[0].wait()  # rank 1


@scenario(**IN_TIME)
def among_idle_helpers(rank):
    def time_out(*_):
        raise TimeoutError

    processes = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pools = [processes, concurrent.futures.ThreadPoolExecutor(2)]
    assert [pool.submit(abs, -1).result() for pool in pools] == [1, 1]
    signal.signal(signal.SIGTERM, lambda *_: bps.barrier())
    signal.signal(signal.SIGALRM, time_out)
    signal.alarm(100 * rank)
    threading.Timer(100, os._exit, [1]).start()
    threading.Timer(100, lambda: os._exit(1)).start()
    batches = queue.Queue(1)
    in_thread(lambda: [batches.put(each) for each in range(9)])
    bps.should_stop()
    with processes, multiprocessing.pool.ThreadPool(2):
        if rank == 0:
            pools[1].submit(lambda: bps.push_pull(1.0, "loss")).result()  # rank 0
        bps.barrier()  # rank 1


def crossed(rank, later):
    """Rank 1 waits for "b" before it makes "a". Rank 0 waits for "a", and leaves "b" to `later`."""
    if rank == 1:
        bps.push_pull(1.0, "b")
    else:
        later(lambda *_: bps.push_pull(1.0, "b"))
    assert bps.push_pull(1.0, "a", bps.Sum) == 2


@scenario(**REPORTING)
def sleeping_thread(rank):
    def load(call):
        time.sleep(SLOW)  # asleep
        call()

    crossed(rank, lambda call: in_thread(load, call))


@scenario(**REPORTING)
def timer(rank):
    crossed(rank, lambda call: threading.Timer(SLOW, call).start())


@scenario(**REPORTING)
def thread_that_joins_a_timer(rank):
    def later(call):
        pause = threading.Timer(SLOW, lambda: None)
        pause.start()
        in_thread(lambda: call(pause.join()))

    crossed(rank, later)


@scenario(**REPORTING)
def alarm_that_ends_a_wait(rank):
    def time_out(*_):
        raise TimeoutError

    if rank == 0:
        waiting = in_thread(bps.push_pull, 1.0, "a")
        signal.signal(signal.SIGALRM, time_out)
        signal.alarm(SLOW)
        with contextlib.suppress(TimeoutError):
            threading.Event().wait()
    bps.push_pull(1.0, "b")
    bps.push_pull(1.0, "a") if rank else waiting.join()


@scenario(**REPORTING)
def timed_wait(rank):
    crossed(rank, lambda call: in_thread(lambda: call(threading.Event().wait(SLOW))))


@scenario(**REPORTING)
def wait_with_a_timeout(rank):
    handle = bps.push_pull_async(1.0, f"of {rank}")
    with contextlib.suppress(TimeoutError):
        handle.wait(SLOW)
    assert bps.push_pull(1.0, f"of {1 - rank}") == handle.wait()


@scenario(3, **REPORTING)
def callback_that_makes_the_missing_call(rank):
    """Ranks 0 and 1 wait for each other until rank 2 sets off a callback on rank 0."""
    near, far = bps.add_process_set([0, 1]), bps.add_process_set([0, 2])
    if rank == 0:
        handle = bps.barrier_async(process_set=far)
        handle.add_done_callback(lambda _: bps.push_pull(1.0, "b", process_set=near))
        bps.push_pull(1.0, "a", process_set=near)
    elif rank == 1:
        bps.push_pull(1.0, "b", process_set=near)
        bps.push_pull(1.0, "a", process_set=near)
    else:
        time.sleep(SLOW)
        bps.barrier(process_set=far)


@scenario(**IN_TIME)
def after_a_callback(rank):
    ran = threading.Event()
    if rank == 0:
        bps.barrier_async().add_done_callback(lambda _: ran.set())
    bps.push_pull(1.0, "the callback is pending")
    if rank == 0:
        ran.wait()
        bps.push_pull(1.0, "loss")  # rank 0
    bps.barrier()
    bps.barrier()  # rank 1


@scenario(**REPORTING)
def queue_with_a_busy_feeder(rank):
    def feed(items):
        os.nice(19)
        deadline = time.monotonic() + SLOW
        while time.monotonic() < deadline:
            np.sort(np.random.default_rng().random(100_000))
        items.put(None)

    def later(call):
        items = queue.SimpleQueue()
        in_thread(lambda: call(items.get()))
        in_thread(feed, items)

    crossed(rank, later)


@scenario(**REPORTING)
def event_of_another_process(rank):
    def later(call):
        forking = multiprocessing.get_context("fork")
        event = forking.Event()
        forking.Process(target=lambda: (time.sleep(SLOW), event.set())).start()
        in_thread(lambda: call(event.wait()))

    crossed(rank, later)


@scenario(**REPORTING)
def pool_with_a_task(rank):
    def later(call):
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        task = pool.submit(time.sleep, SLOW)
        in_thread(lambda: call(task.result(), pool.shutdown()))

    crossed(rank, later)


def in_library(module, source):
    """The names that `source` defines, as if an installed module of that name held it."""
    names = {"__name__": module, "time": time}
    exec(compile(source, f"/site-packages/{module}.py", "exec"), names)
    return names


@scenario(**REPORTING)
def upload_in_a_pool(rank):
    upload = in_library("mlflow", "def _upload(seconds): time.sleep(seconds)")["_upload"]
    pool = concurrent.futures.ThreadPoolExecutor(1)
    crossed(rank, lambda call: in_thread(lambda: call(pool.submit(upload, SLOW).result())))


@scenario(**REPORTING)
def upload_in_a_thread(rank):
    upload = in_library("mlflow", "def log_artifact(seconds): time.sleep(seconds)")["log_artifact"]
    crossed(rank, lambda call: in_thread(lambda: call(in_thread(upload, SLOW).join())))


@scenario(**IN_TIME)
def beside_and_inside_quiet_libraries(rank):
    def cell():
        if rank == 0:
            pool.submit(lambda: bps.push_pull(1.0, "loss")).result()  # rank 0
        bps.barrier()  # rank 1

    pool = concurrent.futures.ThreadPoolExecutor(1)
    in_thread(in_library("mlflow", "def _loop():\n  while True: time.sleep(0.1)")["_loop"])
    in_library("ipykernel", "def run(cell): cell()")["run"](cell)


@scenario(**REPORTING)
def event_loop(rank):
    def later(call):
        loop = asyncio.new_event_loop()
        loop.call_later(SLOW, call)
        in_thread(loop.run_forever)

    crossed(rank, later)


@scenario(**REPORTING)
def native_thread(rank):
    """It sleeps outside Python. The destructor of its thread-specific value makes the call."""
    libc, kept = ctypes.CDLL(None), []

    def later(call):
        key = ctypes.c_uint()

        def begin(_):
            libc.pthread_key_create(ctypes.byref(key), libc.sleep)
            libc.pthread_setspecific(key, ctypes.c_void_p(SLOW))
            libc.pthread_key_create(ctypes.byref(key), kept[1])
            libc.pthread_setspecific(key, ctypes.c_void_p(1))

        kept.extend(map(ctypes.CFUNCTYPE(None, ctypes.c_void_p), [begin, call]))
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, kept[0], None)

    crossed(rank, later)


@scenario(**REPORTING)
def alarm(rank):
    crossed(rank, lambda call: (signal.signal(signal.SIGALRM, call), signal.alarm(SLOW)))


@scenario(**REPORTING)
def signal_from_outside(rank):
    def later(call):
        signal.signal(signal.SIGUSR2, call)
        subprocess.Popen(["sh", "-c", f"sleep {SLOW}; kill -USR2 {os.getpid()}"])

    crossed(rank, later)


@scenario(**REPORTING)
def slow_handler_inside_the_wait(rank):
    def later(call):
        signal.signal(signal.SIGALRM, lambda *_: call(time.sleep(SLOW)))
        signal.alarm(1)

    crossed(rank, later)


@scenario(**REPORTING, BYTEPS_CHECK_DEADLOCKS=0)
def check_turned_off(rank):
    def later(call):
        signal.signal(signal.SIGTERM, call)
        subprocess.Popen(["sh", "-c", f"sleep {SLOW}; kill {os.getpid()}"])

    crossed(rank, later)


@scenario(**REPORTING)
def only_slow(rank):
    time.sleep(SLOW * rank)
    bps.barrier()


@scenario(**REPORTING)
def pending_but_not_awaited(rank):
    first = bps.push_pull_async(1.0, f"of {rank}")
    time.sleep(SLOW)
    assert bps.push_pull(1.0, f"of {1 - rank}") == first.wait()


@scenario(3, **REPORTING)
def chain_to_a_slow_rank(rank):
    """Ranks 0 and 1 lack each other's calls, but rank 1 waits only for rank 2."""
    near, far = bps.add_process_set([0, 1]), bps.add_process_set([1, 2])
    if rank == 1:
        pending = bps.push_pull_async(1.0, "late", process_set=near)
    time.sleep(SLOW * (rank == 2))  # asleep
    if rank > 0:
        bps.barrier(process_set=far)
    if rank < 2:
        bps.barrier(process_set=near)
        pending.wait() if rank else bps.push_pull(1.0, "late", process_set=near)


@scenario(3, **REPORTING)
def thread_that_waits_for_a_slow_rank(rank):
    """Every thread of ranks 0 and 1 is blocked, but one of them will be released."""
    far = bps.add_process_set([0, 2])
    if rank == 2:
        time.sleep(SLOW)
        bps.barrier(process_set=far)
        bps.push_pull(1.0, "b")
        bps.push_pull(0.0, "a", bps.Sum)
    else:
        crossed(rank, lambda call: in_thread(lambda: call(bps.barrier(process_set=far))))
