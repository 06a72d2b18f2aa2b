import numpy as np
import pytest
from scipy.optimize import linprog

from byteps_like._control.shares import fill_in_speeds, group_nodes, shard_weights


def shares(hosts, worker_ids, speeds=None):
    speeds = fill_in_speeds(speeds or [0] * len(hosts))
    weights = shard_weights(hosts, group_nodes(hosts, worker_ids), speeds)
    return [weight / sum(weights) for weight in weights]


@pytest.mark.parametrize(("n", "k"), [(2, 0), (2, 1), (4, 0), (4, 2), (4, 4), (32, 16), (8, 20)])
def test_the_busiest_link_carries_the_optimum(n, k):
    share = shares(range(n + k), range(n))
    loads = [1 + (n - 2) * own for own in share[:n]] + [n * own for own in share[n:]]
    optimum = 2 * n * (n - 1) / (n * n + k * n - 2 * k) if k <= n else 1
    assert max(loads) == pytest.approx(optimum, rel=1e-4)


def test_a_server_on_a_workers_host_takes_that_hosts_share():
    # Three nodes; a server beside the first, and two that share one spare machine.
    assert shares([0, 1, 2, 0, 4, 4], range(3)) == pytest.approx([0, 0.2, 0.2, 0.2, 0.2, 0.2])


def test_a_nodes_workers_divide_its_share():
    assert shares([0, 0, 2, 2, 4], [0, 0, 1, 1]) == pytest.approx([1 / 8] * 4 + [1 / 2])


def test_one_nodes_servers_share_equally_wherever_they_are():
    assert shares([0, 0, 0, 3], [0, 0]) == [0, 0, 0.5, 0.5]


def test_a_node_shares_both_a_host_and_a_worker_id():
    assert group_nodes([0, 0, 0, 3], [0, 0, 1, 1]) == [[0, 1], [2], [3]]


@pytest.mark.parametrize(
    "speeds",
    [[10, 10, 10, 10, 10, 25], [10, 25, 25, 25, 6], [25, 25, 100, 100], [40, 40, 40, 40, 100]],
)
def test_unequal_links_get_the_shares_that_a_linear_program_finds(speeds):
    n = 4
    share = np.array(shares(range(len(speeds)), range(n), speeds))
    is_node = np.arange(len(speeds)) < n
    fixed, slope = is_node / speeds, np.where(is_node, n - 2, n) / speeds
    best = linprog(
        c=[0] * len(speeds) + [1],
        A_ub=np.column_stack([np.diag(slope), -np.ones(len(speeds))]),
        b_ub=-fixed,
        A_eq=[[1] * len(speeds) + [0]],
        b_eq=[1],
    )
    assert max(fixed + slope * share) == pytest.approx(best.fun, rel=1e-4)


def test_a_very_slow_spare_helps_a_little_and_is_never_the_bottleneck():
    with_slow = shares(range(8), range(4), [10] * 7 + [1])
    assert 0 < with_slow[7] < with_slow[6] / 10
    assert with_slow[6] < shares(range(7), range(4))[6]


def test_a_host_of_unknown_speed_counts_as_a_usual_one():
    assert shares(range(5), range(4), [10, 10, 0, 10, 0]) == shares(range(5), range(4))
