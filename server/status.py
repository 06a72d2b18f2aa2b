"""A job's status, from its processes' latest reports. docs/monitoring.md has the fields."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from byteps_like._control.messages import report_interval
from byteps_like.server.assembly import Assembly
from byteps_like.server.participant import Participant, printable

Status = dict[str, Any]

# A smaller lag is the operating system's jitter, and makes no rank a straggler.
_LEAST_LAG = 0.002
_MISSED_REPORTS = 3


def status_of(assembly: Assembly, now: float) -> Status:
    everyone = assembly.everyone()
    silence = _MISSED_REPORTS * report_interval(len(everyone))
    heard = [each for each in everyone if each.is_present and now - each.heard_at < silence]
    open_rounds = {
        key: _wait(title, seconds, ranks)
        for each in heard
        for report in list(each.reports)[-1:]
        for key, title, seconds, ranks in report.open_rounds
    }
    behind = _seconds_behind(heard, list(open_rounds.values()))

    threads: defaultdict[object, list[Participant]] = defaultdict(list)
    for each in everyone:
        threads[each.name if each.is_server else each.rank].append(each)
    processes, servers, hosts = [], 0, Counter(e.report.host for e in everyone if e.report)
    for first, *others in threads.values():
        state = _state(first, now - first.heard_at >= silence)
        live = [first, *others] if state == "running" else []
        processes.append(
            {
                "role": "server" if first.is_server else "worker",
                "index": servers if first.is_server else first.rank,
                "host": printable(first.register.host),
                "pid": first.register.pid,
                "state": state,
                "transport": _transport(first, hosts),
                "bytes_per_second": sum(map(_rate, live)),
                "seconds_behind": None if first.is_server else behind.get(first.rank, 0.0),
                "waits_for": _oldest_wait(live, open_rounds),
                "lanes": [lane for each in enumerate(live) for lane in _lanes(*each, everyone)],
            }
        )
        servers += first.is_server

    starting = not assembly.started
    return {
        "state": "starting" if starting else "ended" if assembly.finished else "running",
        "missing": assembly.missing() if starting else "",
        "left_out": [],
        "straggler": _straggler([each for each in processes if each["role"] == "worker"]),
        "processes": processes,
        "tables": _tables([own[0] for own in threads.values() if own[0].is_present]),
    }


def _wait(title: str, seconds: float, ranks: Sequence[int]) -> Status:
    return {"tensor": title, "seconds": seconds, "ranks": list(ranks)}


def _state(participant: Participant, is_silent: bool) -> str:
    if participant.done is not None:
        return "failed" if participant.done.failure else "left"
    if participant.lost:
        return "lost"
    return "starting" if not participant.ready else "silent" if is_silent else "running"


def _transport(participant: Participant, hosts: Counter[int]) -> str:
    if participant.report is None:
        return ""
    if not participant.report.ucx_address:
        return "shm"
    return "shm+ucx" if hosts[participant.report.host] > participant.register.threads else "ucx"


def _rate(participant: Participant) -> float:
    if not participant.reports:
        return 0.0
    first, last = participant.reports[0], participant.reports[-1]
    seconds = last.time - first.time
    return (last.total_bytes - first.total_bytes) / seconds if seconds > 1e-3 else 0.0


def _lanes(engine: int, participant: Participant, everyone: Sequence[Participant]) -> list[Status]:
    """A server has an `engine` for each thread, and a worker has one for all its threads."""
    if not participant.reports:
        return []
    last = participant.reports[-1]
    kinds = [lane[:4] for lane in last.lanes]
    # A peer that has left takes its lanes off the list.
    first = next(each for each in participant.reports if [own[:4] for own in each.lanes] == kinds)
    seconds = last.time - first.time
    per_second = 1 / seconds if seconds > 1e-3 else 0.0
    numbers = defaultdict[object, Iterator[int]](itertools.count)
    return [
        {
            "number": next(numbers[peer]),
            "peer": everyone[peer].role if peer is not None and peer < len(everyone) else None,
            "interface": printable(interface),
            "thread": engine + thread,
            "is_up": is_up,
            "sent_bytes_per_second": (sent - earlier[4]) * per_second,
            "received_bytes_per_second": (received - earlier[5]) * per_second,
        }
        for (peer, interface, thread, is_up, sent, received), earlier in zip(
            last.lanes, first.lanes, strict=True
        )
    ]


def _tables(processes: Sequence[Participant]) -> list[Status]:
    """Each of a server's threads reports all of the server's rows, so one stands for it."""
    shards: defaultdict[str, list[tuple[int, int, int, str]]] = defaultdict(list)
    for each in filter(lambda each: each.reports, processes):
        for name, rows, size, evicted in each.reports[-1].tables:
            shards[printable(name)].append((size, rows, evicted, each.role))
    tables = []
    for name, own in sorted(shards.items()):
        size, rows, evicted = map(sum, zip(*(shard[:3] for shard in own), strict=True))
        most_bytes, most_rows, _, process = max(own)
        busiest = {"process": process, "rows": most_rows, "bytes": most_bytes}
        tables.append(
            {"name": name, "rows": rows, "bytes": size, "evicted": evicted, "busiest": busiest}
        )
    return tables


def _seconds_behind(heard: list[Participant], open_rounds: list[Status]) -> dict[int, float]:
    """How long after the first rank each one comes to an exchange, on average, or has yet to."""
    seconds: defaultdict[int, float] = defaultdict(float)
    rounds: Counter[int] = Counter()
    for report in (report for each in heard for report in each.reports):
        for rank, late, count in report.lateness:
            seconds[rank] += late
            rounds[rank] += count
    behind = {rank: seconds[rank] / count for rank, count in rounds.items() if count > 0}
    for wait in open_rounds:
        for rank in wait["ranks"]:
            behind[rank] = max(behind.get(rank, 0.0), wait["seconds"])
    return behind


def _oldest_wait(threads: list[Participant], open_rounds: dict[str, Status]) -> Status | None:
    """Only a tensor's home knows which ranks it lacks."""
    waits = []
    for each in filter(lambda each: each.reports, threads):
        report = each.reports[-1]
        if each.is_server:
            waits += [open_rounds[key] for key, *_ in report.open_rounds]
        for key, title, seconds in report.own_waits:
            waits.append(_wait(title, seconds, open_rounds.get(key, {}).get("ranks", [])))
    return max(waits, key=lambda wait: wait["seconds"], default=None)


def _straggler(workers: list[Status]) -> Status | None:
    if not workers:
        return None
    last = max(workers, key=lambda each: each["seconds_behind"])
    usual = statistics.median_low(each["seconds_behind"] for each in workers)
    lag = last["seconds_behind"] - usual
    return {"rank": last["index"], "seconds": lag} if lag > max(_LEAST_LAG, usual) else None
