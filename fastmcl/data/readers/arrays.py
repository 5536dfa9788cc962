"""Datasets that are stored as arrays: .npy, .npz, HDF5, and MNIST, CIFAR-10 and SVHN as they are published."""

import gzip
import heapq
import io
import math
import posixpath
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import Sliceable, images_layout, npy_shape, one_image_layout, point_slices, read_npy, slices
from fastmcl.data.cache import file_version
from fastmcl.data.images.value_range import Extent
from fastmcl.data.labels import Labels, joined, labels_from_array
from fastmcl.data.readers.containers import Container, Entry
from fastmcl.data.readers.detect import PROBED_FILES, choose_split, note_missing_shards, without_split
from fastmcl.data.readers.files import ImageFiles
from fastmcl.data.readers.named_arrays import NAMED_SUFFIXES, NamedArray, NamedArrays
from fastmcl.data.readers.reader import DataFiles, ImageArray, Item, Reader, register_format
from fastmcl.data.report import LoadReport, reading, some
from fastmcl.errors import UserError

CIFAR_RECORD = 1 + 3 * 32 * 32
CIFAR_BATCHES = 5
ENCODED_ROWS = 32


def _is_idx(name: str) -> bool:
    return re.search(r"(idx\d[-.]ubyte|\.idx\d?)(\.gz)?$", name.lower()) is not None


def _open_idx(path: Path) -> Any:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb")


def _idx_shape(file: BinaryIO) -> tuple[int, ...]:
    zeros, kind, ndim = struct.unpack(">HBB", file.read(4))
    if zeros != 0 or kind != 0x08:
        raise ValueError("it is not an idx file of unsigned bytes")
    return struct.unpack(f">{ndim}I", file.read(4 * ndim))


def _read_idx(path: Path) -> np.ndarray:
    with _open_idx(path) as file:
        shape, values = _idx_shape(file), np.frombuffer(file.read(), np.uint8)
    if values.size != math.prod(shape):
        raise ValueError(f"its header promises {math.prod(shape)} values, and it holds {values.size}")
    return values.reshape(shape)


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


def _labels_file(path: Path) -> Path | None:
    """The file beside an idx or .npy file that is named as its labels are: labels for images, and y for x."""
    names = (
        re.sub(r"images(.)idx3", r"labels\1idx1", path.name),
        re.sub(r"images|points", "labels", path.name),
        re.sub(r"(?<![A-Za-z])[xX](?=[_.-])", "y", path.name),
        re.sub(r"(?<![A-Za-z])X(?=[_.-])", "Y", path.name),
    )
    return next((path.with_name(name) for name in names if name != path.name and path.with_name(name).exists()), None)


class _ArrayFile:
    """A file that holds one array, with the samples along its first axis."""

    name = ""

    def __init__(self, path: Path) -> None:
        self.path, self._suffix = path, path.suffix.lower()

    def open(self) -> np.ndarray:
        with reading(self.path):
            return {".npy": read_npy, ".bin": _read_cifar, ".mat": _read_svhn}.get(self._suffix, _read_idx)(self.path)

    def shape(self) -> tuple[int, ...]:
        if not _is_idx(self.path.name):
            return self.open().shape
        with reading(self.path), _open_idx(self.path) as file:
            return _idx_shape(file)

    def files(self) -> list[Path]:
        return [self.path]

    def has_more_arrays(self) -> bool:
        """Whether a .npy file goes on past its array, as when np.save was called again on the open file."""
        array = self.open() if self._suffix == ".npy" else None
        return isinstance(array, np.memmap) and self.path.stat().st_size > array.offset + array.nbytes

    def labels(self, settings: DataSettings) -> Labels | None:
        with reading(self.path):
            if self._suffix == ".bin":
                return labels_from_array(np.fromfile(self.path, np.uint8)[::CIFAR_RECORD].copy(), "the batches")
            if self._suffix == ".mat":
                from scipy.io import loadmat

                digits = loadmat(self.path, variable_names=["y"]).get("y")  # SVHN calls the digit 0 class 10.
                return None if digits is None else labels_from_array(digits % 10, self.path.name)
        beside = _labels_file(self.path)
        return None if beside is None else labels_from_array(np.array(_ArrayFile(beside).open()), beside.name)

    def captions(self, key: str) -> None:
        return None


def _check_one_dataset(datasets: set[str], folder: Path) -> None:
    if len(datasets) > 1:
        raise UserError(f"{folder} holds several datasets ({some(sorted(datasets))}); give the path of one")


def _cifar_batches(names: list[str], split: str, folder: Path) -> list[str]:
    train = [name for name in names if re.search(r"(^|/)data_batch_\d+\.bin$", name, re.IGNORECASE)]
    if not train:
        return []
    _check_one_dataset(set(map(posixpath.dirname, train)), folder)
    test = [name for name in names if name == posixpath.join(posixpath.dirname(train[0]), "test_batch.bin")]
    chosen = {"train": train, "test": test, "all": train + test}.get(split)
    if not chosen:
        raise UserError(f'data.split is "{split}", but {folder} has no such batch')
    return chosen


