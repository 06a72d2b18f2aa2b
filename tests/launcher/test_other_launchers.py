"""Processes whose environment says only that they are one of several."""

import json
import os
import sys

import pytest

from byteps_like._config import launchers
from byteps_like.errors import SettingsError
from support.hosts import WHEREABOUTS, named_cluster, places, reports
from support.processes import BPSLAUNCH, python
from support.tiers import slow

SIZE = "import byteps_like as bps; bps.init(); print('size', bps.size(), flush=True)\n"


def of_pytorch(rank, port, host="localhost", size=2):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": host, "MASTER_PORT": port}


def of_tensorflow(cluster, kind, index=0):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


def outputs_of(processes):
    return "".join(each.expect(0) for each in processes)


def test_rank_and_world_size_make_one_job_with_a_notice_and_children_stay_alone(sandbox):
    script = SIZE + "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    port = sandbox.free_port()
    ranks = [sandbox.start([*python(script), SIZE], of_pytorch(rank, port)) for rank in (0, 1)]
    for rank, each in enumerate(ranks):
        notice, size, of_child, its_size = each.expect(0).splitlines()
        assert f"rank {rank} of 2; to run it alone, set DMLC_NUM_WORKER=1" in notice
        assert "runs alone, since its parent has the rank" in of_child
        assert (size, its_size) == ("size 2", "size 1")
    alone = sandbox.start(python(SIZE), of_pytorch(1, port) | {"DMLC_NUM_WORKER": 1})
    assert alone.expect(0) == "size 1\n"


@pytest.mark.slow
def test_gloo_keeps_its_port_beside_the_job(sandbox):
    script = SIZE + "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()\n"
    script += "assert bps.push_pull(d.get_rank(), op=bps.Sum) == 1; d.destroy_process_group()"
    port = sandbox.free_port()
    outputs_of([sandbox.start(python(script), of_pytorch(rank, port)) for rank in (0, 1)])


