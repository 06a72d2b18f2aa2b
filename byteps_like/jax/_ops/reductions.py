"""Prepares a reduction of a tree's members, with its factors and its compression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from byteps_like._core import job as _job
from byteps_like._core.arrays import summary
from byteps_like._core.compression import NoneCompressor
from byteps_like._core.operations import ADASUM, AVERAGE, check_adasum
from byteps_like._core.reductions import compress
from byteps_like._native import Request
from byteps_like.jax._ops.trees import Members


@dataclass
class Part:
    """Members that share a request: those that are compressed, or the others."""

    request: Request
    places: list[int]
    arrays: list[jax.Array]
    restorers: list[Callable[[jax.Array], jax.Array]]


def parts_of(members: Members, request: Request, name: str, compression: Any) -> list[Part]:
    """`name` is the caller's own, or empty."""
    if request.operation == ADASUM and request.keeps_shape:
        check_adasum(request.process_set, _job.size())
    parts: dict[bool, Part] = {}
    details = set[str]()
    for place, array in enumerate(members.arrays):
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        is_compressed = is_float and compression is not NoneCompressor
        if is_compressed:
            own, sent, restore = compress(request, name, array, compression, _scaled)
            details.add(own.detail)
        else:
            is_whole = not jnp.issubdtype(array.dtype, jnp.inexact)
            sent = array.astype(float) if is_whole and request.operation == AVERAGE else array
            own, restore = request, _unchanged
        part = parts.setdefault(is_compressed, Part(own, [], [], []))
        part.places.append(place)
        part.arrays.append(sent)
        part.restorers.append(restore)
    for part in parts.values():
        # With all of this in the first part, ranks that agree on it also agree on the second.
        share = [f"members {summary(part.places)}"] if len(parts) > 1 else []
        words = filter(None, [members.detail, *sorted(details), *share])
        part.request = part.request.replace(detail=", ".join(words))
    return list(parts.values())


def _scaled(array: jax.Array, factor: float) -> jax.Array:
    if factor == 1:
        return array
    return (array.astype(jnp.promote_types(array.dtype, jnp.float32)) * factor).astype(array.dtype)


def _unchanged(array: jax.Array) -> jax.Array:
    return array
