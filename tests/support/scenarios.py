"""Runs many small jobs side by side. They are forked from one process, which imports once.

A scenario is a function that every rank of its job calls with its rank, after `init`.
"""

import importlib
import os
import re
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import byteps_like as bps


class Outcome(NamedTuple):
    outputs: list[str]  # by rank
    errors: list[str]  # by rank: the class and the text of what it raised, or else empty


def scenario(size=2, **variables):
    def mark(function):
        function.size, function.variables = size, variables
        return function

    return mark


def run_side_by_side(sandbox, scenarios, env=None):
    """Returns each scenario's outcome. All are functions of one module."""
    (module,) = {each.__module__ for each in scenarios}
    names = [each.__name__ for each in scenarios]
    sandbox.start([sys.executable, "-m", __name__, module, *names], env).expect(0)
    sandbox.assert_nothing_left()

    def read(function, suffix):
        paths = (sandbox.folder / f"{function.__name__}.{r}.{suffix}" for r in range(function.size))
        return [path.read_text() for path in paths]

    return {each: Outcome(read(each, "output"), read(each, "error")) for each in scenarios}


def frame_of(function, marker):
    """How a report shows the line of `function` that ends with this comment."""
    path = function.__code__.co_filename
    lines = Path(path).read_text().splitlines()
    number = next(
        number
        for number, line in enumerate(lines, 1)
        if number > function.__code__.co_firstlineno and line.endswith(f"# {marker}")
    )
    return f'File "{path}", line {number}, in '


def part_on(rank, text):
    """What an error or a report says of this rank and its threads."""
    pattern = rf"^rank {rank} \(pid [^)]*\)(?! found).*\n(?:(?: |Its ).*\n)*"
    found = re.search(pattern, f"{text}\n", re.MULTILINE)
    assert found, text
    return found[0]


def assert_deadlock(outcome, function, calls, kind="DeadlockError"):
    """Every rank was told. `calls` has words from what it says of each rank that it must name.

    Those ranks wait at the lines of `function` that end with the comment `# rank N`.
    """
    for error in outcome.errors:
        assert error.startswith(kind), outcome
        assert "found a deadlock" in error, outcome
        for rank, call in calls.items():
            assert call in part_on(rank, error), error
            assert frame_of(function, f"rank {rank}") in part_on(rank, error), error
            assert "site-packages" not in part_on(rank, error), error
            assert "byteps_like/" not in part_on(rank, error), error


def _in_children(function, items):
    children = []
    for item in items:
        if (child := os.fork()) == 0:
            code = 1
            try:
                code = function(item)
            finally:
                os._exit(code)
        children.append(child)
    return int(any([os.waitpid(child, 0)[1] for child in children]))  # noqa: C419


def _run_rank(function, rank):
    stem = f"{function.__name__}.{rank}"
    output = os.open(f"{stem}.output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    variables = {"BYTEPS_LOCAL_SIZE": function.size, "BYTEPS_LOCAL_RANK": rank}
    os.environ.update({k: str(v) for k, v in (variables | function.variables).items()})
    raised = ""
    try:
        bps.init()
        function(rank)
    except Exception as error:
        traceback.print_exc()
        raised = f"{type(error).__name__}: {error}"
    Path(f"{stem}.error").write_text(raised)
    bps.suspend()
    sys.stdout.flush()
    return 0


def _run_job(function):
    """The ranks find each other as children of one process."""
    return _in_children(lambda rank: _run_rank(function, rank), range(function.size))


if __name__ == "__main__":
    source = importlib.import_module(sys.argv[1])
    sys.exit(_in_children(_run_job, [getattr(source, name) for name in sys.argv[2:]]))
