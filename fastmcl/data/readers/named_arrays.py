"""Files of named arrays, .npz and HDF5, and which of their arrays are the samples, the labels and the captions."""

import posixpath
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import Sliceable, npy_shape
from fastmcl.data.labels import CAPTION_KEYS, LABEL_KEYS, Labels, as_captions, labels_from_array, named_key, with_names
from fastmcl.data.old_runs import ReadingRules
from fastmcl.data.readers.detect import choose_split, split_words, without_split
from fastmcl.data.readers.reader import NoSamples, import_extra
from fastmcl.data.report import LoadReport, reading, some
from fastmcl.errors import UserError

NAMED_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf")
SAMPLE_NAMES = ("images", "points", "x", "data", "image", "imgs")
LABEL_NAMES = (*LABEL_KEYS, "y", "classes", "targets")
CLASS_LISTS = ("classes", "class_names", "classnames", "label_names", "target_names", "categories")
MAX_LINK_DEPTH = 8


def _linked_nodes(group: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every array by name, through external links too. A link that leads nowhere comes as the file that it names."""
    nodes = [("", group)]
    group.visititems(lambda name, node: nodes.append((name, node)))
    for name, node in nodes:
        if hasattr(node, "shape"):
            yield prefix + name, node
            continue
        for key in node:
            if (file := getattr(node.get(key, getlink=True), "filename", None)) is None:
                continue
            place, target = f"{prefix}{name}/{key}" if name else prefix + key, node.get(key)
            if target is None or hasattr(target, "shape"):
                yield place, file if target is None else target
            elif depth < MAX_LINK_DEPTH:
                yield from _linked_nodes(target, f"{place}/", depth + 1)


def _virtual_sources(name: str, holder: Path) -> list[Path]:
    """Where the HDF5 library looks for a virtual dataset's source. %b stands for a number."""
    if name == ".":
        return [holder]
    places = (holder.parent / name, Path(name), holder.parent / Path(name).name)
    if "%b" in name:
        return sorted(file for place in places[:2] for file in place.parent.glob(place.name.replace("%b", "*")))
    return [place for place in places if place.is_file()][:1]


def _files_behind(dataset: Any, depth: int = 0) -> Iterator[Path | str]:
    """The files that hold a dataset's values. A missing source, which HDF5 reads as blank rows, comes as a message.

    An exception would keep the dataset open in its traceback, and with it the old versions of its sources.
    """
    holder = Path(dataset.file.filename)
    yield holder
    yield from (Path(name) for name, _, _ in dataset.external or ())
    if not dataset.is_virtual or depth == MAX_LINK_DEPTH:
        return
    for name, inner in dict.fromkeys((source.file_name, source.dset_name) for source in dataset.virtual_sources()):
        missing = f"{dataset.name} in {holder} takes rows from {inner} in {name}, which is missing"
        if not (files := _virtual_sources(name, holder)):
            yield missing
        for path in files:
            with import_extra("h5py", "hdf5", path).File(path, "r") as file:
                yield from (
                    _files_behind(file[inner], depth + 1) if inner in file else [path if "%b" in inner else missing]
                )


def _role(name: str) -> str:
    """What an array's name says apart from its group and its split: "y" for data/y_train."""
    return without_split(posixpath.basename(name)).strip("*_-").lower()


class NamedArrays:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._hdf5 = None
        self._broken_links: list[str] = []
        with reading(path):
            if path.suffix.lower() == ".npz":
                self._list_npz()
            else:
                self._hdf5 = import_extra("h5py", "hdf5", path).File(path, "r")
                self._list_hdf5()

    def _list_npz(self) -> None:
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.namelist():
                if member.endswith(".npy"):
                    with archive.open(member) as file:
                        self.shapes[member.removesuffix(".npy")] = npy_shape(file)

    def _list_hdf5(self) -> None:
        for name, node in _linked_nodes(self._hdf5):
            if isinstance(node, str):
                self._broken_links.append(f"{name} in {self.path} is a link into {node}, which is missing")
            elif node.shape is not None:
                self.shapes[name] = node.shape

    def files(self, name: str) -> list[Path]:
        """All the files that hold an array."""
        with reading(self.path):
            found = dict.fromkeys([self.path, *([] if self._hdf5 is None else _files_behind(self._hdf5[name]))])
        if missing := [message for message in found if isinstance(message, str)]:
            raise UserError(some(missing, 3))
        return list(map(Path, found))

    def open(self, name: str) -> Sliceable:
        """An HDF5 dataset stays on the disk, and an array of an .npz is read whole."""
        with reading(self.path):
            if self._hdf5 is not None:
                return self._hdf5[name]
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return archive[name]

    def read(self, name: str) -> np.ndarray:
        """A small array, whole, with bytes as text."""
        self.files(name)  # Refuses a virtual dataset that lacks a source.
        with reading(self.path):
            array = np.asarray(self.open(name)[()])
            if array.dtype.kind == "O" and all(isinstance(value, bytes) for value in array.flat):
                array = array.astype(bytes)
            return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array

    def samples(self, settings: DataSettings, report: LoadReport) -> list[str]:
        """One array, or one for each split."""
        report.warnings += self._broken_links
        if settings.key:
            return [named_key(self.shapes, settings.key.lstrip("/"), "data.key", self.path)]
        if {"mu", "sigma"} <= self.shapes.keys() and not any(_role(name) in SAMPLE_NAMES for name in self.shapes):
            raise NoSamples(
                f"{self.path} holds saved FID statistics (mu and sigma), not samples. Only `eval --data` takes those"
            )
        usual = [name for name in self.shapes if _role(name) in SAMPLE_NAMES]
        tables = [name for name, shape in self.shapes.items() if len(shape) >= 2]
        tables = [name for name in tables if _role(name) not in (*LABEL_NAMES, *CAPTION_KEYS)]
        names = usual or [name for name in tables if len(self.shapes[name]) >= 3] or tables
        if not names:
            advice = some(self._broken_links) or "data.key names one"
            raise NoSamples(f"{self.path} has no array of samples (it has [{some(self.shapes)}]); {advice}")
        names = choose_split(names, settings.split, self.path, report, noun="arrays")
        if usual:
            first = min(SAMPLE_NAMES.index(_role(name)) for name in names)
            names = [name for name in names if _role(name) == SAMPLE_NAMES[first]]
            names = [name for name in names if not split_words(name)] or names  # images, not test_images.
        if len(set(map(without_split, names))) > 1:
            raise UserError(
                f"it is unclear which of {some(names)} in {self.path} holds the samples; choose one with data.key"
            )
        return names

    def beside(self, samples: str, usual: Collection[str], given: str, setting: str) -> str | None:
        """The array that goes with `samples`: the one that a setting names, or else one with a usual name."""
        if given:
            return named_key(self.shapes, given.lstrip("/"), setting, self.path)
        found = [name for name in self.shapes if _role(name) in usual]
        found = [name for name in found if split_words(name) == split_words(samples)] or [
            name for name in found if split_words(name) | split_words(samples) == {"train"}
        ]
        found = [name for name in found if posixpath.dirname(name) == posixpath.dirname(samples)] or found
        # "classes" is often the list of the classes' names.
        found = [name for name in found if self.shapes[name][:1] == self.shapes[samples][:1]] or found[:1]
        if len(found) > 1:
            raise UserError(f"{self.path} has {' and '.join(found)}; choose one with {setting}")
        return found[0] if found else None

    def class_names(self, labels: str) -> list[str] | None:
        """The list of names that the array `labels` numbers."""
        lists = [name for name in self.shapes if _role(name) in CLASS_LISTS and len(self.shapes[name]) == 1]
        for name in sorted(lists, key=lambda name: -len(posixpath.commonprefix([name, labels]))):
            if name != labels:
                with suppress(UserError):  # A pickled list is never read.
                    if (names := self.read(name)).dtype.kind == "U":
                        return names.tolist()
        return None


class NamedArray(NamedTuple):
    """One array of samples in such a file."""

    file: NamedArrays
    name: str

    @property
    def path(self) -> Path:
        return self.file.path

    def open(self) -> Sliceable:
        return self.file.open(self.name)

    def shape(self) -> tuple[int, ...]:
        return self.file.shapes[self.name]

    def files(self) -> list[Path]:
        return self.file.files(self.name)

    def labels(self, settings: DataSettings) -> Labels | None:
        if not settings.label_key and self.name == "arr_0" and len(self.file.shapes.get("arr_1", ())) == 1:
            name: str | None = "arr_1"  # As np.savez(file, images, labels) names them.
        else:
            name = self.file.beside(self.name, LABEL_NAMES, settings.label_key, "data.label_key")
        if name is None:
            return None
        labels = labels_from_array(self.file.read(name), f"{name} in {self.path.name}")
        # A column that the user chose, such as "colour", need not be the one that the file's list names.
        is_named = _role(name) in (*LABEL_NAMES, "arr_1") and ReadingRules.of(settings).names_classes
        names = self.file.class_names(name) if is_named else None
        return (names and with_names(labels, names)) or labels

    def captions(self, key: str) -> list[list[str]] | None:
        if (name := self.file.beside(self.name, CAPTION_KEYS, key, "data.caption_key")) is None:
            return None
        if (shape := self.file.shapes[name])[:1] != self.shape()[:1]:
            raise UserError(f"{name} in {self.path} has shape {list(shape)}, not a row for each image")
        return [as_captions(row, f"in {name} of {self.path}") for row in self.file.read(name).tolist()]
