"""`python -m byteps_like --alias NAME script.py`: `bpslaunch --alias` under any launcher."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from byteps_like import _alias
from byteps_like._keras import advice


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m byteps_like",
        description="Runs a script that was written for BytePS or Horovod.",
        allow_abbrev=False,
    )
    _alias.add_options(parser)
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    options = parser.parse_args()
    if not options.script.exists():
        parser.error(f"there is no file {str(options.script)!r}")
    os.environ.update(_alias.environment_for(options.alias, options.legacy_keras))
    for name in options.alias:
        _alias.alias(name)
        advice.advise_at_exit()
    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.resolve().parent))
    runpy.run_path(str(options.script), run_name="__main__")


if __name__ == "__main__":
    main()
