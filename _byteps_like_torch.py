"""Makes "byteps" a backend of torch.distributed. PyTorch calls `register` while it is imported.

It stands outside the package, so that a program that never asks for the backend does not pay for
importing NumPy and the engine. For the same reason it has its own use of a private name of
PyTorch, `_rendezvous_handlers`, which was checked on 2.6 and 2.13.
"""

import os
import sys
import warnings
from typing import Any

NAME = "byteps"


def register() -> None:
    """Never raises, since that would break every `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME not in dist.Backend.backend_list:
            dist.Backend.register_backend(NAME, _make_group, True, ["cpu", "cuda"])
            _stand_by_for_launchers(sys.modules["torch.distributed.rendezvous"])
    except Exception as error:
        warnings.warn(f"torch.distributed may lack the backend {NAME!r}: {error!r}", stacklevel=1)


def _make_group(options: Any, _: object) -> Any:
    from byteps_like.torch._c10d.start import make_group

    return make_group(options)


def _stand_by_for_launchers(rendezvous: Any) -> None:
    """srun and mpirun set none of PyTorch's variables. The job then supplies what they would."""
    stock = rendezvous._rendezvous_handlers["env"]

    def handler(url: str, **options: Any) -> Any:
        is_bpslaunch = "BYTEPS_LOCAL_RANK" in os.environ  # whose MASTER_PORT is only a guess
        is_complete = all(map(os.environ.get, _needed_for(url))) and not is_bpslaunch
        if is_complete or NAME not in _backend_asked_for():
            return stock(url, **options)
        from byteps_like.torch._c10d.start import rendezvous_through_job

        return rendezvous_through_job(url, **options)

    rendezvous._rendezvous_handlers["env"] = handler


def _needed_for(url: str) -> list[str]:
    absent = [name for name in ("RANK", "WORLD_SIZE") if f"{name.lower()}=" not in url]
    return ["MASTER_ADDR", "MASTER_PORT", *absent]


def _backend_asked_for() -> str:
    """PyTorch does not tell a handler the backend, so it is read from the call in progress."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    return "" if frame is None else str(frame.f_locals.get("backend"))
