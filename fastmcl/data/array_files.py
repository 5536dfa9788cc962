"""Readers for the files that hold one array: idx, .npy, CIFAR-10's batches and SVHN's .mat."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastmcl.errors import UserError
from fastmcl.files import explaining

CIFAR_RECORD = 1 + 3 * 32 * 32


def is_idx(name: str) -> bool:
    return re.search(r"(idx\d[-.]ubyte|\.idx\d?)(\.gz)?$", name.lower()) is not None


def _open_idx(path: Path) -> Any:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb")


def _idx_shape(file: BinaryIO) -> tuple[int, ...]:
    zeros, kind, ndim = struct.unpack(">HBB", file.read(4))
    if zeros != 0 or kind != 0x08:
        raise ValueError("it is not an idx file of unsigned bytes")
    return struct.unpack(f">{ndim}I", file.read(4 * ndim))


def read_idx(path: Path) -> np.ndarray:
    with _open_idx(path) as file:
        shape, values = _idx_shape(file), np.frombuffer(file.read(), np.uint8)
    if values.size != math.prod(shape):
        raise ValueError(f"its header promises {math.prod(shape)} values, and it holds {values.size}")
    return values.reshape(shape)


def write_npy_header(file: BinaryIO, shape: tuple[int, ...], dtype: type = np.uint8) -> None:
    """numpy pads the header, so that it can be written again in place with another first dimension."""
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})


def _read_npy(path: Path) -> np.ndarray:
    return np.lib.format.open_memmap(path, mode="r")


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


@contextmanager
def reading_arrays(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong with it."""
    try:
        with explaining("read", path):
            yield
    except (ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def read_array(path: Path) -> np.ndarray:
    """The file's samples, along the first axis. A .npy is mapped, not read."""
    with reading_arrays(path):
        return {".npy": _read_npy, ".bin": _read_cifar, ".mat": _read_svhn}.get(path.suffix.lower(), read_idx)(path)


def array_shape(path: Path) -> tuple[int, ...]:
    if not is_idx(path.name):
        return read_array(path).shape
    with reading_arrays(path), _open_idx(path) as file:
        return _idx_shape(file)


def has_more_arrays(path: Path) -> bool:
    """Whether a .npy file goes on past its array, as when np.save was called again on the open file."""
    array = read_array(path) if path.suffix.lower() == ".npy" else None
    return isinstance(array, np.memmap) and path.stat().st_size > array.offset + array.nbytes


def labels_file(path: Path) -> Path | None:
    """The file beside an idx or .npy file that is named as its labels are: labels for images, and y for x."""
    names = (
        re.sub(r"images(.)idx3", r"labels\1idx1", path.name),
        re.sub(r"images|points", "labels", path.name),
        re.sub(r"(?<![A-Za-z])[xX](?=[_.-])", "y", path.name),
        re.sub(r"(?<![A-Za-z])X(?=[_.-])", "Y", path.name),
    )
    return next((path.with_name(name) for name in names if name != path.name and path.with_name(name).exists()), None)


def read_labels(path: Path) -> tuple[np.ndarray, str] | None:
    """The labels as they are stored in the file or beside it, and the name of the file that has them."""
    suffix = path.suffix.lower()
    with reading_arrays(path):
        if suffix == ".bin":
            return np.fromfile(path, np.uint8)[::CIFAR_RECORD].copy(), "the batches"
        if suffix == ".mat":
            from scipy.io import loadmat

            digits = loadmat(path, variable_names=["y"]).get("y")
            return None if digits is None else (digits % 10, path.name)  # SVHN calls the digit 0 class 10.
    beside = labels_file(path)
    return None if beside is None else (np.array(read_array(beside)), beside.name)
