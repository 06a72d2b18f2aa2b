"""The package's logger. It writes to standard error, whatever the program does with its own."""

import logging

logger = logging.getLogger("byteps_like")
logger.propagate = False
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("byteps_like: %(message)s"))
logger.addHandler(_handler)


def set_level(name: str) -> None:
    """As in BytePS, an unknown name means WARNING."""
    levels = logging.getLevelNamesMapping() | {"TRACE": logging.DEBUG}
    logger.setLevel(levels.get(name.upper(), logging.WARNING))
