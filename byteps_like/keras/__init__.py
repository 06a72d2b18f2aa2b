"""The same as `byteps_like.tensorflow.keras`, but it loads models with the package `keras`."""

from typing import Any

from byteps_like.tensorflow.keras import *  # noqa: F403

# isort: split
import keras as _keras

from byteps_like.tensorflow._fit.keras_functions import load_distributed
from byteps_like.tensorflow._ops.dialect import BYTEPS
from byteps_like.tensorflow.compression import Compression


def load_model(  # type: ignore[no-redef]
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
) -> Any:
    """Loads a model with its optimizer wrapped, and that optimizer's saved state."""
    return load_distributed(
        _keras, BYTEPS, filepath, custom_optimizers, custom_objects, compression
    )
