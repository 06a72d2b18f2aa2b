"""The tree and the shares: which workers sum together, and who sums how much."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

_TOTAL_WEIGHT = 1 << 24


def group_nodes(hosts: Sequence[int], worker_ids: Sequence[int]) -> list[list[int]]:
    """The ranks of each node. `hosts` is by index, ranks then servers; `worker_ids` by rank."""
    nodes: dict[tuple[int, int], list[int]] = {}
    for rank, worker_id in enumerate(worker_ids):
        nodes.setdefault((hosts[rank], worker_id), []).append(rank)
    if len(nodes) == 1 and len(hosts) == len(worker_ids):
        # With nobody outside the node, one level is enough.
        return [[rank] for rank in range(len(worker_ids))]
    return list(nodes.values())


def shard_weights(hosts: Sequence[int], nodes: Sequence[Sequence[int]]) -> list[int]:
    """Each process's share of the bytes, such that all links take equally long.

    With n nodes and k < n spare machines, a spare machine takes 2(n - 1) parts and a node n - k.
    From k = n on the nodes take none. Servers on a node's host take that node's parts.
    """
    servers = range(sum(map(len, nodes)), len(hosts))
    servers_on = Counter(hosts[server] for server in servers)
    nodes_on = Counter(hosts[node[0]] for node in nodes)
    n, k = len(nodes), len(servers_on.keys() - nodes_on.keys())
    per_node = max(n - k, 0)

    parts = [Fraction(0)] * len(hosts)
    for server in servers:
        host = hosts[server]
        of_host = per_node * nodes_on[host] if host in nodes_on else 2 * (n - 1)
        parts[server] = Fraction(1) if n == 1 else Fraction(of_host, servers_on[host])
    for node in nodes:
        if hosts[node[0]] not in servers_on:
            for rank in node:
                parts[rank] = Fraction(per_node, len(node))
    total = sum(parts)
    return [round(part / total * _TOTAL_WEIGHT) for part in parts]
