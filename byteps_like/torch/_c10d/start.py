"""Joins the job when a program asks torch.distributed for the backend."""

import itertools
import os
import secrets
import socket
import weakref
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import torch.distributed as dist

from byteps_like._config import launchers
from byteps_like._config.launchers import Launch
from byteps_like._core import collectives, job as _job, lifecycle, objects
from byteps_like._network import addresses, interfaces, ports
from byteps_like.errors import SettingsError, UsageError
from byteps_like.torch._c10d.group import Group
from byteps_like.torch._ops.torch_internals import LIBUV_TAKES_A_SOCKET

_placed_by_torch = weakref.WeakSet[_job.Job]()  # they last as long as their default group


def make_group(options: Any) -> Group:
    is_default = not options.global_ranks_in_group
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    rank = ranks[options.group_rank]
    size = len(ranks) if is_default else dist.get_world_size()
    if is_default:
        _leave()  # PyTorch 2.6 does not say when it destroys a group
    if _job.running is None and len(ranks) < size:
        raise UsageError(
            "a 'byteps' group of some ranks needs the job of all; call byteps_like.init() on every "
            "rank first, or use this backend in init_process_group"
        )
    if _job.running is None:
        _join(options.store, rank, size)
    _expect_place(rank, size)
    return Group(options, ranks, on_shutdown=_leave if is_default else None)


def rendezvous_through_job(url: str, timeout: timedelta = dist.default_pg_timeout) -> Iterator[Any]:
    """Yields a store, the rank and the size. Groups of other backends need the store to be real."""
    lifecycle.init()
    job, given = _job.current(), parse_qs(urlsplit(url).query)
    rank, size = job.index, len(job.launched)
    _expect_place(int(given.get("rank", [rank])[0]), int(given.get("world_size", [size])[0]))
    place = {"RANK": rank, "WORLD_SIZE": size}
    place |= {"LOCAL_RANK": job.local_rank, "LOCAL_WORLD_SIZE": job.local_size}
    os.environ.update({name: str(value) for name, value in place.items()})
    store = address = None
    if rank == 0:
        listener = _listen(job)
        address = listener.getsockname()[:2]
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = dist.TCPStore(
            *address, size, True, timeout, use_libuv=LIBUV_TAKES_A_SOCKET, **options
        )
    address = objects.broadcast_json(address, 0, "PyTorch's store")
    store = store or dist.TCPStore(*address, size, False, timeout)
    collectives.barrier()  # rank 0 may exit at once, and take the store with it
    yield store, rank, size


def _listen(job: _job.Job) -> socket.socket:
    """Only at the address that the job uses, since a store takes anybody's requests."""
    settings = job.settings
    host = interfaces.address_towards(job.member.roster.towards or settings.scheduler_host or "")
    if len(set(job.member.plan.hosts)) == 1 or host is None:
        host = "127.0.0.1"
    elif named := interfaces.requested_interfaces(settings):
        host = str(interfaces.interfaces()[named[0]].ip)
    elif addresses.is_loopback(host) and not settings.distributed:
        host = next(iter(interfaces.own_addresses()), host)
    for port in ports.for_schedulers(settings.ports):
        try:
            return interfaces.listen(host, port)
        except OSError as error:
            failure = error
    raise SettingsError(f"PyTorch's store cannot listen ({failure}); widen BYTEPS_PORT_RANGE")


def _join(store: Any, rank: int, size: int) -> None:
    launch = launchers.current()
    # PyTorch's store is a surer way to meet than bare variables, unless those name a scheduler.
    is_known = launch is not None and (
        not launch.source or "DMLC_PS_ROOT_URI" in os.environ or launch.servers
    )
    if launchers.is_placed_by_settings() or (launch and is_known and launch.size == str(size)):
        lifecycle.init()
    else:
        lifecycle.init_as(_launch_by(store, rank, size))
        _placed_by_torch.add(_job.current())


def _leave() -> None:
    if _job.running in _placed_by_torch:
        lifecycle.suspend()


def _launch_by(store: Any, rank: int, size: int) -> Launch:
    """For ranks that only PyTorch knows of, such as those of `spawn`. They meet in its store."""
    attempt = (store.add("byteps/starts", 1) - 1) // size  # a store may serve several in turn
    keys = (f"byteps/{attempt}/{number}" for number in itertools.count())

    def broadcast(text: str | None) -> str:
        key = next(keys)
        if text is not None:
            store.set(key, text)
        return str(store.get(key).decode())

    # Processes share an abstract socket's name if they share a kernel and a network namespace.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    own = f"{boot}/{Path('/proc/self/ns/net').readlink()}"
    announcement = broadcast(None if rank else f"{secrets.token_hex(16)},{own}")
    identity, _, first = announcement.partition(",")
    elsewhere, arrived, everyone = next(keys), next(keys), next(keys)
    store.add(elsewhere, int(own != first))
    if store.add(arrived, 1) == size:
        store.set(everyone, str(store.add(elsewhere, 0)))
    is_one_host = int(store.get(everyone)) == 0
    return Launch(str(rank), str(size), is_one_host, identity, broadcast=broadcast)


def _expect_place(rank: int, size: int) -> None:
    job = _job.current()
    if (rank, size) != (job.index, len(job.launched)):
        raise UsageError(
            f"torch.distributed takes this process for rank {rank} of {size}, but it is rank "
            f"{job.index} of {len(job.launched)} in its job; start one process for each rank, and "
            "leave the rank and the size to the launcher"
        )
