"""A whole job from Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from byteps_like._arguments import whole_number

_T = TypeVar("_T")


def run(
    fn: Callable[..., _T],
    np: int = 1,
    servers: int | str = 0,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
    hosts: str | None = None,
) -> list[_T]:
    """Calls `fn` in `np` new processes, shows their output, and returns their results by rank.

    The function calls `init` itself, and may come from a notebook's cell. A worker's exception is
    raised here, with its traceback as the cause. `env` adds to the job's environment. `hosts`,
    such as "a:4,b:4", are reached through ssh, and `servers` may name hosts too.
    """
    from byteps_like.launcher.call.caller import call_on_ranks

    options = [
        f"-np={whole_number('np', np, 1)}",
        f"--servers={servers if isinstance(servers, str) else whole_number('servers', servers, 0)}",
        *([] if hosts is None else [f"--hosts={hosts}"]),
    ]
    settings = {name: str(value) for name, value in (env or {}).items()}
    return call_on_ranks(fn, args, kwargs or {}, options, settings)
