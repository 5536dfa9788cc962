"""Tar files as one container. They are read from start to end, because a compressed one allows no other order."""

import io
import itertools
import lzma
import posixpath
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple, Self, cast

from fastmcl.data.cache import cache_folder, cache_key, file_version, made_once
from fastmcl.data.images.decode import IMAGE_SUFFIXES
from fastmcl.data.labels import named_key
from fastmcl.data.old_runs import ReadingRules
from fastmcl.data.readers.containers import (
    CSV_SUFFIXES,
    HEAD_BYTES,
    MAX_MEMBER_BYTES,
    TAR_SUFFIXES,
    TEXT_SUFFIXES,
    Archives,
    Entry,
    is_metadata,
    split_members,
    suffix_of,
    webdataset_key,
)
from fastmcl.data.readers.detect import open_archive
from fastmcl.data.readers.reader import DataFiles, Reader, register_format
from fastmcl.data.report import some
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, explaining


class _Place(NamedTuple):
    shard: int
    offset: int
    """Of the member's header in the tar."""
    copy_start: int
    copy_size: int
    """Where the listing's copy is: all of a text file, and the first bytes of any other that is not an image."""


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
    visible = set(split_members({row[1] for row in rows})[0])
    # Joined tars that use the same names are kept apart, as shards in a folder are.
    share_names = len({row[:2] for row in rows if row[1] in visible}) > len(visible)
    return [(f"{row[0]}.tar/{row[1]}" if share_names else row[1], *row[2:]) for row in rows]


def _copied_members(path: Path, is_joined: bool) -> Iterator[tuple[int, tarfile.TarInfo, bytes]]:
    with _reading(path), _open(path, is_joined) as archive:
        for part, member in _members(archive):
            suffix = suffix_of(member.name)
            if member.isfile() and suffix not in IMAGE_SUFFIXES:
                is_text = suffix in (*TEXT_SUFFIXES, *CSV_SUFFIXES) or is_metadata(member.name)
                is_whole = is_text and member.size <= MAX_MEMBER_BYTES
                yield part, member, _content(archive, member, -1 if is_whole else HEAD_BYTES)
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


class Tars(Archives):
    is_random_access = False

    def __init__(self, files: DataFiles) -> None:
        super().__init__(files.path)
        self._shards, self._may_be_joined = files.paths, ReadingRules.of(files.settings).reads_joined_tars
        self._copies: list[Path] = []
        self._places: dict[str, _Place] = {}
        for number, shard in enumerate(self._shards):
            key = cache_key([*file_version(shard), self._may_be_joined])
            self._copies.append(copies := cache_folder(files.settings.cache) / "listings" / f"{key}.bin")
            listing = made_once(copies, partial(_list, shard, copies, self._may_be_joined))
            rows = {name: rest for name, *rest in listing}  # A name added again replaces the first.
            visible, version = self.visible_members(shard, rows), int(key, 16)
            for name in sorted(visible, key=lambda name: rows[name][1]):
                size, *place = rows[name]
                self.entries.append(Entry(visible[name], size, version))
                self._places[visible[name]] = _Place(number, *place)

    def open(self, name: str) -> BinaryIO:
        """The listing's copy. Images come from `openers`."""
        place = self._places[name]
        with self._copies[place.shard].open("rb") as file:
            file.seek(place.copy_start)
            return io.BytesIO(file.read(place.copy_size))

    def openers(self, names: Iterable[str]) -> Iterator[Callable[[], BinaryIO]]:
        for number, places in itertools.groupby((self._places[name] for name in names), lambda place: place.shard):
            with _reading(self._shards[number]), _open(self._shards[number], self._may_be_joined) as archive:
                members = (member for _, member in _members(archive))
                for place in places:
                    member = next((member for member in members if member.offset == place.offset), None)
                    if member is None:
                        raise tarfile.ReadError("it changed while it was being read")
                    yield _opener(archive, member)

    def samples_among(self, images: list[str], key: str) -> list[str]:
        """A WebDataset sample can have several images, such as 1.jpg and 1.mask.png."""
        fields = Counter(webdataset_key(name)[1] for name in images)
        if key:
            field = named_key(fields, key, "data.key", self.path)
            return [name for name in images if webdataset_key(name)[1] == field]
        samples = len({webdataset_key(name)[0] for name in images})
        # In a plain tar of cat.1.jpg and dog.1.jpg, what follows the first dot is a number and not a field.
        common = [field for field, count in fields.items() if 2 * count > samples > 1 and not field[:1].isdigit()]
        if len(common) > 1:
            raise UserError(f"the samples in {self.path} have the images {some(common)}; choose one with data.key")
        return images


@register_format("tar", *TAR_SUFFIXES, dataset_of=lambda name: "", has_splits_inside=True, is_sharded=True)
def open_tars(files: DataFiles) -> Reader:
    return open_archive(Tars(files), files)
