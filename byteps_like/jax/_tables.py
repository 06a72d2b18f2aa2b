"""A table's look-ups in a Keras step on JAX, as callbacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from byteps_like._training.backend import Tensor
from byteps_like._training.lookups import ANCHOR_SHAPE, Lookups


def on_host(function: Callable[..., Sequence[Any]], tensors: Sequence[Tensor]) -> list[Tensor]:
    kinds = [jax.ShapeDtypeStruct(jnp.shape(each), jnp.result_type(each)) for each in tensors]
    return list(
        io_callback(lambda *given: list(function(*map(np.asarray, given))), kinds, *tensors)
    )


def look_up(lookups: Lookups, anchor: Tensor, ids: Tensor, padding: int | None) -> Tensor:
    # A callback may get 64-bit numbers cut to 32 bits, so each id goes as its bytes.
    as_bytes = jax.lax.bitcast_convert_type(ids[..., None], jnp.uint8)
    parts = as_bytes.reshape(*ids.shape, ids.dtype.itemsize)
    return _rows_of(lookups, padding, ids.dtype, anchor, parts)


def _as_ids(parts: Any, dtype: Any) -> Any:
    return np.ascontiguousarray(parts).view(dtype)[..., 0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _rows_of(
    lookups: Lookups, padding: int | None, dtype: Any, anchor: Tensor, parts: Tensor
) -> Tensor:
    """It is given the anchor so that it comes after the last push, on which that depends."""

    def pull(_: Any, own: Any) -> Any:
        return lookups.pull(_as_ids(own, dtype), padding)

    kind = jax.ShapeDtypeStruct((*parts.shape[:-1], lookups.table.dim), jnp.float32)
    return jax.pure_callback(pull, kind, anchor, parts, vmap_method="expand_dims")


def _forward(
    lookups: Lookups, padding: int | None, dtype: Any, anchor: Tensor, parts: Tensor
) -> Any:
    return _rows_of(lookups, padding, dtype, anchor, parts), parts


def _backward(
    lookups: Lookups, padding: int | None, dtype: Any, parts: Tensor, gradient: Tensor
) -> Any:
    def leave(own: Any, rows: Any) -> Any:
        return lookups.leave(_as_ids(own, dtype), np.array(rows), padding)

    kind = jax.ShapeDtypeStruct(ANCHOR_SHAPE, jnp.float32)
    return io_callback(leave, kind, parts, gradient), None


_rows_of.defvjp(_forward, _backward)
