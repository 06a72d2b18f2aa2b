"""What the servers promise in asynchronous mode. The ops are made as the TensorFlow ones are."""

import signal

import pytest

from support.bare import PRELUDE, BareJob
from support.processes import python
from support.tiers import TRANSPORTS, slow

ASYNC = {"BYTEPS_ENABLE_ASYNC": 1}
# Each rank counts its updates in a column of its own, in every one of many pieces. Pieces are
# answered at different times, so rows have 32 bytes, and none lies in two of them.
COUNTING = """
from byteps_like._core.arrays import begin
from byteps_like._native import Collective, Request
rank, size, steps = bps.rank(), bps.size(), 0
own = np.zeros((37_500, 4), np.int64)
own[:, rank] = 1
def call(collective, array):
    return begin(Request(collective), "counts", array).wait()[:, :size]
def step():
    global steps
    counts, steps = call(Collective.UPDATE, own), steps + 1
    assert (counts[:, rank] == steps).all(), "an update was lost or repeated"
    return counts
def settle():
    return call(Collective.SETTLE, 0 * own)
call(Collective.SEED, 0 * own + 1000 * rank)
"""


@pytest.fixture(params=TRANSPORTS)
def start(request, sandbox):
    def job(body, workers=3, **more):
        return BareJob(sandbox, request.param, COUNTING + body, workers, 2, **ASYNC, **more)

    return job


@pytest.mark.slow
def test_under_contention_every_update_counts_once(start):
    body = """
for _ in range(40 * (rank + 1)): step()
if rank == 0: sys.exit()  # the others do not need it
assert (settle() == [40, 80, 120]).all()
"""
    start(body).go_on_and_succeed()


@pytest.mark.parametrize("lead", [slow(0), 2])
def test_the_lead_is_bounded_but_uneven_ranks_still_end(start, lead):
    body = f"""
leads = set()
for _ in range(15):
    time.sleep(0.05 * (rank == 2))
    leads.update(np.ptp(step(), axis=1).tolist())
assert max(leads) <= {lead} and (rank == 2 or {lead} in leads), leads
bps.barrier()
for _ in range(5 * rank): step()
bps.barrier()  # a rank that waits here holds nobody back
for _ in range(5 * rank): step()
bps.join()  # nor here
for _ in range(5 * rank): step()
assert (settle() == [15, 30, 45]).all()  # nor here
"""
    start(body, BYTEPS_MAX_STALENESS=lead).go_on_and_succeed()


@pytest.mark.slow
def test_a_rank_that_waits_elsewhere_holds_nobody_back(sandbox):
    body = """
pair = bps.add_process_set([1, 2])
def among_two(collective):
    call = Request(collective, process_set=pair.process_set_id)
    return begin(call, "theirs", np.ones(3, np.int64)).wait()
for _ in range(5 * rank): among_two(Collective.UPDATE)
bps.barrier()  # in another set
for _ in range(5 * rank): begin(Request(Collective.UPDATE), "other", own).wait()
settle()  # for another tensor
for turn in range(20):  # two tensors and a sum at once, in different orders
    kinds = [(Collective.UPDATE, "a"), (Collective.ALLREDUCE, "b"), (Collective.UPDATE, "c")]
    handles = [begin(Request(k), name, own, None, False) for k, name in kinds[:: 1 - rank % 2 * 2]]
    for handle in handles: handle.wait()
"""
    BareJob(sandbox, "shm", COUNTING + body, 3, **ASYNC, BYTEPS_MAX_STALENESS=0).go_on_and_succeed()


@pytest.mark.parametrize("fault", [signal.SIGKILL, slow(signal.SIGSTOP), slow(signal.SIGINT)])
def test_the_others_go_on_when_the_root_fails(start, sandbox, fault):
    body = """
step(); print("training", flush=True)
while rank == 0: step(); print("acknowledged", steps, flush=True)
while not os.path.exists("go"): step()
for _ in range(20): step()
for _ in range(2):
    try: exchange()
    except bps.PeerLostError as error: print("synchronous:", error)
final = settle()
assert (final[:, rank] == steps).all()
print("root's", final[:, 0].min(), final[:, 0].max())
"""
    job = start(body, BYTEPS_MAX_STALENESS=3, BYTEPS_HEARTBEAT_TIMEOUT=4).wait_until_training()
    root, *others = job.workers
    root.wait_for_output("acknowledged 10\n")
    root.popen.send_signal(fault)
    (sandbox.folder / "go").touch()
    outputs = [worker.expect(0) for worker in others]
    root.popen.send_signal(signal.SIGCONT)
    assert root.wait() != 0
    acknowledged = int(root.output.rpartition("acknowledged ")[2].split()[0])
    for output in outputs:
        failures = [line for line in output.splitlines() if line.startswith("synchronous:")]
        assert ["rank 0 (pid" in line for line in failures] == [True, True], output
        least, most = map(int, output.rpartition("root's ")[2].split())
        # One more may have been answered but not yet printed, and one more been on its way.
        assert acknowledged <= least <= most <= acknowledged + 2
    said = "".join(server.expect(0) for server in job.servers)
    assert "rank 0 is out of the job" in said or fault == signal.SIGINT  # it may leave in order


