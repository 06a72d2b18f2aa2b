"""What the scheduler tells a job that has come together. Participants are given by index."""

import secrets
from collections.abc import Collection, Sequence

from byteps_like._config.environment import read_settings
from byteps_like._control.messages import Plan, Register, Roster
from byteps_like._control.shares import fill_in_speeds, group_nodes, shard_weights
from byteps_like.server import subnets
from byteps_like.server.participant import Participant


def rosters(
    everyone: Sequence[Participant], generation: int, agreed: dict[str, str], dead: Collection[str]
) -> list[Roster]:
    """Makes each participant's Roster, and gives the servers their numbers."""
    workers = [each for each in everyone if not each.is_server]
    numbers: dict[str, int] = {}
    for server in everyone[len(workers) :]:
        server.server_number = numbers.setdefault(server.name, len(numbers))
    common = (
        len(workers),
        generation,
        secrets.token_bytes(16),
        [each.label for each in everyone],
        [each.register.shm_address for each in everyone],
        agreed,
        list(zip(_machines(workers), (each.settings.local_rank for each in workers), strict=True)),
    )
    directions = subnets.directions([each.register for each in everyone], dead)
    obstacle = _rdma_obstacle(everyone, agreed)
    leaving = [index for index, each in enumerate(everyone) if each.is_leaving]
    return [
        Roster(index, *common, towards, obstacle, further, leaving)
        for index, (towards, *further) in enumerate(directions)
    ]


def plan(everyone: Sequence[Participant], agreed: dict[str, str], dead: Collection[str]) -> Plan:
    reports = [each.report for each in everyone if each.report is not None]
    workers = [each for each in everyone if not each.is_server]
    hosts = [report.host for report in reports]
    speeds = fill_in_speeds([report.link_speed for report in reports])
    # A server's threads share one link, even where each counts as a host of its own.
    machines, first_host = list(hosts), dict[str, int]()
    for index in range(len(workers), len(hosts)):
        machines[index] = first_host.setdefault(everyone[index].name, hosts[index])
    nodes = group_nodes(hosts, _machines(workers))
    own = [each.settings for each in workers]
    return Plan(
        hosts,
        [report.ucx_address for report in reports],
        nodes,
        shard_weights(machines, nodes, speeds),
        speeds,
        machines,
        init_digests=[report.init_digest for report in reports[: len(workers)]],
        claimed_ranks=[each.rank if each.global_rank is None else each.global_rank for each in own],
        rdma=not _rdma_obstacle(everyone, agreed),
        networks=len(subnets.directions([each.register for each in everyone], dead)[0]),
        gpu_views=[report.gpu_view for report in reports[: len(workers)]],
    )


def _machines(workers: Sequence[Participant]) -> list[int]:
    if all("DMLC_WORKER_ID" in each.settings.given for each in workers):
        return [each.settings.worker_id for each in workers]
    if all(each.settings.stated_size is None for each in workers):
        return [0] * len(workers)
    numbers: dict[object, int] = {}
    return [numbers.setdefault(subnets.host_of(each.register), len(numbers)) for each in workers]


def uses_rdma(registers: Sequence[Register], agreed: dict[str, str]) -> bool:
    is_able = not any(each.rdma_obstacle for each in registers)
    return is_able and read_settings(agreed).rdma is not False


def _rdma_obstacle(everyone: Sequence[Participant], agreed: dict[str, str]) -> str:
    if uses_rdma([each.register for each in everyone], agreed):
        return ""
    if read_settings(agreed).rdma is False:
        return "DMLC_ENABLE_RDMA is off"
    unable = next(each for each in everyone if each.register.rdma_obstacle)
    return f"{unable.label} cannot use it: {unable.register.rdma_obstacle[:500]}"
