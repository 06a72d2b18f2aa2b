"""`bpsctl status`: asks a job's scheduler, and prints its answer."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator

from byteps_like._config.environment import read_settings
from byteps_like._control.client import ControlClient
from byteps_like._control.messages import Answer, Question
from byteps_like._network.ports import tcp_endpoint
from byteps_like.errors import JobError, PeerLostError, UsageError
from byteps_like.server.local_status import local_jobs, read_local_status
from byteps_like.server.status import Status

_COLUMNS = ("process", "host", "pid", "state", "transport", "MB/s", "behind", "waits for")
_LANE_COLUMNS = ("process", "peer", "lane", "interface", "thread", "MB/s sent", "MB/s received")
_TABLE_COLUMNS = ("table", "rows", "MB", "evicted", "busiest shard")
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_WATCH_INTERVAL = 1.0


def show_status(
    scheduler: tuple[str, int] | None, pid: int | None, watch: bool, as_json: bool, lanes: bool
) -> None:
    with _source(scheduler, pid) as ask, contextlib.suppress(BrokenPipeError):
        status = ask()
        while True:
            clear = _CLEAR_SCREEN if watch and not as_json and sys.stdout.isatty() else ""
            text = json.dumps(status) if as_json else describe(status, lanes)
            print(clear + text, flush=True)
            if not watch:
                return
            time.sleep(_WATCH_INTERVAL)
            try:
                status = ask()
            except PeerLostError:
                print("bpsctl: the job's scheduler has gone", file=sys.stderr)
                return


def describe(status: Status, with_lanes: bool = False) -> str:
    lines = _table([_COLUMNS, *map(_row, status["processes"])])
    straggler = status["straggler"]
    if status["state"] == "starting":
        lines.append(f"The job is starting, and waits for {status['missing']}.")
    elif status["state"] == "ended":
        lines.append("Every rank has shut down.")
    elif straggler is None:
        lines.append("No rank is a straggler.")
    else:
        lag = _duration(straggler["seconds"])
        lines.append(f"Rank {straggler['rank']} is the straggler, by {lag}.")
    lines += [f"The {reason}." for reason in status.get("left_out", ())]
    if tables := status.get("tables"):  # an older job's scheduler has none
        lines += ["", *_table([_TABLE_COLUMNS, *map(_table_row, tables)])]
    if with_lanes:
        rows = [_lane_row(each, lane) for each in status["processes"] for lane in each["lanes"]]
        lines += ["", *(_table([_LANE_COLUMNS, *rows]) if rows else ["No lane has reported."])]
    return "\n".join(lines)


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _name(process: Status) -> str:
    return f"{'rank' if process['role'] == 'worker' else 'server'} {process['index']}"


def _lane_row(process: Status, lane: Status) -> tuple[str, ...]:
    sent, received = (lane[f"{way}_bytes_per_second"] / 1e6 for way in ("sent", "received"))
    return (
        _name(process),
        lane["peer"] or "several",
        str(lane["number"]),
        lane["interface"],
        str(lane["thread"]),
        f"{sent:.1f}" if lane["is_up"] else "down",
        f"{received:.1f}",
    )


def _table_row(table: Status) -> tuple[str, ...]:
    busiest = table["busiest"]
    return (
        table["name"],
        f"{table['rows']:,}",
        f"{table['bytes'] / 1e6:.1f}",
        f"{table['evicted']:,}",
        f"{busiest['process']}, with {busiest['bytes'] / 1e6:.1f} MB",
    )


def _row(process: Status) -> tuple[str, ...]:
    wait, behind = process["waits_for"], process["seconds_behind"]
    waits_for = ""
    if wait is not None:
        ranks = ", ".join(map(str, wait["ranks"]))
        whom = f" from rank{'s' * (len(wait['ranks']) > 1)} {ranks}" if ranks else ""
        waits_for = f"{wait['tensor']}{whom}, for {_duration(wait['seconds'])}"
    return (
        _name(process),
        process["host"],
        str(process["pid"]),
        process["state"],
        process["transport"],
        f"{process['bytes_per_second'] / 1e6:.1f}",
        "" if behind is None else _duration(behind),
        waits_for,
    )


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


@contextlib.contextmanager
def _source(scheduler: tuple[str, int] | None, pid: int | None) -> Iterator[Callable[[], Status]]:
    if scheduler is None:
        name = _local_job(pid)
        yield lambda: read_local_status(name)
        return
    own = {"BYTEPS_SECRET": os.environ.get("BYTEPS_SECRET", ""), "BYTEPS_START_TIMEOUT": "10"}
    with contextlib.closing(ControlClient(tcp_endpoint(*scheduler), read_settings(own))) as control:
        yield lambda: dict(json.loads(control.ask(Question(), Answer).status))


def _local_job(pid: int | None) -> str:
    jobs = local_jobs()
    chosen = [name for name, own in jobs.items() if pid in (None, own)]
    if len(chosen) == 1:
        return chosen[0]
    if jobs:
        listed = ", ".join(map(str, sorted(jobs.values())))
        raise UsageError(f"choose one of your jobs on this host with --pid: {listed}")
    raise JobError(
        "none of your jobs has its scheduler on this host; for one elsewhere, give --scheduler"
    )
