"""Readers for the files that hold a whole set: idx, .npy, .npz, CIFAR-10's batches and SVHN's .mat."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fastmcl.errors import UserError
from fastmcl.files import explaining

CIFAR_RECORD = 1 + 3 * 32 * 32
NPZ_NAMES = ("images", "x_train", "train_images", "points", "x", "data")


def is_idx(name: str) -> bool:
    return re.search(r"(idx\d[-.]ubyte|\.idx\d?)(\.gz)?$", name.lower()) is not None


def is_array_file(name: str) -> bool:
    return is_idx(name) or name.lower().endswith((".npy", ".npz", ".bin", ".mat"))


def read_idx(path: Path) -> np.ndarray:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        zeros, kind, ndim = struct.unpack(">HBB", file.read(4))
        if zeros != 0 or kind != 0x08:
            raise ValueError("it is not an idx file of unsigned bytes")
        shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
        values = np.frombuffer(file.read(), np.uint8)
    if values.size != math.prod(shape):
        raise ValueError(f"its header promises {math.prod(shape)} values, and it holds {values.size}")
    return values.reshape(shape)


def _read_npy(path: Path) -> np.ndarray:
    return np.lib.format.open_memmap(path, mode="r")


def _read_npz(path: Path) -> np.ndarray:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        names = {name.lower(): name for name in archive.files}
        known = [names[name] for name in NPZ_NAMES if name in names]
        if known:
            return np.asarray(archive[known[0]])
        sets = {name: array for name in archive.files if (array := np.asarray(archive[name])).ndim >= 2}
        if len(sets) != 1:
            raise ValueError(f"it is unclear which of {archive.files} holds the samples; name that one 'images'")
        return sets.popitem()[1]


def _read_cifar(path: Path) -> np.ndarray:
    records = np.fromfile(path, np.uint8)
    if records.size % CIFAR_RECORD or (records[::CIFAR_RECORD] > 9).any():
        raise ValueError(
            f"it is not a CIFAR-10 batch, whose records are a label from 0 to 9 and {CIFAR_RECORD - 1} bytes"
        )
    return records.reshape(-1, CIFAR_RECORD)[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _read_svhn(path: Path) -> np.ndarray:
    from scipy.io import loadmat, matlab

    try:
        images = loadmat(path, variable_names=["X"]).get("X")
    except (matlab.MatReadError, NotImplementedError, IndexError, TypeError) as error:
        raise ValueError(f"it is not a MATLAB 5 file: {error}") from error
    if images is None or images.ndim != 4:
        raise ValueError("it lacks SVHN's variable X, of shape [height, width, channels, N]")
    return np.moveaxis(images, 3, 0)


def read_array(path: Path) -> np.ndarray:
    """The file's samples, along the first axis. A .npy is mapped, not read."""
    readers = {".npy": _read_npy, ".npz": _read_npz, ".bin": _read_cifar, ".mat": _read_svhn}
    try:
        with explaining("read", path):
            return readers.get(path.suffix.lower(), read_idx)(path)
    except (ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {error}") from error
