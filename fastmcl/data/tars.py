"""Tar files as one container. They are read from start to end, because a compressed one allows no other order."""

import io
import itertools
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple, Self, cast

from fastmcl.data.cache import cache_key, file_version, made_once
from fastmcl.data.containers import HEAD_BYTES, MAX_MEMBER_BYTES, Container, Entry, shard_prefix, visible_members
from fastmcl.data.file_kinds import kind_by_name
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, explaining


class _Place(NamedTuple):
    shard: int
    offset: int
    """Of the member's header in the tar."""
    copy_start: int
    copy_size: int
    """Where the listing's copy is: all of a text file, and the first bytes of any other that is not a picture."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with explaining("read", path):
            yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} is not a whole tar file: {str(error).splitlines()[0].rstrip(':')}") from error


class _StrictHeader(tarfile.TarInfo):
    """tarfile passes over a damaged header, or takes it for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}") from error


def _open(path: Path, is_joined: bool) -> tarfile.TarFile:
    """`cat a.tar b.tar` leaves the zeros that end the first one in the middle."""
    return tarfile.open(path, ignore_zeros=is_joined, tarinfo=_StrictHeader)


def _members(archive: tarfile.TarFile) -> Iterator[tuple[int, tarfile.TarInfo]]:
    """Each with the number of the tar that it was in before they were joined."""
    part, end = 1, None
    while (member := archive.next()) is not None:
        vars(archive)["members"].clear()  # tarfile would keep every header.
        part += end is not None and member.offset > end
        end = archive.offset
        yield part, member
    if archive.ignore_zeros and archive.offset == end:  # No zeros followed the last member.
        raise tarfile.ReadError(f"it breaks off at byte {end:,}")


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, size: int = -1) -> bytes:
    return cast(IO[bytes], archive.extractfile(member)).read(size)


def _list(path: Path, copies: Path, is_joined: bool) -> list[tuple[str, int, int, int, int]]:
    """Each file's name, size and place. Labels and captions go to `copies`, so that later runs skip the tar."""
    rows = []
    with atomic_file(copies) as out:
        for part, member, copy in _copied_members(path, is_joined):
            name = posixpath.normpath(member.name.replace("\\", "/")).lstrip("/")
            rows.append((part, name, member.size, member.offset, out.tell(), len(copy)))
            out.write(copy)
    visible = set(visible_members({row[1] for row in rows})[0])
    # Joined tars that use the same names are kept apart, as shards in a folder are.
    share_names = len({row[:2] for row in rows if row[1] in visible}) > len(visible)
    return [(f"{row[0]}.tar/{row[1]}" if share_names else row[1], *row[2:]) for row in rows]


def _copied_members(path: Path, is_joined: bool) -> Iterator[tuple[int, tarfile.TarInfo, bytes]]:
    with _reading(path), _open(path, is_joined) as archive:
        for part, member in _members(archive):
            kind = kind_by_name(member.name)
            if member.isfile() and kind != "pictures":
                is_text = kind in ("text", "csv") and member.size <= MAX_MEMBER_BYTES
                yield part, member, _content(archive, member, -1 if is_text else HEAD_BYTES)
            elif not member.isdir():
                yield part, member, b""


def _refuse(reason: str) -> BinaryIO:
    raise OSError(reason)


def _opener(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Callable[[], BinaryIO]:
    if not member.isfile():
        return partial(_refuse, "it is a link; make the tar with --dereference --hard-dereference")
    if member.size > MAX_MEMBER_BYTES:
        return partial(_refuse, "refused: it unpacks to more than 1 GiB")
    return partial(io.BytesIO, _content(archive, member))


class Tars(Container):
    is_random_access = False

    def __init__(self, path: Path, shards: list[Path], cache: Path, may_be_joined: bool = True) -> None:
        """`path` is the one tar, or the folder of several; then each member's name starts with its tar's."""
        self.path, self.entries, self.own_folders, self.unread = path, [], [], []
        self._shards, self._copies, self._may_be_joined = shards, [], may_be_joined
        self._places: dict[str, _Place] = {}
        for number, shard in enumerate(shards):
            version = file_version(shard)
            copies = cache / "listings" / f"{cache_key([*version, may_be_joined])}.bin"
            self._copies.append(copies)
            rows = {name: rest for name, *rest in made_once(copies, partial(_list, shard, copies, may_be_joined))}
            names, runs = visible_members(rows)
            mark = int(cache_key(version), 16)
            prefix = shard_prefix(shard, path)
            self.own_folders += [prefix + run for run in runs]
            for name in sorted(names, key=lambda name: rows[name][1]):  # A name added again replaces the first.
                size, *place = rows[name]
                self.entries.append(Entry(prefix + name, size, mark))
                self._places[self.entries[-1].name] = _Place(number, *place)

    def open(self, name: str) -> BinaryIO:
        """The listing's copy. Pictures come from `openers`."""
        place = self._places[name]
        with self._copies[place.shard].open("rb") as file:
            file.seek(place.copy_start)
            return io.BytesIO(file.read(place.copy_size))

    def files(self, names: Iterable[str]) -> Iterable[Path]:
        return self._shards

    def openers(self, names: Iterable[str]) -> Iterator[Callable[[], BinaryIO]]:
        for number, places in itertools.groupby((self._places[name] for name in names), lambda place: place.shard):
            with _reading(self._shards[number]), _open(self._shards[number], self._may_be_joined) as archive:
                members = (member for _, member in _members(archive))
                for place in places:
                    member = next((member for member in members if member.offset == place.offset), None)
                    if member is None:
                        raise tarfile.ReadError("it changed while it was being read")
                    yield _opener(archive, member)
