"""A set that is stored as whole arrays: .npy, .npz, HDF5, idx, CIFAR-10's batches or SVHN's .mat."""

import io
import math
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data import named_arrays
from fastmcl.data.account import Account, some
from fastmcl.data.array_files import array_shape, has_more_arrays, read_array, read_labels, reading_arrays
from fastmcl.data.arrays import Sliceable, images_layout, point_slices, slices
from fastmcl.data.cache import file_version
from fastmcl.data.captions import as_texts, tidy
from fastmcl.data.labels import Labels, joined, labels_from_array, with_names
from fastmcl.data.named_arrays import NamedArrays
from fastmcl.data.one_array import ImageArray
from fastmcl.data.ranges import Extent
from fastmcl.data.source import Item, Source
from fastmcl.errors import UserError

ENCODED_ROWS = 32
T = TypeVar("T")


class _Part(NamedTuple):
    path: Path
    file: NamedArrays | None = None
    name: str = ""

    def open(self) -> Sliceable:
        return read_array(self.path) if self.file is None else self.file.open(self.name)

    def shape(self) -> tuple[int, ...]:
        return array_shape(self.path) if self.file is None else self.file.shapes[self.name]

    def files(self) -> list[Path]:
        return [self.path] if self.file is None else self.file.files(self.name)

    def labels(self, settings: DataSettings) -> Labels | None:
        if self.file is None:
            found = read_labels(self.path)
            return None if found is None else labels_from_array(*found)
        if (name := self.file.labels(self.name, settings.label_key)) is None:
            return None
        labels = labels_from_array(self.file.read(name), f"{name} in {self.path.name}")
        # A column that the user chose, such as "colour", need not be the one that the file's list names.
        names = self.file.class_names(name) if named_arrays.is_usual_label(name) and not settings.legacy else None
        return (names and with_names(labels, names)) or labels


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
                own = Account()
                names = arrays.samples(settings, own)
                account.lines += own.lines if file == files[0] else []
                account.warnings += own.warnings
                self._parts += [_Part(file, arrays, name) for name in names]
            else:
                self._parts.append(_Part(file))
                if has_more_arrays(file):
                    account.warnings.append(f"left out what follows the first array in {file}; save them as one array")
        account.taken(some(f"{p.name} in {p.path.name}" if p.name else p.path.name for p in self._parts))

    def __len__(self) -> int:
        return sum(math.prod(part.shape()[:1]) for part in self._parts)

    def holds_images(self) -> bool:
        return any(len(part.shape()) > 2 or (part.name and len(part.shape()) == 1) for part in self._parts)

    def version(self) -> list[object]:
        return [(part.name, *map(file_version, part.files())) for part in self._parts]

    def files(self) -> list[Path]:
        return [file for part in self._parts for file in part.files()]

    def _images(self, part: _Part, array: Sliceable) -> ImageArray:
        return ImageArray(part.path, array, images_layout(array, part.path), self._settings.range != "auto")

    @cached_property
    def _only_array(self) -> ImageArray | None:
        """The types of several parts can differ, and each type has its own range."""
        array = self._parts[0].open() if len(self._parts) == 1 else None
        return None if array is None or _is_encoded(array) else self._images(self._parts[0], array)

    def blocks(self) -> Iterator[np.ndarray] | None:
        return None if self._only_array is None else self._explained(self._only_array.blocks())

    def _explained(self, parts: Iterator[T]) -> Iterator[T]:
        with reading_arrays(self._parts[0].path):
            yield from parts

    def items(self) -> Iterator[Item]:
        if self._only_array is not None:
            yield from self._explained(self._only_array.items())
            return
        for part in self._parts:
            array = part.open()
            with reading_arrays(part.path):
                if _is_encoded(array):
                    contents = (bytes(row) for rows in slices(array, ENCODED_ROWS) for row in rows)
                    for index, content in enumerate(contents):
                        yield Item(f"{part.path.name} row {index}", partial(io.BytesIO, content), len(content))
                else:
                    yield from self._images(part, array).items()

    def extent(self) -> Extent | None:
        if self._only_array is None:
            return None
        with reading_arrays(self._parts[0].path):
            if (extent := self._only_array.extent()) is None:
                raise UserError(f"{self._parts[0].path} holds values that are not finite")
        return extent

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
        found = [labels for part in self._parts if (labels := part.labels(self._settings))]
        return joined(found) if found else None

    def captions(self) -> list[list[str]] | None:
        captions: list[list[str]] = []
        for path, file, samples in self._parts:
            if file is None or (name := file.captions(samples, self._settings.caption_key)) is None:
                return None
            if file.shapes[name][:1] != file.shapes[samples][:1]:
                raise UserError(f"{name} in {path} has shape {list(file.shapes[name])}, not a row for each image")
            captions += [tidy(as_texts(row, f"in {name} of {path}")) for row in file.read(name).tolist()]
        return captions
