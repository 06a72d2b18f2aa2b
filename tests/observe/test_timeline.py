import itertools
import json
import signal
import sys
from collections import defaultdict

import pytest

from benchmarks import testnet
from support.bare import FOREVER, PRELUDE, BareJob
from support.jobs import require
from support.processes import BPSLAUNCH, python, wait_until
from support.tiers import TRANSPORTS


def tracks_of(path):
    """The spans by process and track, such as ("rank 0", "tensor 'a'"), checked to nest."""
    events = json.loads(path.read_bytes())
    events = events["traceEvents"] if isinstance(events, dict) else events
    names = {
        (e["pid"], e.get("tid")): e["args"].get("name") for e in events if "_name" in e["name"]
    }
    by_id, tracks = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            by_id[event["pid"], event["tid"]].append(event)
    for (pid, tid), spans in by_id.items():
        spans.sort(key=lambda span: (span["ts"], -span["dur"]))
        for first, second in itertools.pairwise(spans):
            assert second["dur"] >= 0
            assert second["ts"] >= end(first) or end(second) <= end(first)
        tracks[names[pid, None].split(" (")[0], names[pid, tid]] += spans
    return tracks


def end(span):
    return span["ts"] + span["dur"]


def steps(spans):
    return sorted({span["args"]["step"] for span in spans if span["args"]})


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_bytepss_variables_give_each_phase_of_the_chosen_steps_on_one_clock(sandbox, transport):
    require(testnet.obstacle() is None, testnet.obstacle())
    trace = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_START_STEP": 3, "BYTEPS_TRACE_END_STEP": 5}
    settings = sandbox.cluster_settings(2, 1, BYTEPS_TRANSPORT=transport, **trace)
    script = python(PRELUDE + "for _ in range(7): time.sleep(0.3); exchange()")
    sandbox.role(settings, "scheduler")
    for ahead, command, role in (
        (0, script, {"DMLC_WORKER_ID": 0}),
        (1000, script, {"DMLC_WORKER_ID": 1}),
        (5000, [BPSLAUNCH], {"DMLC_ROLE": "server"}),
    ):
        own_clock = ["unshare", "--time", "--fork", "--monotonic", ahead]
        sandbox.start([*own_clock, *command], settings | role)
    assert [process.expect(0) for process in sandbox.processes] == [""] * 4

    tracks = tracks_of(sandbox.folder / "trace/0/comm.json")
    sums = tracks["server 0", "sum of tensor 'gradient'"]
    assert steps(sums) == [3, 4, 5]
    everywhere = [span for spans in tracks.values() for span in spans if span["name"] == "sum"]
    assert sum(span["args"]["bytes"] for span in everywhere) == 3 * 4 << 20
    for rank in ("rank 0", "rank 1"):
        spans = tracks[rank, "tensor 'gradient'"]
        phases = ["tensor 'gradient'", "queue", "push", "pull"]
        # A busy machine makes some rank late.
        names = [span["name"] for span in spans if not span["name"].startswith("waiting for")]
        assert sorted(names) == sorted(phases * 3)
        whole = {span["args"]["step"]: span for span in spans if span["args"]}
        for span in sums:  # within half the time between two steps
            exchange = whole[span["args"]["step"]]
            assert exchange["ts"] - 150_000 < span["ts"] < end(exchange) + 150_000


LATE = """
def late(call):
    bps.barrier()
    time.sleep(0.25 * (bps.rank() == 1))
    call()
late(lambda: bps.push_pull(np.float32(1), "loss"))
late(exchange)
late(lambda: bps.allgather(np.ones(3), "rows"))
late(bps.should_stop)
"""


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_late_rank_is_named_and_so_is_the_public_call(sandbox, transport):
    BareJob(sandbox, transport, LATE, workers=3, HOROVOD_TIMELINE="t.json").go_on_and_succeed()
    tracks = tracks_of(sandbox.folder / "t.json")
    titles = ["tensor 'loss'", "tensor 'gradient'", "tensor 'rows'", "should_stop()"]
    assert {name for of, name in tracks if of == "rank 0" and name[:3] != "sum"} == {
        *titles,
        "barrier()",
    }
    for title in titles:
        (came,) = (span["ts"] for span in tracks["rank 1", title] if span["name"] == title)
        assert not any(span["name"].startswith("waiting") for span in tracks["rank 1", title])
        for rank in ("rank 0", "rank 2"):
            spans = {span["name"]: span for span in tracks[rank, title]}
            waiting = spans["waiting for rank 1"]
            assert waiting["ts"] < came <= end(waiting) <= spans["pull"]["ts"]


