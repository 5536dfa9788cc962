"""A set that is stored as whole arrays: .npy, .npz, HDF5, idx, CIFAR-10's batches or SVHN's .mat."""

import io
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data import named_arrays
from fastmcl.data.account import Account, some
from fastmcl.data.array_files import read_array, read_labels, reading_arrays
from fastmcl.data.arrays import Sliceable, images_layout, point_slices, slices
from fastmcl.data.cache import file_version
from fastmcl.data.captions import as_texts, tidy
from fastmcl.data.labels import Labels, labels_from_array
from fastmcl.data.named_arrays import NamedArrays
from fastmcl.data.ranges import Extent
from fastmcl.data.source import Item, Source
from fastmcl.errors import UserError

ENCODED_ROWS = 32


class _Part(NamedTuple):
    path: Path
    file: NamedArrays | None = None
    name: str = ""

    def open(self) -> Sliceable:
        return read_array(self.path) if self.file is None else self.file.open(self.name)

    def shape(self) -> tuple[int, ...]:
        return self.open().shape if self.file is None else self.file.shapes[self.name]

    def labels(self, key: str) -> Labels | None:
        if self.file is None:
            found = read_labels(self.path)
            return None if found is None else labels_from_array(*found)
        name = self.file.labels(self.name, key)
        return None if name is None else labels_from_array(self.file.read(name), f"{name} in {self.path.name}")


def _is_encoded(array: Sliceable) -> bool:
    """HDF5 can hold each picture as the bytes of its file."""
    return len(array.shape) == 1 and array.dtype.kind in "OSV" and array.dtype.names is None


class ArraySet(Source):
    def __init__(self, path: Path, files: list[Path], settings: DataSettings, account: Account) -> None:
        super().__init__(path, account)
        self._settings = settings
        self._parts: list[_Part] = []
        for file in files:
            if file.suffix.lower() in named_arrays.SUFFIXES:
                arrays = NamedArrays(file)
                names = arrays.samples(settings, account if file == files[0] else Account())
                self._parts += [_Part(file, arrays, name) for name in names]
            else:
                self._parts.append(_Part(file))
        account.taken(some(f"{p.name} in {p.path.name}" if p.name else p.path.name for p in self._parts))

    def __len__(self) -> int:
        return sum(math.prod(part.shape()[:1]) for part in self._parts)

    def holds_images(self) -> bool:
        return any(len(part.shape()) > 2 or (part.name and len(part.shape()) == 1) for part in self._parts)

    def version(self) -> list[object]:
        return [(*file_version(part.path), part.name) for part in self._parts]

    def files(self) -> list[Path]:
        return [part.path for part in self._parts]

    def items(self) -> Iterator[Item]:
        for part in self._parts:
            array = part.open()
            with reading_arrays(part.path):
                if _is_encoded(array):
                    contents = (bytes(row) for rows in slices(array, ENCODED_ROWS) for row in rows)
                    for index, content in enumerate(contents):
                        yield Item(f"{part.path.name} row {index}", partial(io.BytesIO, content), len(content))
                else:
                    as_nhwc = images_layout(array, part.path)
                    for index, row in enumerate(row for rows in slices(array) for row in as_nhwc(rows)):
                        yield Item(f"{part.path.name} row {index}", partial(np.asarray, row), row.nbytes)

    def extent(self) -> Extent | None:
        if len(self._parts) > 1:  # Their types can differ, and each type has its own range.
            return None
        path, array = self._parts[0].path, self._parts[0].open()
        if _is_encoded(array):
            return None
        images_layout(array, path)
        whole = None
        with reading_arrays(path):
            for extent in map(Extent.of, slices(array)):
                if not extent.is_finite:
                    raise UserError(f"{path} holds values that are not finite")
                whole = extent if whole is None else whole.including(extent)
                if whole.kind == "uint8" and whole.high > 1 and self._settings.range == "auto":
                    break
        return whole

    def points(self) -> Iterator[np.ndarray]:
        for part in self._parts:
            if part.shape()[1:] != self._parts[0].shape()[1:]:
                raise UserError(f"{part.path} and {self._parts[0].path} hold points of different dimensions")
            with reading_arrays(part.path):
                yield from point_slices(part.open(), part.path)

    def mapped(self) -> np.ndarray | None:
        path = self._parts[0].path
        return read_array(path) if len(self._parts) == 1 and path.suffix.lower() == ".npy" else None

    def sample_shape(self) -> tuple[int, ...]:
        shape = self._parts[0].shape()
        return shape[1:] if len(shape) == 2 else super().sample_shape()

    def labels(self) -> Labels | None:
        found = [labels for part in self._parts if (labels := part.labels(self._settings.label_key))]
        if not found:
            return None
        values, present = np.concatenate([x.values for x in found]), np.concatenate([x.present for x in found])
        return Labels(values, present, some(dict.fromkeys(labels.origin for labels in found), 2))

    def captions(self) -> list[list[str]] | None:
        captions: list[list[str]] = []
        for path, file, samples in self._parts:
            if file is None or (name := file.captions(samples, self._settings.caption_key)) is None:
                return None
            if file.shapes[name][:1] != file.shapes[samples][:1]:
                raise UserError(f"{name} in {path} has shape {list(file.shapes[name])}, not a row for each image")
            captions += [tidy(as_texts(row, f"in {name} of {path}")) for row in file.read(name).tolist()]
        return captions