@pytest.mark.slow
def test_rank_and_world_size_across_hosts(sandbox):
    with named_cluster(sandbox.folder, 2) as cluster:
        ranks = [
            sandbox.start(cluster.on(rank // 2, WHEREABOUTS), of_pytorch(rank, 29500, "node0", 3))
            for rank in range(3)
        ]
        assert places(outputs_of(ranks)) == ["node0 0/2", "node0 1/2", "node1 0/1"]


@pytest.mark.slow
def test_tf_config_makes_one_job_whose_ps_tasks_are_servers(sandbox):
    tasks = {"worker": ["node0:2222"], "chief": ["node1:2222"], "ps": ["node2:2222", "node3:2222"]}
    with named_cluster(sandbox.folder, 4) as cluster:
        processes = [
            sandbox.start(cluster.on(host, command), of_tensorflow(tasks, *task))
            for host, command, task in [
                (0, WHEREABOUTS, ["worker"]),
                (1, WHEREABOUTS, ["chief"]),
                (2, WHEREABOUTS, ["ps", 0]),
                (3, [BPSLAUNCH], ["ps", 1]),
            ]
        ]
        evaluator = sandbox.start(cluster.on(0, python(SIZE)), of_tensorflow(tasks, "evaluator"))
        assert places(outputs_of(processes)) == ["node1 0/1", "node0 0/1"]
        assert evaluator.expect(0) == "size 1\n"
        assert min(map(cluster.bytes_sent, (2, 3))) > 1 << 20


def test_tf_config_on_one_host(sandbox):
    tasks = {"worker": [f"localhost:{sandbox.free_port()}" for _ in range(2)]}
    ranks = [sandbox.start(WHEREABOUTS, of_tensorflow(tasks, "worker", each)) for each in (1, 0)]
    assert [reports(each.expect(0))[0]["rank"] for each in ranks] == [1, 0]


@pytest.mark.parametrize("prefix", ["HOROVOD", slow("PMI")])
def test_a_rank_without_an_address_gets_an_error_whose_remedy_works(sandbox, prefix):
    ranks = [{f"{prefix}_RANK": rank, f"{prefix}_SIZE": 2} for rank in (0, 1)]
    assert "do not say where rank 0 is" in sandbox.start(python(SIZE), ranks[1]).expect(1)
    root = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": sandbox.free_port()}
    assert (
        outputs_of([sandbox.start(python(SIZE), each | root) for each in ranks]) == "size 2\n" * 2
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost"},
        slow(of_pytorch(1, 29500) | {"BYTEPS_LOCAL_RANK": 0}),
        slow(of_tensorflow({"worker": ["a:1", "b:1"]}, "Worker")),
        slow(of_tensorflow({"worker": ["a:1"], "ps": ["b:1"]}, "ps") | {"DMLC_NUM_SERVER": 0}),
    ],
)
def test_one_of_several_never_runs_alone_in_silence(sandbox, variables):
    notice, size = sandbox.start(python(SIZE), variables).expect(0).splitlines()
    assert ("this process runs alone, although" in notice, size) == (True, "size 1")
    assert sandbox.start(python(SIZE), variables | {"DMLC_NUM_WORKER": 1}).expect(0) == "size 1\n"


def test_an_elastic_setting_under_such_a_launcher_is_named(sandbox):
    refused = sandbox.start(python(SIZE), of_pytorch(1, 29500) | {"BYTEPS_MIN_WORKERS": 1})
    assert "or unset BYTEPS_MIN_WORKERS" in refused.expect(1)


def test_bpslaunch_refuses_to_start_a_job_in_each_task(sandbox):
    refused = sandbox.launch("-np", 2, "true", env=of_pytorch(1, 29500))
    assert "this is task 1 of 2 of another launcher" in refused.expect(2)
    sandbox.launch("-np", 2, "true", env=of_pytorch(1, 29500) | {"DMLC_NUM_WORKER": 1}).expect(0)


SRUN = {
    **{"SLURM_STEP_ID": "0", "SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "a[1-2]"},
    **{"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1"},
    **{"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURMD_NODENAME": "a1"},
}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "3"}, None),
        ({"WORLD_SIZE": "4"}, None),
        (of_pytorch("-1", "1", size="2"), None),
        (of_pytorch("0", "1", size="1"), None),
        (of_pytorch(" 1 ", "1", size="2\r"), ("1", "2")),
        ({"PET_NODE_RANK": "2", "PET_NNODES": "3", "PET_MASTER_ADDR": "a"}, ("2", "3")),
        ({"TF_CONFIG": "{}"}, None),
        (of_tensorflow({"chief": ["a:1"]}, "chief"), None),
        (of_tensorflow({"master": ["a:1"], "worker": {"3": "b:1"}}, "worker", "3"), ("1", "2")),
        (of_tensorflow({"worker": ["a:1"], "ps": ["b:1"]}, "ps") | {"DMLC_NUM_SERVER": "0"}, None),
        (SRUN | of_pytorch("0", "1", size="2"), ("1", "2")),
        (SRUN | of_pytorch("5", "1", size="8"), ("5", "8")),
        (of_pytorch("2", "1", size="2"), "no place in a job"),
        ({"PMI_RANK": "1"}, "PMI_SIZE is not set"),
        ({"TF_CONFIG": "{'cluster': 1}"}, "TF_CONFIG cannot be read"),
        (of_tensorflow({"worker": ["a:1"]}, "worker", 1), "has no worker 1"),
    ],
)
def test_what_the_variables_mean(variables, expected):
    if isinstance(expected, str):
        with pytest.raises(SettingsError, match=f"{expected}.*DMLC_NUM_WORKER=1"):
            launchers.current(variables)
    else:
        launch = launchers.current(variables)
        assert (launch and (launch.rank, launch.size)) == expected


@pytest.mark.slow
def test_under_srun_rank_0_need_not_be_on_the_first_host(sandbox):
    with named_cluster(sandbox.folder, 2) as cluster:
        tasks = [
            sandbox.start(
                cluster.on(host, WHEREABOUTS),
                SRUN
                | {"SLURM_STEP_NODELIST": "node[0-1]", "SLURMD_NODENAME": f"node{host}"}
                | {"SLURM_NODEID": host, "SLURM_PROCID": 1 - host},
            )
            for host in (0, 1)
        ]
        assert places(outputs_of(tasks)) == ["node1 0/1", "node0 0/1"]


@pytest.mark.parametrize("is_bound", [True, slow(False)])
def test_a_rank_that_mpirun_has_bound_to_one_core_gets_a_notice(sandbox, is_bound):
    place = {"RANK": 0, "SIZE": 1, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}
    binding = ["taskset", "-c", min(os.sched_getaffinity(0))] * is_bound
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
    output = sandbox.start([*binding, sys.executable, "-c", SIZE], variables).expect(0)
    assert ("--bind-to none" in output) == is_bound