NAMES = ['"]},', "back\\slash\n", "é😀\u2028", "\x01" * 1000, "😀" * 250]
DYNAMIC = f"""
import pytest
exchange("before")
if bps.rank() == 0:
    with pytest.raises(bps.UsageError, match="timeline to '.': it is not a regular file"):
        bps.start_timeline(".")
bps.start_timeline("first.json")
for name in {NAMES!r}:
    handles = [bps.push_pull_async(np.ones(9), name) for _ in range(3)]
    [handle.wait() for handle in handles]
bps.start_timeline("a folder/second.json")
exchange("redirected")
bps.stop_timeline()
if bps.rank() == 0:
    os.rename("a folder/second.json", "second.json")
exchange("after")
"""


def test_start_and_stop_with_any_names(sandbox):
    BareJob(sandbox, "ucx", DYNAMIC).go_on_and_succeed()
    first, second = (tracks_of(sandbox.folder / name) for name in ("first.json", "second.json"))
    for rank in ("rank 0", "rank 1"):
        own = [spans for (of, name), spans in first.items() if of == rank and name[:3] != "sum"]
        assert list(map(steps, own)) == [[1, 2, 3]] * 5
        assert (rank, "tensor 'é😀\u2028'") in first
        assert (rank, "tensor 'redirected'") in second
    assert all(name.endswith("'redirected'") for _, name in second)
    assert not list((sandbox.folder / "a folder").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_the_file_is_valid_while_it_grows_and_after_a_kill(sandbox, victim):
    body = "print('training', flush=True)\nwhile True: bps.push_pull(1.0, 'small')"
    job = BareJob(sandbox, "shm", body, HOROVOD_TIMELINE="t.json").wait_until_training()
    path = sandbox.folder / "t.json"
    wait_until(lambda: path.stat().st_size > 2 << 20)
    job.workers[victim].popen.kill()
    assert [worker.wait() for worker in job.workers][victim] == -signal.SIGKILL
    assert len(tracks_of(path)["rank 0", "tensor 'small'"]) > 100


@pytest.mark.slow
def test_the_last_events_show_who_waited_for_what(sandbox):
    body = "exchange(); exchange(f'only {bps.rank()}')"
    job = BareJob(sandbox, "ucx", body, BYTEPS_TIMEOUT=2, HOROVOD_TIMELINE="t.json")
    for worker in job.workers:
        worker.expect(1)
    tracks = tracks_of(sandbox.folder / "t.json")
    for rank in range(2):
        title = f"tensor 'only {rank}'"
        names = [span["name"] for span in tracks[f"rank {rank}", title]]
        assert names[0] == f"{title} (failed)"
        assert "waiting for other ranks" in names


def test_a_timeline_that_cannot_be_had_is_explained(sandbox):
    (sandbox.folder / "file").touch()
    unwritable = sandbox.start(python(PRELUDE + FOREVER), {"HOROVOD_TIMELINE": "file/t.json"})
    assert "change HOROVOD_TIMELINE" in unwritable.expect(1)
    too_short = sandbox.start(python(PRELUDE + "exchange()"), {"BYTEPS_TRACE_ON": "on"})
    assert "the timeline is empty" in too_short.expect(0)


def test_horovods_start_timeline_needs_its_variable(sandbox):
    script = "import byteps_like.horovod._basics as hvd; hvd.init(); hvd.start_timeline('t.json')"
    assert "needs HOROVOD_TIMELINE=DYNAMIC" in sandbox.start(python(script)).expect(1)
    sandbox.start(python(script), {"HOROVOD_TIMELINE": "DYNAMIC"}).expect(0)
    assert [path.name for path in sandbox.folder.glob("[!0-9]*")] == ["t.json"]


@pytest.mark.slow
def test_the_manuals_picture_can_be_drawn(sandbox):
    sandbox.start([sys.executable, "-m", "benchmarks.timeline_picture", "t.png"]).expect(0)
    assert (sandbox.folder / "t.png").read_bytes().startswith(b"\x89PNG")
