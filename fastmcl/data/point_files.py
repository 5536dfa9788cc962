"""Writing points to a .npy file, as float32 unless that would lose their detail."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fastmcl.data.array_files import write_npy_header
from fastmcl.files import atomic_file

MAX_ROUNDING = 2**-14
"""Of a coordinate's standard deviation. float32 rounds by more once the mean is about 1,000 of them from zero."""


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


def _write(slices: Iterator[np.ndarray], path: Path, dtype: type) -> _Rounding:
    first = next(slices)
    count, shape, rounding = 0, first.shape[1:], _Rounding(first[0])
    with atomic_file(path) as file:
        write_npy_header(file, (0, *shape), dtype)
        for rows in itertools.chain([first], slices):
            file.write(np.ascontiguousarray(rows, dtype).data)
            rounding.add(rows)
            count += len(rows)
        file.seek(0)
        write_npy_header(file, (count, *shape), dtype)
    return rounding


def write_points(slices: Callable[[], Iterator[np.ndarray]], path: Path, always_float32: bool = False) -> None:
    """Points that turn out to need float64 are read a second time."""
    if _write(slices(), path, np.float32).loses_detail() and not always_float32:
        _write(slices(), path, np.float64)
