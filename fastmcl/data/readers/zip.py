"""Zip files as one container."""

import io
import threading
import zipfile
from pathlib import Path
from typing import BinaryIO

from fastmcl.data.readers.containers import MAX_MEMBER_BYTES, Archives, Entry
from fastmcl.data.readers.detect import open_archive
from fastmcl.data.readers.reader import DataFiles, Reader, register_format
from fastmcl.errors import UserError
from fastmcl.files import explaining


class Zips(Archives):
    def __init__(self, files: DataFiles) -> None:
        super().__init__(files.path)
        self._lock = threading.Lock()
        self._members: dict[str, tuple[zipfile.ZipFile, zipfile.ZipInfo]] = {}
        for shard in files.paths:
            self._add(shard)
        self.entries = sorted(Entry(name, info.file_size, info.CRC) for name, (_, info) in self._members.items())

    def _add(self, shard: Path) -> None:
        try:
            with explaining("read", shard), shard.open("rb") as file:
                archive, begins_as_zip = zipfile.ZipFile(shard), file.read(4) == b"PK\3\4"
        except zipfile.BadZipFile as error:
            raise UserError(f"{shard} is not a whole zip file: {error}") from error
        start = min((member.header_offset for member in archive.infolist()), default=0)
        if start and begins_as_zip:
            self.unread.append(f"the first {start:,} bytes of {shard.name}: of joined zips only the last can be read")
        members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
        visible = self.visible_members(shard, members)
        self._members |= {name: (archive, members[own]) for own, name in visible.items() if not name.endswith("/")}

    def open(self, name: str) -> BinaryIO:
        archive, member = self._members[name]
        try:
            if member.file_size > MAX_MEMBER_BYTES:
                raise ValueError("refused: it unpacks to more than 1 GiB")
            with self._lock:
                return io.BytesIO(archive.read(member))
        except Exception as error:  # zipfile reports damage, passwords and unknown methods with many types.
            raise OSError(str(error)) from error


@register_format("zip", ".zip", has_splits_inside=True)
def open_zips(files: DataFiles) -> Reader:
    return open_archive(Zips(files), files)
