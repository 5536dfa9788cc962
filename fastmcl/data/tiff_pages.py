"""The pages of a TIFF stack, each as a file of its own."""

import struct
from typing import Any, BinaryIO

import tifffile

from fastmcl.data.picture_formats import TIFF_SIGNATURES, UnreadablePicture

WHOLE_FILE, BROKEN_OFF = 0, -1
_PREVIEW_OR_MASK = tifffile.FILETYPE.REDUCEDIMAGE | tifffile.FILETYPE.MASK


def page_offsets(file: BinaryIO) -> list[int]:
    """Where each page begins, without thumbnails and masks. BROKEN_OFF stands for those that cannot be reached."""
    if not file.read(4).startswith(TIFF_SIGNATURES):
        return [WHOLE_FILE]
    file.seek(0)
    with tifffile.TiffFile(file, name="picture") as tiff:
        pages = [(page.offset, page.aspage().subfiletype) for page in tiff.pages]
        file.seek(tiff.pages.next_page_offset or 0)
        # tifffile stops without a word at a damaged page. ImageJ gives a stack past 4 GB only its first.
        is_cut = any(file.read(tiff.tiff.offsetsize)) or (tiff.imagej_metadata or {}).get("images", 0) > len(pages)
    if len(pages) <= 1 and not is_cut:
        return [WHOLE_FILE]
    offsets = [offset for offset, kind in pages if not kind & _PREVIEW_OR_MASK] or [offset for offset, _ in pages[:1]]
    return [*offsets, BROKEN_OFF] if is_cut else offsets


class TiffPage:
    """A TIFF file whose header points to another page. Seeking there page by page would take quadratic time."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file = file
        if offset == BROKEN_OFF:
            file.close()
            raise UnreadablePicture("this page and any after it cannot be reached")
        start = file.read(8)
        order, is_big = "<" if start.startswith(b"II") else ">", b"+" in start[:4]
        self._header = (
            start + struct.pack(f"{order}Q", offset) if is_big else start[:4] + struct.pack(f"{order}I", offset)
        )
        file.seek(0)

    def read(self, size: int = -1) -> bytes:
        position, content = self._file.tell(), self._file.read(size)
        patch = self._header[position : position + len(content)]
        return patch + content[len(patch) :] if patch else content

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "TiffPage":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()
