"""Folders and zips, as sorted lists of the files in them that are not hidden."""

import io
import os
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from fastmcl.errors import UserError
from fastmcl.files import explaining


class Entry(NamedTuple):
    name: str
    """The path inside the container, with forward slashes."""
    size: int
    version: int
    """Changes with the content: a time for a file, a checksum for a zip's member."""


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part != ".") or part == "__MACOSX"


class Folder:
    def __init__(self, path: Path) -> None:
        """A file counts as a folder that holds only it."""
        if path.is_dir():
            self.path, self.entries = path, sorted(self._walk(path, "", {path.resolve()}))
        else:
            self.path, self.entries = path.parent, [Entry(path.name, path.stat().st_size, path.stat().st_ctime_ns)]

    def _walk(self, folder: Path, prefix: str, seen: set[Path]) -> Iterator[Entry]:
        with explaining("list", folder), os.scandir(folder) as listing:
            items = sorted((item for item in listing if not _is_hidden(item.name)), key=lambda item: item.name)
        for item in items:
            try:
                is_folder, is_file, status = item.is_dir(), item.is_file(), item.stat()
            except OSError:  # A broken link is listed, so that it is reported if it names a picture.
                yield Entry(prefix + item.name, 0, 0)
                continue
            if is_file:
                yield Entry(prefix + item.name, status.st_size, status.st_ctime_ns)
            elif is_folder and (target := Path(item.path).resolve()) not in seen:
                seen.add(target)  # Links are followed, but never in a circle.
                yield from self._walk(Path(item.path), f"{prefix}{item.name}/", seen)

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")


class Zip:
    # A member is held in memory to be decoded, so one that claims to be huge is refused unread.
    MAX_MEMBER_BYTES = 2**30

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with explaining("read", path):
                self._archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise UserError(f"{path} is not a whole zip file: {error}") from error
        self._lock = threading.Lock()
        members = {member.filename.replace("\\", "/"): member for member in self._archive.infolist()}
        self._members = {
            name: member
            for name, member in members.items()
            if not name.endswith("/") and not any(map(_is_hidden, name.split("/")))
        }
        self.entries = sorted(Entry(name, member.file_size, member.CRC) for name, member in self._members.items())

    def open(self, name: str) -> BinaryIO:
        member = self._members[name]
        try:
            if member.file_size > self.MAX_MEMBER_BYTES:
                raise ValueError("refused: it unpacks to more than 1 GiB")
            with self._lock:
                return cast(BinaryIO, io.BytesIO(self._archive.read(member)))
        except Exception as error:  # zipfile reports damage, passwords and unknown methods with many types.
            raise OSError(str(error)) from error
