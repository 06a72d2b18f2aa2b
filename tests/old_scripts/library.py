"""The scripts here are written as BytePS's and Horovod's examples were. They use either."""

import hashlib

import numpy as np

try:
    import horovod.tensorflow as dist
    import horovod.tensorflow.keras as dist_keras
except ModuleNotFoundError:
    import byteps.tensorflow as dist
    import byteps.tensorflow.keras as dist_keras

__all__ = ["dist", "dist_keras", "report"]


def report(label, arrays):
    digest = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays))
    print(f"result {label} {digest.hexdigest()}")
