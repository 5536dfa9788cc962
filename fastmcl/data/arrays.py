"""What an array's shape means: images, one picture, points, or something to ask the user about."""

import math
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from fastmcl.data.report import reading
from fastmcl.errors import UserError

CHANNEL_COUNTS = (1, 3, 4)
MAX_PIXELS = 80_000_000
SLICE_BYTES = 2**22
_PAST_LIMIT = f"past the limit of {MAX_PIXELS // 10**6} megapixels an image"

Layout = Callable[[np.ndarray], np.ndarray]


class Sliceable(Protocol):
    """An array in memory, a memory map, or an HDF5 dataset."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


def release_pages(array: Sliceable) -> None:
    """Hand a memory map's pages back to the system's cache, so that the process does not grow as it reads."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):  # Windows has none.
        owner.madvise(mmap.MADV_DONTNEED)


def slices(array: Sliceable, rows: int = 0) -> Iterator[np.ndarray]:
    """All the rows in C order, by default a few megabytes at a time."""
    rows = rows or max(1, SLICE_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize))
    if chunk := getattr(array, "chunks", None):  # HDF5 unpacks a whole chunk to give any row of it.
        rows = math.ceil(rows / chunk[0]) * chunk[0]
    for start in range(0, array.shape[0], rows):
        part = array[start : start + rows]
        yield np.array(part, order="C") if isinstance(part, np.memmap) else np.ascontiguousarray(part)
        release_pages(array)


def _check_numbers(array: Sliceable, path: Path) -> None:
    if array.dtype.kind not in "buif":
        raise UserError(f"{path} holds {array.dtype}, not numbers")
    if 0 in array.shape:
        raise UserError(f"{path} is empty: its shape is {list(array.shape)}")


def images_layout(array: Sliceable, path: Path) -> Layout:
    """What turns rows of the array into NHWC."""
    _check_numbers(array, path)
    shape = array.shape
    has = f"{path} has shape {list(shape)}"
    if len(shape) not in (3, 4):
        raise UserError(f'{has}, but images are NHWC, NCHW or NHW. Points, [N, D], need model.kind = "mlp"')
    if len(shape) == 3 and shape[2] in CHANNEL_COUNTS:
        raise UserError(f"{has}, which is ambiguous: one HWC picture, or NHW. Save it as [N, H, W, C]")
    channels_first = len(shape) == 4 and shape[1] in CHANNEL_COUNTS
    if channels_first and shape[3] in CHANNEL_COUNTS:
        raise UserError(f"{has}, which is ambiguous: both NHWC and NCHW fit it")
    if len(shape) == 4 and not channels_first and shape[3] not in CHANNEL_COUNTS:
        raise UserError(f"{has}: neither axis 1 nor axis 3 has 1, 3 or 4 channels")
    if math.prod(shape[2:] if channels_first else shape[1:3]) > MAX_PIXELS:
        raise UserError(f"{has}, {_PAST_LIMIT}")
    if channels_first:
        return lambda rows: rows.transpose(0, 2, 3, 1)
    return lambda rows: rows[..., None] if rows.ndim == 3 else rows


def picture_layout(shape: tuple[int, ...]) -> Layout:
    """What turns one picture of this shape into HWC. Raises ValueError if it is not one picture."""
    sides = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    sides = (*sides, 1) if len(sides) == 2 else sides
    if len(sides) != 3 or 0 in sides or (sides[0] in CHANNEL_COUNTS) == (sides[2] in CHANNEL_COUNTS):
        raise ValueError(f"its shape, {list(shape)}, is not clearly one picture: HW, HWC or CHW")
    axes = (1, 2, 0) if sides[0] in CHANNEL_COUNTS else (0, 1, 2)
    if sides[axes[0]] * sides[axes[1]] > MAX_PIXELS:
        raise ValueError(f"refused: its shape, {list(shape)}, is {_PAST_LIMIT}")
    return lambda levels: levels.reshape(sides).transpose(axes)


def point_slices(array: Sliceable, path: Path) -> Iterator[np.ndarray]:
    """The rows, checked."""
    _check_numbers(array, path)
    if len(array.shape) != 2 or array.dtype.kind != "f":
        raise UserError(f"the MLP takes float points of shape [N, D]; {path} holds {array.dtype} {list(array.shape)}")
    for rows in slices(array):
        if not fits_float32(rows):
            raise UserError(f"{path} holds values that are not finite in float32")
        yield rows


def fits_float32(values: np.ndarray) -> bool:
    return float(np.abs(values).max()) <= float(np.finfo(np.float32).max)


def spread(array: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows, evenly spaced."""
    rows = []
    for index in np.linspace(0, len(array) - 1, min(count, len(array))).astype(np.int64):
        rows.append(np.array(array[index]))
        release_pages(array)
    return np.stack(rows)


def read_npy(path: Path) -> np.ndarray:
    """Mapped, not read."""
    with reading(path):
        return np.lib.format.open_memmap(path, mode="r")


def write_npy_header(file: BinaryIO, shape: tuple[int, ...], dtype: type = np.uint8) -> None:
    """numpy pads the header, so that it can be written again in place with another first dimension."""
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
