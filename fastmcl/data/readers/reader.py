"""What a file format gives the loader, and how it joins."""

import errno
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import Layout, Sliceable, slices
from fastmcl.data.cache import cache_folder, cache_key, file_version
from fastmcl.data.images.decode import image_shape
from fastmcl.data.images.value_range import Extent, Ranges
from fastmcl.data.labels import Labels
from fastmcl.data.old_runs import ReadingRules
from fastmcl.data.readers.containers import Container, Entry
from fastmcl.data.report import LoadReport, reading
from fastmcl.errors import UserError
from fastmcl.registry import Registry

_PASSING_FAULTS = (
    "EAGAIN", "EBUSY", "ECONNABORTED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "EIO", "EMFILE", "ENETDOWN",
    "ENETUNREACH", "ENFILE", "ENOMEM", "ENOTCONN", "EREMOTEIO", "ESTALE", "ETIMEDOUT", "EWOULDBLOCK",
)  # fmt: skip


class NoSamples(UserError):
    """The files are whole, but hold something else, such as labels or statistics."""


def stop_at_passing_fault(error: BaseException, name: str) -> None:
    """A run that skipped a sound file could not be resumed once the file could be read again."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and errno.errorcode.get(cause.errno or 0) in _PASSING_FAULTS:
            raise UserError(f"cannot read {name}: {cause.strerror}. Try again; if it lasts, remove the file") from error
        cause = cause.__cause__


def import_extra(module: str, extra: str, path: Path) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UserError(
            f"reading {path} needs {package}, which is fastmcl's extra [{extra}]: `pip install {package}`"
        ) from error


class Item(NamedTuple):
    name: str
    load: Callable[[], BinaryIO | np.ndarray]
    """Gives an image file or an HWC array, in any thread. An OSError skips the image."""
    size: int = 0
    """The bytes that it may hold in memory while it waits."""

    @contextmanager
    def opened(self) -> Iterator[BinaryIO | np.ndarray]:
        image = self.load()
        if isinstance(image, np.ndarray):
            yield image
        else:
            with image:
                yield image


@dataclass(frozen=True)
class ImageArray:
    """Images that are one array, and so can be read a block at a time."""

    path: Path
    array: Sliceable
    as_nhwc: Layout

    def blocks(self) -> Iterator[np.ndarray]:
        with reading(self.path):
            yield from map(self.as_nhwc, slices(self.array))

    def items(self) -> Iterator[Item]:
        for index, row in enumerate(row for block in self.blocks() for row in block):
            yield Item(f"{self.path.name} row {index}", partial(np.asarray, row), row.nbytes)


@dataclass(frozen=True)
class DataFiles:
    """Some of a container's files, and how they are to be read."""

    path: Path
    """What holds them, or the one file."""
    container: Container
    entries: list[Entry]
    settings: DataSettings
    points: bool = False
    report: LoadReport = field(default_factory=LoadReport)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def paths(self) -> list[Path]:
        return [self.container.path / entry.name for entry in self.entries]

    def only(self, names: Iterable[str]) -> "DataFiles":
        by_name = {entry.name: entry for entry in self.entries}
        return replace(self, entries=[by_name[name] for name in names])


