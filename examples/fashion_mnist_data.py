"""Loads Fashion-MNIST for the examples: from a folder, Debian's package, or a download."""

import gzip
import os
import sys
import urllib.request
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # the package dataset-fashion-mnist
URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"  # where Keras gets it
FILES = [(f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte") for part in ("train", "t10k")]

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


def download(folder: Path, url: str = URL) -> Path:
    """Fetches the files that are missing. Several ranks may do so at once."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / f"{name}.gz" for names in FILES for name in names):
        if path.exists():
            continue
        partial = folder / f"{os.urandom(8).hex()}.partial"
        try:
            with urllib.request.urlopen(f"{url}/{path.name}", timeout=60) as response:
                partial.write_bytes(response.read())
        except OSError as error:
            sys.exit(f"cannot download {url}/{path.name} ({error}); see --data")
        partial.replace(path)
    return folder


def load(folder: Path | None) -> list[Split]:
    if folder is None and DEBIAN_FOLDER.is_dir():
        folder = DEBIAN_FOLDER
    folder = folder or download(Path.home() / ".keras/datasets/fashion-mnist")
    return [(read_idx(folder, images), read_idx(folder, labels)) for images, labels in FILES]
