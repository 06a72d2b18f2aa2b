"""Loads the native ops into TensorFlow."""

import re
from pathlib import Path

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        'byteps_like.tensorflow needs TensorFlow: pip install ".[tensorflow]"', name="tensorflow"
    ) from error

from byteps_like import _native

# Until 2.21 an asynchronous C kernel's done-callback dangles once its compute function returns.
_OLDEST = (2, 22)

if not _OLDEST <= tuple(map(int, re.findall(r"\d+", tf.__version__)[:2])) < (3, 0):
    raise ImportError(
        f"found TensorFlow {tf.__version__}, but byteps_like supports "
        f"{_OLDEST[0]}.{_OLDEST[1]} and later 2.x releases"
    )

PATH = Path(_native.__file__).with_name("libbyteps_like_tensorflow.so")

ops = tf.load_op_library(str(PATH))
if not hasattr(ops, "byteps_like_query"):
    raise ImportError(f"TensorFlow {tf.__version__} did not take the ops; see the message above")