class Reader(ABC):
    """A subclass gives `__len__`, and `items` for images or `points` for points. The rest is optional."""

    is_random_access = False
    """Whether `items` reads nothing until an item is loaded."""

    def __init__(self, files: DataFiles) -> None:
        self.files, self.path, self.settings, self.report = files, files.path, files.settings, files.report
        self.cache, self.rules = cache_folder(self.settings.cache), ReadingRules.of(self.settings)

    @abstractmethod
    def __len__(self) -> int: ...

    def items(self) -> Iterator[Item]:
        """Every image, in the same order each time."""
        if (array := self.image_array()) is None:
            raise UserError(f'{self.path} holds points, which need model.kind = "mlp"')
        return array.items()

    def points(self) -> Iterator[np.ndarray]:
        """`[N, D]` in the type that they are stored in, a slice at a time."""
        raise UserError(
            f'the MLP takes points, from an array or a CSV file, but {self.path} holds images; use model.kind = "dcgan"'
        )

    def labels(self) -> Labels | None:
        """None if the dataset has none. Raises UserError if it has some that cannot be used."""
        return None

    def captions(self) -> list[list[str]]:
        """Each sample's, unless there are none."""
        return []

    def names(self) -> list[str]:
        """Each sample's file, if the samples are files."""
        return []

    def version(self) -> Iterable[object]:
        """Values that change whenever the samples do, and are quick to get: the cache's key."""
        return [type(self).__name__, self.settings.key, *map(file_version, self.files.paths)]

    def image_array(self) -> ImageArray | None:
        """The images, if they are one array."""
        return None

    def mapped(self) -> np.ndarray | None:
        """The samples as they are stored, if they are one .npy file."""
        return None

    def holds_images(self) -> bool:
        """For a choice between these files and others beside them."""
        return True

    def sample_shape(self) -> tuple[int, ...]:
        """`(D,)` for points, or the height, width and channels of the first image that can be read."""
        for item in self.items():
            with suppress(OSError), item.opened() as source:
                return image_shape(source)
        raise UserError(f"none of the images in {self.path} could be read")

    def extent(self) -> Extent | None:
        """Of the values of `image_array`, if there is one and they are finite."""
        array, whole = self.image_array(), None
        for extent in map(Extent.of, array.blocks() if array else ()):
            if not extent.is_finite:
                return None
            whole = extent if whole is None else whole.including(extent)
            if whole.kind == "uint8" and whole.high > 1 and self.settings.range == "auto":
                break
        return whole

    def ranges(self) -> Ranges:
        return Ranges(None if self.settings.range == "auto" else self.settings.range)

    def cached(self, folder: str, suffix: str, *choices: object) -> Path:
        """Where the cache keeps something that is made from these files, by these choices."""
        return self.cache / folder / f"{cache_key(itertools.chain(choices, self.rules, self.version()))}{suffix}"


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    """As data.format spells it."""
    open: Callable[[DataFiles], Reader]
    suffixes: tuple[str, ...]
    """In lower case."""
    sniff: Callable[[bytes], bool] = lambda head: False
    """Recognises a file by its first bytes, if no format takes it by its name."""
    select: Callable[[DataFiles], list[Entry]] = lambda files: files.entries
    """Of the files with its suffixes, those that it takes."""
    find: Callable[[DataFiles], list[str]] = lambda files: []
    """Recognises a well-known dataset among all of a folder's files, before any format is chosen."""
    dataset_of: Callable[[str], str] = lambda name: name
    """Files for which this is the same are joined, as numbered files always are."""
    has_file_per_image: bool = False
    """Such files are read from archives too, and the reader chooses their split."""
    has_points: bool = False
    has_splits_inside: bool = False
    is_sharded: bool = False
    """All its files in a folder count as one dataset, and a few images beside them are previews."""
    is_last_resort: bool = False
    """Beside any other images, its files are only about them."""


FORMATS: Registry[Format] = Registry("format", "fastmcl.data.readers")
Opener = TypeVar("Opener", bound=Callable[[DataFiles], Reader])


def register_format(name: str, *suffixes: str, **options: Any) -> Callable[[Opener], Opener]:
    """Decorate a subclass of `Reader`, or a function that returns one. The options are those of `Format`.

    Of two formats with one suffix, the later is asked first.
    """
    if not suffixes:
        raise UserError('register_format needs a name and a suffix, as in @register_format("mine", ".mine")')

    def register(opener: Opener) -> Opener:
        FORMATS.add(name, Format(name, opener, tuple(map(str.lower, suffixes)), **options), opener.__module__)
        return opener

    return register
