"""Has the shards write the parts of a save, each from its own memory and all at once.

A rank makes a *staging folder* inside the save, with a random name. A shard that sees this folder
shares the rank's file system. It writes each part there, and then moves it up into the save. So
once the rank has removed the folder, a late shard can change nothing.
"""

import contextlib
import functools
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from byteps_like import _native
from byteps_like._core import job as _job
from byteps_like._core.tables import save_format
from byteps_like._core.tables.client import Client
from byteps_like._core.tables.definitions import Definition
from byteps_like._core.tables.records import Contents
from byteps_like._core.tables.save_format import Part
from byteps_like._log import logger
from byteps_like._native import TableAction

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2
_PATIENCE = 0.25  # of the job's time-out


class _Order(msgspec.Struct):
    staging: bytes  # a path, which need not be UTF-8
    table: str
    definition: Definition
    part: Part


def ask_to_write(client: Client, folder: Path, parts: Sequence[tuple[int, Part]]) -> None:
    """Each part comes with its shard. The caller must write those that are missing afterwards."""
    request = client.request(TableAction.SAVE)
    with _staging_in(folder) as staging:
        order = functools.partial(_Order, os.fsencode(staging), client.name, client.definition)
        orders = [
            (shard, np.frombuffer(msgspec.msgpack.encode(order(part)), np.uint8))
            for shard, part in parts
        ]
        client.finish(client.begin(request, orders))
        _wait_for(client, {shard for shard, _ in parts})


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[Path]:
    (staging := folder.absolute() / f".{secrets.token_hex(8)}").mkdir()
    try:
        yield staging
    finally:
        # It loses its name first, since a shard could put another file in while it is emptied.
        shutil.rmtree(staging.rename(f"{staging}-ended"), ignore_errors=True)


def _wait_for(client: Client, shards: set[int]) -> None:
    """It gives up on a shard well before the ranks that wait for this one would give up."""
    member, request = _job.current().member, client.request(TableAction.SAVE)
    limit, pause = member.agreed.timeout * _PATIENCE, _SHORTEST_PAUSE
    latest: dict[int, tuple[int, float]] = {}  # how many orders a shard has, and since when
    while shards:
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
        client.finish(call := client.begin(request, ((each, np.empty(0)) for each in shards)))
        now = time.monotonic()
        for shard, answer in call.answers():
            if shard not in latest or latest[shard][0] != answer.number:
                latest[shard] = answer.number, now
            if answer.number == 0:
                shards.remove(shard)
            elif now > latest[shard][1] + limit:
                shards.remove(shard)
                logger.warning(
                    "%s has written no part of the save of table %r in %g s, so this rank writes "
                    "the rest. Check that host's disk, or raise BYTEPS_TIMEOUT.",
                    *(member.roster.labels[shard], client.name, limit),
                )


def start_writer() -> None:
    """From now on this process carries out the ranks' orders."""
    _start_writer_in(os.getpid())


@functools.cache
def _start_writer_in(_process: int) -> None:
    orders = _native.SaveOrders.of_this_process()
    arguments = orders, orders.open()
    threading.Thread(target=_serve, args=arguments, name="bps-saves", daemon=True).start()


def _serve(orders: _native.SaveOrders, semaphore: int) -> None:
    """It never waits inside the engine, where Python could not end a thread at its exit."""
    failed = None  # the staging folder of the latest order that has failed
    while os.read(semaphore, 8) and (given := orders.first()):
        staging = b""
        try:
            order = msgspec.msgpack.decode(given.text, type=_Order)
            if (staging := order.staging) != failed:
                _write(order, given)
        except Exception as error:
            failed = staging
            # Other errors are the rank's to report, since it meets them too.
            is_own = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
            (logger.warning if is_own else logger.info)(
                "this process cannot write its rows of a table (%s), so a worker fetches them.",
                error,
            )
        orders.remove_first()


def _write(order: _Order, given: _native.SaveOrder) -> None:
    def contents() -> Iterator[Contents]:
        for bucket, step in zip(order.part.buckets, order.part.since, strict=True):
            yield Contents.of_bytes(given.snapshot(bucket, step), order.definition)

    staging = Path(os.fsdecode(order.staging))
    if not (staging.parent / order.part.name).exists():  # another rank may have asked first
        save_format.write_part(order.part, order.table, contents(), staging.parent, staging)
