"""Arrays too large to hold: reading and writing them in slices, and what their shapes mean."""

import itertools
import math
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, Protocol

import numpy as np

from fastmcl.data.report import reading
from fastmcl.errors import UserError
from fastmcl.files import atomic_file

CHANNEL_COUNTS = (1, 3, 4)
MAX_PIXELS = 80_000_000
PAST_LIMIT = f"past the limit of {MAX_PIXELS // 10**6} megapixels an image"
SLICE_BYTES = 2**22
MAX_ROUNDING = 2**-14
"""Of a coordinate's standard deviation. float32 rounds by more once the mean is about 1,000 of them from zero."""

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


def npy_shape(file: IO[bytes]) -> tuple[int, ...]:
    """From the header alone."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)[0]


def write_npy_header(file: BinaryIO, shape: tuple[int, ...], dtype: type = np.uint8) -> None:
    """numpy pads the header, so that it can be written again in place with another first dimension."""
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})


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
        raise UserError(f"{has}, which is ambiguous: one HWC image, or NHW. Save it as [N, H, W, C]")
    channels_first = len(shape) == 4 and shape[1] in CHANNEL_COUNTS
    if channels_first and shape[3] in CHANNEL_COUNTS:
        raise UserError(f"{has}, which is ambiguous: both NHWC and NCHW fit it")
    if len(shape) == 4 and not channels_first and shape[3] not in CHANNEL_COUNTS:
        raise UserError(f"{has}: neither axis 1 nor axis 3 has 1, 3 or 4 channels")
    if math.prod(shape[2:] if channels_first else shape[1:3]) > MAX_PIXELS:
        raise UserError(f"{has}, {PAST_LIMIT}")
    if channels_first:
        return lambda rows: rows.transpose(0, 2, 3, 1)
    return lambda rows: rows[..., None] if rows.ndim == 3 else rows


def as_one_image(shape: tuple[int, ...], read: Callable[[], np.ndarray]) -> np.ndarray:
    """HWC. The shape is checked before anything is read."""
    as_hwc, levels = one_image_layout(shape), read()
    if levels.dtype.kind not in "buif":
        raise ValueError(f"it holds {levels.dtype}, not numbers")
    return as_hwc(levels)


def one_image_layout(shape: tuple[int, ...]) -> Layout:
    """What turns one image of this shape into HWC. Raises ValueError if it is not one image."""
    sides = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    sides = (*sides, 1) if len(sides) == 2 else sides
    if len(sides) != 3 or 0 in sides or (sides[0] in CHANNEL_COUNTS) == (sides[2] in CHANNEL_COUNTS):
        raise ValueError(f"its shape, {list(shape)}, is not clearly one image: HW, HWC or CHW")
    axes = (1, 2, 0) if sides[0] in CHANNEL_COUNTS else (0, 1, 2)
    if sides[axes[0]] * sides[axes[1]] > MAX_PIXELS:
        raise ValueError(f"refused: its shape, {list(shape)}, is {PAST_LIMIT}")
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


class _Rounding:
    """What float32 does to each coordinate, against the coordinate's spread."""

    def __init__(self, origin: np.ndarray) -> None:
        self._origin = origin.astype(np.float64)  # Sums about zero would lose the very detail in question.
        self._count = 0
        self._sum, self._squares, self._error = np.zeros((3, len(origin)))

    def add(self, rows: np.ndarray) -> None:
        if rows.dtype.kind == "f" and rows.dtype.itemsize <= 4:
            return
        offsets = rows - self._origin
        self._count += len(rows)
        self._sum += np.einsum("ij->j", offsets)
        self._squares += np.einsum("ij,ij->j", offsets, offsets)
        self._error = np.maximum(self._error, np.abs(rows - rows.astype(np.float32)).max(0))

    def loses_detail(self) -> bool:
        count = max(self._count, 1)
        std = np.sqrt(np.maximum(self._squares / count - (self._sum / count) ** 2, 0))
        return bool(((std > 0) & (self._error > MAX_ROUNDING * std)).any())


def _write_points(parts: Iterator[np.ndarray], path: Path, dtype: type) -> _Rounding:
    first = next(parts)
    count, shape, rounding = 0, first.shape[1:], _Rounding(first[0])
    with atomic_file(path) as file:
        write_npy_header(file, (0, *shape), dtype)
        for rows in itertools.chain([first], parts):
            file.write(np.ascontiguousarray(rows, dtype).data)
            rounding.add(rows)
            count += len(rows)
        file.seek(0)
        write_npy_header(file, (count, *shape), dtype)
    return rounding


def write_points(read: Callable[[], Iterator[np.ndarray]], path: Path, may_be_float64: bool) -> None:
    """As float32, unless that loses their detail; then they are read a second time."""
    if _write_points(read(), path, np.float32).loses_detail() and may_be_float64:
        _write_points(read(), path, np.float64)
