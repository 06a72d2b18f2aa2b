"""Passes a short text from rank 0 to the others through mpirun, without an MPI library.

Open MPI's launcher speaks PMIx, and MPICH's PMI-1. A program may still use MPI itself.
"""

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import re
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Takes rank 0's text, which has no spaces, and None on the other ranks. It blocks until all call.
Broadcast = Callable[[str | None], str]

_keys = (f"byteps_like-{number}" for number in itertools.count())
_PMIX_STRING, _PMIX_GLOBAL = 3, 3


class PmiError(Exception):
    pass


def _own_mpi() -> Any:
    """mpi4py, if the program has started it. The launcher's connection is then its own."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() else None


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("text", ctypes.c_char_p), ("rest", ctypes.c_char * 512))


def by_pmix(text: str | None) -> str:
    if mpi := _own_mpi():
        return str(mpi.COMM_WORLD.bcast(text))
    pmix, own = _pmix()
    key, no_options = next(_keys).encode(), (None, ctypes.c_size_t(0))
    if text is not None:
        _call(pmix.PMIx_Put, _PMIX_GLOBAL, key, ctypes.byref(_Value(_PMIX_STRING, text.encode())))
    _call(pmix.PMIx_Commit)
    _call(pmix.PMIx_Fence, None, ctypes.c_size_t(0), *no_options)
    found = ctypes.POINTER(_Value)()
    first = _Process(own.namespace, 0)
    _call(pmix.PMIx_Get, ctypes.byref(first), key, *no_options, ctypes.byref(found))
    return str(found.contents.text.decode())


def _call(function: Any, *arguments: Any) -> None:
    if (status := function(*arguments)) != 0:
        raise PmiError(f"{function.__name__} failed with status {status}")


@functools.cache
def _pmix() -> tuple[ctypes.CDLL, _Process]:
    """Connects once, until exit. Starting PMIx again after finalizing it crashes or hangs."""
    pmix, own = ctypes.CDLL(_launchers_pmix(), ctypes.RTLD_GLOBAL), _Process()
    _call(pmix.PMIx_Init, ctypes.byref(own), None, ctypes.c_size_t(0))
    _at_own_exit(lambda: pmix.PMIx_Finalize(None, ctypes.c_size_t(0)))
    return pmix, own


def _launchers_pmix() -> str:
    """Finds the PMIx that an ancestor process has loaded. Open MPI's own is on no search path."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        for process in [psutil.Process(), *psutil.Process().parents()]:
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="surrogateescape")
            if found := re.search(r"/.*/libpmix(-\w+)?\.so[.0-9]*$", maps, re.MULTILINE):
                return found[0]
    return "libpmix.so.2"


def by_pmi(text: str | None) -> str:
    if mpi := _own_mpi():
        return str(mpi.COMM_WORLD.bcast(text))
    entry = f"kvsname={_pmi_store()} key={next(_keys)}"
    if text is not None:
        _ask(f"put {entry} value={text}")
    _ask("barrier_in")
    return _ask(f"get {entry}")["value"]


def proxy_pid() -> int:
    """The id of MPICH's process on this host, which the job's ranks here share."""
    try:
        with _pmi_socket() as link:
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return int(struct.unpack("iII", credentials)[0])
    except (OSError, PmiError):
        return os.getppid()


@functools.cache
def _pmi_store() -> str:
    _ask("init pmi_version=1 pmi_subversion=1")
    _at_own_exit(lambda: _own_mpi() or _ask("finalize"))
    return _ask("get_my_kvsname")["kvsname"]


def _pmi_socket() -> socket.socket:
    descriptor = os.environ.get("PMI_FD", "")
    if not descriptor.isdecimal() or not Path(f"/proc/self/fd/{descriptor}").is_socket():
        raise PmiError("PMI_FD is not an open socket")
    return socket.socket(fileno=os.dup(int(descriptor)))


def _ask(command: str) -> dict[str, str]:
    with _pmi_socket() as link, link.makefile("rb", buffering=0) as answers:
        link.sendall(f"cmd={command}\n".encode())
        line = answers.readline().decode(errors="replace")
    answer = dict(word.partition("=")[::2] for word in line.split())
    if not answer or answer.get("rc", "0") != "0":
        raise PmiError(f"it answered {command.split()[0]} with {line.strip()!r}")
    return answer


def _at_own_exit(finalize: Callable[[], object]) -> None:
    """Finalizes at exit, but not in a forked child. Otherwise mpirun reports a crash."""
    pid = os.getpid()

    @atexit.register
    def at_exit() -> None:
        with contextlib.suppress(OSError, PmiError):
            if os.getpid() == pid:
                finalize()