@pytest.mark.slow
def test_an_exchange_in_flight_fails_with_its_rank_and_spoils_nothing(sandbox):
    """The frozen rank holds pieces to sum, and would write them once it wakes."""
    body = """
step(); bps.barrier(); print("training", flush=True)
try:
    while True: exchange()
except bps.PeerLostError as error: print("failed:", error, flush=True)
if rank == 0: sys.exit(3)
results = [step() for _ in range(20)]
copies = [each.copy() for each in results]
print("stepped", flush=True); wait_for_file()
assert all(map(np.array_equal, results, copies))
"""
    settings = sandbox.cluster_settings(1, 1, BYTEPS_LOCAL_SIZE=3, BYTEPS_FORCE_DISTRIBUTED=1)
    settings |= ASYNC | {"BYTEPS_HEARTBEAT_TIMEOUT": 4}
    sandbox.role(settings, "scheduler"), sandbox.role(settings, "server")
    command = python(PRELUDE + COUNTING + body)
    root, *others = [sandbox.start(command, settings | {"BYTEPS_LOCAL_RANK": r}) for r in range(3)]
    root.wait_for_output("training")
    root.popen.send_signal(signal.SIGSTOP)
    for worker in others:
        worker.wait_for_output("stepped")
        assert "lost rank 0" in worker.output
    root.popen.send_signal(signal.SIGCONT)
    assert "lost rank 0" in root.expect(3)
    (sandbox.folder / "go").touch()
    for worker in others:
        worker.expect(0)


@pytest.mark.slow
def test_a_servers_death_ends_the_job(start):
    job = start("step(); print('training', flush=True)\nwhile True: step()", 2)
    job.wait_until_training()
    job.servers[1].popen.kill()
    for worker in job.workers:
        assert "PeerLostError: tensor 'counts' failed: lost server" in worker.expect(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "awaited"),
    [
        ("if rank == 0: settle()", "to settle its weights too"),
        ("while rank == 0: step()", "to catch up"),
        (
            "if rank: begin(Request(Collective.SEED), 'other', own).wait()",
            "to give its initial value",
        ),
    ],
)
def test_no_wait_is_unbounded(sandbox, body, awaited):
    more = {"BYTEPS_TIMEOUT": 2, "BYTEPS_MAX_STALENESS": 1}
    job = BareJob(sandbox, "shm", f"{COUNTING}{body}\nwait_for_file()", **ASYNC, **more)
    waiter = int("initial" in awaited)
    output = job.workers[waiter].expect(1)
    assert f"waited 2 s for rank {1 - waiter} (pid" in output
    assert awaited in output


@pytest.mark.parametrize(("fault", "code"), [("SIGKILL", 137), slow("SIGSTOP", 1)])
def test_the_launcher_adds_a_server_and_lets_the_others_finish(sandbox, fault, code):
    body = f"""
step(); bps.barrier(); time.sleep(0.5)
if rank == 1: os.kill(os.getpid(), __import__("signal").{fault})
print("ended with", settle()[0].tolist())
"""
    env = ASYNC | {"BYTEPS_HEARTBEAT_TIMEOUT": 4}
    output = sandbox.launch("-np", 4, *python(PRELUDE + COUNTING + body), env=env).expect(code)
    assert output.count("ended with [1, 1, 1, 1]") == 3
    assert "bpslaunch: rank 1 (pid" in output
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_it_needs_several_workers_and_a_server(sandbox):
    alone, launched = (
        sandbox.start(python(PRELUDE), ASYNC),
        sandbox.launch("-np", 1, "true", env=ASYNC),
    )
    settings = sandbox.cluster_settings(2, 0, DMLC_WORKER_ID=0, **ASYNC)
    assert "needs a server" in sandbox.start(python(PRELUDE), settings).expect(1)
    assert "needs more than one worker" in alone.expect(1)
    assert "needs more than one worker" in launched.expect(2)
