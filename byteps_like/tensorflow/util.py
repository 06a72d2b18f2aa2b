"""The test for eager mode, which BytePS's programs import despite its underscore."""

from tensorflow import executing_eagerly as _executing_eagerly

__all__ = ["_executing_eagerly"]
