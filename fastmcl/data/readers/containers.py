"""A folder or an archive, as a list of the files in it that are neither hidden nor fastmcl's own."""

import os
import posixpath
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fastmcl.data.cache import change_mark
from fastmcl.errors import UserError
from fastmcl.files import explaining

HEAD_BYTES = 256
MAX_MEMBER_BYTES = 2**30
"""An archive's member is held in memory to be decoded, so one that claims to be huge is refused unread."""
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TEXT_SUFFIXES = (".cls", ".json", ".jsonl", ".md", ".txt", ".xml")
CSV_SUFFIXES = (".csv", ".tsv")
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_RUN_MARKS = {"config.toml", ".lock"}
_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.(bin|json|lock|np[yz])")
_CACHE_FOLDERS = ("captions", "decoded", "digests", "listings", "statistics")


class Entry(NamedTuple):
    name: str
    """The path inside the container, with forward slashes."""
    size: int
    version: int
    """Changes with the content: a time for a file, a checksum for a zip's member."""


class Container:
    is_archive = False
    is_random_access = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[Entry] = []
        self.own_folders: list[str] = []
        """The runs and caches that were passed over."""
        self.aliases: list[str] = []
        """Links to folders that are taken under another name."""
        self.unread: list[str] = []
        """What may have been data, each as "name: cause"."""

    def open(self, name: str) -> BinaryIO:
        """Raises OSError."""
        return (self.path / name).open("rb")

    def head(self, name: str) -> bytes:
        """The first bytes, which show the format, or none if the file cannot be read."""
        try:
            with self.open(name) as file:
                return file.read(HEAD_BYTES)
        except OSError as error:
            self.unread.append(f"{name}: {error.strerror or error}")
            return b""

    def openers(self, names: Iterable[str]) -> Iterator[Callable[[], BinaryIO]]:
        """For names in the order of `entries`, a function that opens each from any thread."""
        return (partial(self.open, name) for name in names)

    def samples_among(self, images: list[str], key: str) -> list[str]:
        """Where a sample can have several image files, one for each. `key` is data.key."""
        return images


class Archives(Container):
    """`path` is the one archive, or the folder of several; then each member's name starts with its archive's."""

    is_archive = True

    def visible_members(self, shard: Path, names: Collection[str]) -> dict[str, str]:
        """Of one archive's files, those that may be data, each with its name in the container."""
        prefix = "" if shard == self.path else f"{shard.relative_to(self.path).as_posix()}/"
        visible, runs = split_members(names)
        self.own_folders += [prefix + run for run in runs]
        return {name: prefix + name for name in visible}


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_NAMES


def webdataset_key(name: str) -> tuple[str, str]:
    """The sample and the field, which WebDataset divides at the file name's first dot."""
    folder, base = posixpath.split(name)
    sample, _, field = base.partition(".")
    return posixpath.join(folder, sample), field


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part == "__MACOSX"


def split_members(names: Collection[str]) -> tuple[list[str], list[str]]:
    """Of an archive's files, those that may be data; and the run folders among the rest."""
    locks = [posixpath.dirname(name) for name in names if posixpath.basename(name) == ".lock"]
    runs = [folder for folder in locks if folder and f"{folder}/config.toml" in names]
    inside = tuple(f"{folder}/" for folder in runs)
    return [name for name in names if not name.startswith(inside) and not any(map(_is_hidden, name.split("/")))], runs


def _is_own(folder: Path, names: set[str]) -> bool:
    in_cache = folder.name in _CACHE_FOLDERS and any(map(_CACHE_FILE.fullmatch, names))
    return in_cache or names >= _RUN_MARKS


def _version(status: os.stat_result, target: object) -> int:
    """A link can be turned to another file of the same size and age."""
    return change_mark(status) ^ zlib.crc32(os.fsencode(str(target)))


class Folder(Container):
    def __init__(self, path: Path, cache: Path | None = None, links_last: bool = True) -> None:
        """A file counts as a folder that holds only it. With `links_last`, a link never renames a real sub-folder."""
        super().__init__(path if path.is_dir() else path.parent)
        self._cache_folders = () if cache is None else (cache.resolve(), cache.resolve() / "downloads")
        self._links_last = links_last
        self._links: list[tuple[Path, str]] = []
        self._seen: set[Path] = set()
        if not path.is_dir():
            self.entries = [Entry(path.name, path.stat().st_size, _version(path.stat(), path.resolve()))]
            return
        self.entries = list(self._walk(path, ""))
        while self._links:
            # Of several links to one folder, the one that bears the folder's own name comes first.
            links, self._links = sorted(self._links, key=lambda link: link[0].resolve().name != link[0].name), []
            self.entries += (entry for link in links for entry in self._walk(*link))
        self.entries.sort()

    def _walk(self, folder: Path, prefix: str) -> Iterator[Entry]:
        if (target := folder.resolve()) in self._seen:  # Links are followed, but never in a circle.
            self.aliases.append(prefix.removesuffix("/"))
            return
        self._seen.add(target)
        with explaining("list", folder), os.scandir(folder) as listing:
            items = {item.name: item for item in listing}
        if not prefix and items.keys() >= _RUN_MARKS:
            raise UserError(f"{folder} is a run's folder, not a dataset")
        if prefix and (_is_own(folder, set(items)) or target in self._cache_folders):
            self.own_folders.append(prefix.removesuffix("/"))
            return
        for item in (items[name] for name in sorted(items) if not _is_hidden(name)):
            try:
                is_folder, is_file, status = item.is_dir(), item.is_file(), item.stat()
            except OSError:  # A broken link is listed, so that it is reported.
                yield Entry(prefix + item.name, 0, 0)
                continue
            if is_file:
                place = os.path.realpath(item) if item.is_symlink() else target
                yield Entry(prefix + item.name, status.st_size, _version(status, place))
            elif is_folder and item.is_symlink() and self._links_last:
                self._links.append((Path(item.path), f"{prefix}{item.name}/"))
            elif is_folder:
                yield from self._walk(Path(item.path), f"{prefix}{item.name}/")
