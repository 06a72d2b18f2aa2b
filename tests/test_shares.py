import pytest

from byteps_like.server.shares import group_nodes, shard_weights


def shares(hosts, worker_ids):
    weights = shard_weights(hosts, group_nodes(hosts, worker_ids))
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
