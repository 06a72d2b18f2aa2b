"""The tree and the shares: which workers sum together, and who sums how much."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

_TOTAL_WEIGHT = 1 << 24
# A much slower link adds little, but would hold up everyone if it fell behind, so it gets slack.
_SLOW_LINK_USE = 0.8


def group_nodes(hosts: Sequence[int], worker_ids: Sequence[int]) -> list[list[int]]:
    """The ranks of each node. `hosts` is by index, ranks then servers; `worker_ids` by rank."""
    nodes: dict[tuple[int, int], list[int]] = {}
    for rank, worker_id in enumerate(worker_ids):
        nodes.setdefault((hosts[rank], worker_id), []).append(rank)
    if len(nodes) == 1 and len(hosts) == len(worker_ids):
        # With nobody outside the node, one level is enough.
        return [[rank] for rank in range(len(worker_ids))]
    return list(nodes.values())


def fill_in_speeds(speeds: Sequence[float]) -> list[float]:
    """A host that does not know its link's speed is taken to be like most others."""
    known = [speed for speed in speeds if speed > 0]
    return [speed if speed > 0 else statistics.median_low(known or [0.0]) for speed in speeds]


def shard_weights(
    hosts: Sequence[int], nodes: Sequence[Sequence[int]], speeds: Sequence[float]
) -> list[int]:
    """Each index's share of the bytes. Servers on a node's host take that node's share."""
    servers = range(sum(map(len, nodes)), len(hosts))
    servers_on = Counter(hosts[server] for server in servers)
    node_hosts = [hosts[node[0]] for node in nodes]
    spares = {
        hosts[server]: speeds[server] or 1 for server in servers if hosts[server] not in node_hosts
    }

    parts = [0.0] * len(hosts)
    if len(nodes) == 1:
        holders = servers or range(len(hosts))
        parts[holders.start :] = [speeds[index] or 1 for index in holders]
    else:
        of_nodes, of_spares = _balance(
            [speeds[node[0]] or 1 for node in nodes], list(spares.values())
        )
        of_host = defaultdict(float, zip(spares, of_spares, strict=True))
        for node, host, share in zip(nodes, node_hosts, of_nodes, strict=True):
            of_host[host] += share
            for rank in node:
                parts[rank] = 0 if host in servers_on else share / len(node)
        for server in servers:
            parts[server] = of_host[hosts[server]] / servers_on[hosts[server]]
    return as_weights(parts)


def as_weights(parts: Sequence[float]) -> list[int]:
    total = sum(parts)
    return [round(part / total * _TOTAL_WEIGHT) for part in parts]


def _balance(nodes: list[float], spares: list[float]) -> tuple[list[float], list[float]]:
    """The shares with which the busiest link is done soonest, given each link's speed.

    For each byte of gradient, a spare machine with share d moves n·d bytes each way, and a node
    with share c moves 1 + (n - 2)·c. With equal links and k < n spare machines, that gives a spare
    machine 2(n - 1) parts and a node n - k. From k = n on, the nodes take none.
    """
    n, slowest = len(nodes), min(nodes)
    spares = [speed * (_SLOW_LINK_USE if speed < slowest / 2 else 1) for speed in spares]

    def of_spares(time: float) -> list[float]:
        return [time * speed / n for speed in spares]

    def of_nodes(time: float) -> list[float]:
        return [max(time * speed - 1, 0) / (n - 2) for speed in nodes]

    low, high = 1 / slowest, 2 / slowest  # every node sends its gradient; a ring needs under twice
    left = 1 - sum(of_spares(low))
    if left <= 1e-9 or n == 2:
        return [max(left, 0) / n] * n, of_spares(low)
    for _ in range(50):
        middle = (low + high) / 2
        fits = sum(of_nodes(middle)) + sum(of_spares(middle)) >= 1
        low, high = (low, middle) if fits else (middle, high)
    return of_nodes(high), of_spares(high)
