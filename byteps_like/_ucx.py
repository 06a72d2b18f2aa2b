"""Finds UCX and starts it with this project's defaults."""

import importlib.util
import os
import threading
from pathlib import Path

from byteps_like import _native

# A frame that fits one TCP segment, headers included, is not copied to be put together.
_HEADER_ROOM = 4 << 10
_SEGMENT_RANGE = (256 << 10, 1 << 20)  # from a full batch

# Opening UCX changes the environment, which a server's other threads and the resolver read.
environment_lock = threading.Lock()


def wheel_library() -> str:
    spec = importlib.util.find_spec("libucx")
    if spec is None or not spec.submodule_search_locations:
        return "libucp.so.0"
    return str(Path(spec.submodule_search_locations[0]) / "lib" / "libucp.so.0")


def defaults(interface: str, piece_bytes: int) -> dict[str, str]:
    segment = str(min(max(piece_bytes, _SEGMENT_RANGE[0]), _SEGMENT_RANGE[1]) + _HEADER_ROOM)
    variables = {
        # Or loading UCX takes over SIGHUP and the fault signals.
        "UCX_DEBUG_SIGNO": "0",
        "UCX_ERROR_SIGNALS": "",
        "UCX_VFS_ENABLE": "n",
        "UCX_WARN_UNUSED_ENV_VARS": "n",
        "UCX_TCP_CONN_NB": "y",  # a connect() that blocks would hold up the heartbeats
        "UCX_TCP_TX_SEG_SIZE": segment,
        "UCX_TCP_RX_SEG_SIZE": segment,
        "UCX_TCP_MAX_NUM_EPS": "inf",
        # Frames must arrive in order, and so on one lane.
        "UCX_MAX_EAGER_RAILS": "1",
    }
    if "UCX_TLS" not in os.environ:
        # TCP registers no memory, so UCX need not patch mmap and malloc.
        variables |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": interface, "UCX_MEM_EVENTS": "n"}
    elif os.environ["UCX_TLS"] == "tcp":
        variables["UCX_NET_DEVICES"] = interface
    return variables


def open_ucx(
    transports: _native.Transports, library: str | None, interface: str, piece_bytes: int
) -> bytes:
    """Returns this process's UCX address. The user's own UCX_* variables win."""
    wanted = defaults(interface, piece_bytes)
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        return transports.open_ucx(library or wheel_library())
    finally:
        for name in added:  # child processes may have other uses for UCX
            del os.environ[name]
