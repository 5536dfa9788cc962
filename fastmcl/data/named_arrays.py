"""Files of named arrays, .npz and HDF5, and which of their arrays are the samples, the labels and the captions."""

import posixpath
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account, some
from fastmcl.data.array_files import reading_arrays
from fastmcl.data.arrays import Sliceable
from fastmcl.data.extras import import_extra
from fastmcl.data.hdf5_links import files_behind, linked_nodes
from fastmcl.data.keys import CAPTION_KEYS, LABEL_KEYS, named_key
from fastmcl.data.picture_formats import npy_shape
from fastmcl.data.source import NoSamples
from fastmcl.data.splits import choose_split, split_words, without_split
from fastmcl.errors import UserError

SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf")
SAMPLE_NAMES = ("images", "points", "x", "data", "image", "imgs")
LABEL_NAMES = (*LABEL_KEYS, "y", "classes", "targets")
CLASS_LISTS = ("classes", "class_names", "classnames", "label_names", "target_names", "categories")


def _role(name: str) -> str:
    """What an array's name says apart from its group and its split: "y" for data/y_train."""
    return without_split(posixpath.basename(name)).strip("*_-").lower()


def is_usual_label(name: str) -> bool:
    return _role(name) in (*LABEL_NAMES, "arr_1")


class NamedArrays:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._hdf5 = None
        self._broken_links: list[str] = []
        with reading_arrays(path):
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
        for name, node in linked_nodes(self._hdf5):
            if isinstance(node, str):
                self._broken_links.append(f"{name} in {self.path} is a link into {node}, which is missing")
            elif node.shape is not None:
                self.shapes[name] = node.shape

    def files(self, name: str) -> list[Path]:
        """All the files that hold an array."""
        with reading_arrays(self.path):
            found = dict.fromkeys([self.path, *([] if self._hdf5 is None else files_behind(self._hdf5[name]))])
        if missing := [message for message in found if isinstance(message, str)]:
            raise UserError(some(missing, 3))
        return list(map(Path, found))

    def open(self, name: str) -> Sliceable:
        """An HDF5 dataset stays on the disk, and an array of an .npz is read whole."""
        with reading_arrays(self.path):
            if self._hdf5 is not None:
                return self._hdf5[name]
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return archive[name]

    def read(self, name: str) -> np.ndarray:
        """A small array, whole, with bytes as text."""
        self.files(name)  # Refuses a virtual dataset that lacks a source.
        with reading_arrays(self.path):
            array = np.asarray(self.open(name)[()])
            if array.dtype.kind == "O" and all(isinstance(value, bytes) for value in array.flat):
                array = array.astype(bytes)
            return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array

    def samples(self, settings: DataSettings, account: Account) -> list[str]:
        """One array, or one for each split."""
        account.warnings += self._broken_links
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
        names = choose_split(names, settings.split, self.path, account, noun="arrays")
        if usual:
            first = min(SAMPLE_NAMES.index(_role(name)) for name in names)
            names = [name for name in names if _role(name) == SAMPLE_NAMES[first]]
            names = [name for name in names if not split_words(name)] or names  # images, not test_images.
        if len(set(map(without_split, names))) > 1:
            raise UserError(
                f"it is unclear which of {some(names)} in {self.path} holds the samples; choose one with data.key"
            )
        return names

    def _beside(self, samples: str, usual: Collection[str], given: str, setting: str) -> str | None:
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

    def labels(self, samples: str, key: str) -> str | None:
        if not key and samples == "arr_0" and len(self.shapes.get("arr_1", ())) == 1:
            return "arr_1"  # As np.savez(file, images, labels) names them.
        return self._beside(samples, LABEL_NAMES, key, "data.label_key")

    def class_names(self, labels: str) -> list[str] | None:
        """The list of names that the array `labels` numbers."""
        lists = [name for name in self.shapes if _role(name) in CLASS_LISTS and len(self.shapes[name]) == 1]
        for name in sorted(lists, key=lambda name: -len(posixpath.commonprefix([name, labels]))):
            if name != labels:
                with suppress(UserError):  # A pickled list is never read.
                    if (names := self.read(name)).dtype.kind == "U":
                        return names.tolist()
        return None

    def captions(self, samples: str, key: str) -> str | None:
        return self._beside(samples, CAPTION_KEYS, key, "data.caption_key")
