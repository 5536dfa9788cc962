"""Folders and zips, as lists of the files in them that are neither hidden nor fastmcl's own."""

import io
import os
import posixpath
import re
import threading
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from fastmcl.data.cache import change_mark
from fastmcl.errors import UserError
from fastmcl.files import explaining

HEAD_BYTES = 256
MAX_MEMBER_BYTES = 2**30
"""An archive's member is held in memory to be decoded, so one that claims to be huge is refused unread."""
_RUN_MARKS = {"config.toml", ".lock"}
_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.(bin|json|lock|np[yz])")
_CACHE_FOLDERS = ("captions", "decoded", "digests", "listings", "statistics")


class Entry(NamedTuple):
    name: str
    """The path inside the container, with forward slashes."""
    size: int
    version: int
    """Changes with the content: a time for a file, a checksum for a zip's member."""


class Container(ABC):
    path: Path
    entries: list[Entry]
    own_folders: list[str]
    """The runs and caches that were passed over."""
    unread: list[str]
    """What may have been data, each as "name: cause"."""
    is_random_access = True

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Raises OSError."""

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

    @abstractmethod
    def files(self, names: Iterable[str]) -> Iterable[Path]:
        """The files on the disk that hold these."""


def shard_prefix(shard: Path, holder: Path) -> str:
    return "" if shard == holder else f"{shard.relative_to(holder).as_posix()}/"


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part == "__MACOSX"


def visible_members(names: Collection[str]) -> tuple[list[str], list[str]]:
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
        self.own_folders, self.unread = [], []
        self.aliases: list[str] = []
        """Links to folders that are taken under another name."""
        self._cache_folders = () if cache is None else (cache.resolve(), cache.resolve() / "downloads")
        self._links_last = links_last
        self._links: list[tuple[Path, str]] = []
        self._seen: set[Path] = set()
        if not path.is_dir():
            self.path = path.parent
            self.entries = [Entry(path.name, path.stat().st_size, _version(path.stat(), path.resolve()))]
            return
        self.path, self.entries = path, list(self._walk(path, ""))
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
            raise UserError(f"{folder} is a run's folder, not a set")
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

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def files(self, names: Iterable[str]) -> Iterable[Path]:
        return (self.path / name for name in names)


class Zips(Container):
    def __init__(self, path: Path, shards: list[Path]) -> None:
        """`path` is the one zip, or the folder of several; then each member's name starts with its zip's."""
        self.path, self.own_folders, self.unread = path, [], []
        self._shards, self._lock = shards, threading.Lock()
        self._members: dict[str, tuple[zipfile.ZipFile, zipfile.ZipInfo]] = {}
        for shard in shards:
            self._add(shard, shard_prefix(shard, path))
        self.entries = sorted(Entry(name, info.file_size, info.CRC) for name, (_, info) in self._members.items())

    def _add(self, shard: Path, prefix: str) -> None:
        try:
            with explaining("read", shard), shard.open("rb") as file:
                archive, begins_as_zip = zipfile.ZipFile(shard), file.read(4) == b"PK\3\4"
        except zipfile.BadZipFile as error:
            raise UserError(f"{shard} is not a whole zip file: {error}") from error
        start = min((member.header_offset for member in archive.infolist()), default=0)
        if start and begins_as_zip:
            self.unread.append(f"the first {start:,} bytes of {shard.name}: of joined zips only the last can be read")
        members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
        names, runs = visible_members(members)
        self.own_folders += [prefix + run for run in runs]
        self._members |= {prefix + name: (archive, members[name]) for name in names if not name.endswith("/")}

    def files(self, names: Iterable[str]) -> Iterable[Path]:
        return self._shards

    def open(self, name: str) -> BinaryIO:
        archive, member = self._members[name]
        try:
            if member.file_size > MAX_MEMBER_BYTES:
                raise ValueError("refused: it unpacks to more than 1 GiB")
            with self._lock:
                return cast(BinaryIO, io.BytesIO(archive.read(member)))
        except Exception as error:  # zipfile reports damage, passwords and unknown methods with many types.
            raise OSError(str(error)) from error