def _find_published(files: DataFiles) -> list[str]:
    """The files of images in the wanted split, if they are laid out as MNIST, CIFAR-10 or SVHN is."""
    names, folder, split = files.names, files.path, files.settings.split
    if not folder.is_dir():
        return [name for name in names if _is_idx(name) or name.lower().endswith((".bin", ".mat"))]
    if files.points or files.settings.format not in ("auto", "arrays"):
        return []
    if not (chosen := _cifar_batches(names, split, folder)):
        idx = [name for name in names if _is_idx(name) and "label" not in posixpath.basename(name).lower()]
        found = [name for name in idx if f"{name}.gz" not in idx] or [x for x in names if x.endswith("_32x32.mat")]
        if not found:
            return []
        found = [name for name in found if posixpath.basename(name) != "extra_32x32.mat"] or found
        chosen = choose_split(found, split, folder, files.report)
        _check_one_dataset(set(map(without_split, chosen)), folder)
    note_missing_shards(chosen, folder, files.report, total=CIFAR_BATCHES if "data_batch" in chosen[0] else 0)
    return chosen


def _without_labels_files(files: DataFiles) -> list[Entry]:
    labels = set(map(_labels_file, files.paths))
    return [entry for entry, path in zip(files.entries, files.paths, strict=True) if path not in labels]


def _is_encoded(array: Sliceable) -> bool:
    """HDF5 can hold each image as the bytes of its file."""
    return len(array.shape) == 1 and array.dtype.kind in "OSV" and array.dtype.names is None


@register_format(
    "arrays",
    ".npy",
    *NAMED_SUFFIXES,
    select=_without_labels_files,
    find=_find_published,
    has_points=True,
    has_splits_inside=True,
)
class ArrayReader(Reader):
    def __init__(self, files: DataFiles) -> None:
        super().__init__(files)
        self._parts: list[_ArrayFile | NamedArray] = []
        for number, path in enumerate(files.paths):
            if path.suffix.lower() in NAMED_SUFFIXES:
                arrays, report = NamedArrays(path), LoadReport()
                self._parts += [NamedArray(arrays, name) for name in arrays.samples(self.settings, report)]
                self.report.lines += [] if number else report.lines  # Every shard would say the same.
                self.report.warnings += report.warnings
            else:
                self._parts.append(file := _ArrayFile(path))
                if file.has_more_arrays():
                    self.report.warnings.append(
                        f"left out what follows the first array in {path}; save them as one array"
                    )
        self.report.taken(some(f"{p.name} in {p.path.name}" if p.name else p.path.name for p in self._parts))

    def __len__(self) -> int:
        return sum(math.prod(part.shape()[:1]) for part in self._parts)

    def holds_images(self) -> bool:
        return any(len(part.shape()) > 2 or (part.name and len(part.shape()) == 1) for part in self._parts)

    def version(self) -> list[object]:
        return [(part.name, *map(file_version, part.files())) for part in self._parts]

    @cached_property
    def _only_array(self) -> ImageArray | None:
        """The types of several parts can differ, and each type has its own range."""
        path, array = self._parts[0].path, self._parts[0].open() if len(self._parts) == 1 else None
        return None if array is None or _is_encoded(array) else ImageArray(path, array, images_layout(array, path))

    def image_array(self) -> ImageArray | None:
        return self._only_array

    def items(self) -> Iterator[Item]:
        for part in self._parts:
            array = part.open() if self._only_array is None else self._only_array.array
            if not _is_encoded(array):
                yield from ImageArray(part.path, array, images_layout(array, part.path)).items()
                continue
            with reading(part.path):
                for index, content in enumerate(bytes(row) for rows in slices(array, ENCODED_ROWS) for row in rows):
                    yield Item(f"{part.path.name} row {index}", partial(io.BytesIO, content), len(content))

    def extent(self) -> Extent | None:
        if (extent := super().extent()) is None and self._only_array is not None:
            raise UserError(f"{self.path} holds values that are not finite")
        return extent

    def points(self) -> Iterator[np.ndarray]:
        for part in self._parts:
            if part.shape()[1:] != self._parts[0].shape()[1:]:
                raise UserError(f"{part.path} and {self._parts[0].path} hold points of different dimensions")
            with reading(part.path):
                yield from point_slices(part.open(), part.path)

    def mapped(self) -> np.ndarray | None:
        path = self._parts[0].path
        return read_npy(path) if len(self._parts) == 1 and path.suffix.lower() == ".npy" else None

    def sample_shape(self) -> tuple[int, ...]:
        shape = self._parts[0].shape()
        return shape[1:] if len(shape) == 2 else super().sample_shape()

    def labels(self) -> Labels | None:
        found = [labels for part in self._parts if (labels := part.labels(self.settings))]
        return joined(found) if found else None

    def captions(self) -> list[list[str]]:
        captions = []
        for part in self._parts:
            if (own := part.captions(self.settings.caption_key)) is None:
                return []
            captions += own
        return captions


def _is_npy_image(container: Container, entry: Entry) -> bool:
    with suppress(ValueError):
        shape = npy_shape(io.BytesIO(container.head(entry.name)))
        one_image_layout(shape)
        return len(shape) > 2 or max(shape) <= 8 * min(shape)  # Anything longer is a table of points or labels.
    return False


def _npy_images(files: DataFiles) -> list[Entry]:
    """The .npy files that each hold one image, if most do."""
    is_image = partial(_is_npy_image, files.container)
    probed = files.entries[:: max(1, len(files.entries) // PROBED_FILES)]
    if files.points or len(files.entries) == 1 or 2 * sum(map(is_image, probed)) <= len(probed):
        return []
    # Images such as mean.npy and std.npy must not hide a whole dataset beside them.
    largest = heapq.nlargest(PROBED_FILES, files.entries, key=lambda entry: entry.size)
    datasets = {entry for entry in largest if not is_image(entry)}
    return [entry for entry in files.entries if entry not in datasets]


register_format("npy-pictures", ".npy", select=_npy_images, has_file_per_image=True, is_sharded=True)(ImageFiles)
