"""Loads Fashion-MNIST for the examples: from a folder, Debian's package, or Keras's download."""

import gzip
import sys
from pathlib import Path

import keras
import numpy as np
from numpy.typing import NDArray

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # the package dataset-fashion-mnist

Split = tuple[NDArray[np.uint8], NDArray[np.uint8]]


def read_idx(folder: Path, name: str) -> NDArray[np.uint8]:
    """Reads one of the data set's files, compressed or not."""
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has neither {name}.gz nor {name}; see --data")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(tuple(shape))
    except (EOFError, IndexError, OSError, ValueError) as error:
        sys.exit(f"{path} is damaged or no IDX file ({error}); download it again")


def load(folder: Path | None) -> list[Split]:
    if folder is None and not DEBIAN_FOLDER.is_dir():
        return list(keras.datasets.fashion_mnist.load_data())
    folder = folder or DEBIAN_FOLDER
    return [
        (
            read_idx(folder, f"{part}-images-idx3-ubyte"),
            read_idx(folder, f"{part}-labels-idx1-ubyte"),
        )
        for part in ("train", "t10k")
    ]
