"""What Pillow cannot do with a TIFF: deep or float colour, and each page of a stack as a file of its own."""

import logging
import os
import re
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import ImageFile, TiffImagePlugin

from fastmcl.data.arrays import as_one_image

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHOLE_FILE, BROKEN_OFF = 0, -1
_SUBFILE_TYPE, _DESCRIPTION = 254, 270
_PREVIEW_OR_MASK = 0b101
_MAX_TAGS = 4096

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Its remarks name no file.


def open_tiff(file: BinaryIO) -> ImageFile.ImageFile | np.ndarray:
    """Pillow has no mode for float colour or for 64 bits, and garbles deep colour that is stored plane by plane."""
    with suppress(SyntaxError):
        image = TiffImagePlugin.TiffImageFile(file)
        is_planar = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        if not (is_planar and image.mode == "RGB" and image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] > 8):
            return image
    file.seek(0)
    with tifffile.TiffFile(file, name="image") as tiff:
        if not tiff.pages:
            raise ValueError("it is a TIFF with no image in it")
        page = tiff.pages.first
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise ValueError("its values are neither grey nor RGB")
        return as_one_image(page.shape, page.asarray)


class _Layout:
    """The byte order and the sizes of a TIFF's fields. A BigTIFF's are wider."""

    def __init__(self, start: bytes) -> None:
        order, is_big = "<" if start.startswith(b"II") else ">", b"+" in start[:4]
        self.first_pointer = 8 if is_big else 4
        self.pointer, self.count = (struct.Struct(order + code) for code in ("QQ" if is_big else "IH"))
        self.tag = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))
        self.long = struct.Struct(order + "I")


def _read(file: BinaryIO, field: struct.Struct) -> int:
    return field.unpack(file.read(field.size))[0]


def _imagej_pages(file: BinaryIO, offset: int) -> int:
    """ImageJ gives a stack past 4 GB a directory for its first page only, and the count in the description."""
    file.seek(offset)
    found = re.match(rb"ImageJ=[^\n]*\nimages=(\d+)", file.read(64))
    return int(found[1]) if found else 0


def page_offsets(file: BinaryIO) -> list[int]:
    """Where each page begins, without thumbnails and masks. BROKEN_OFF stands for those that cannot be reached.

    Pillow and tifffile both take a damaged link between two pages for the end.
    """
    if not (start := file.read(4)).startswith(TIFF_SIGNATURES):
        return [WHOLE_FILE]
    layout, size, stated = _Layout(start), file.seek(0, os.SEEK_END), 0
    kinds: dict[int, int] = {}
    offset = BROKEN_OFF
    with suppress(struct.error):
        file.seek(layout.first_pointer)
        offset = _read(file, layout.pointer)
        while 0 < offset < size and offset not in kinds:
            file.seek(offset)
            content = file.read(min(_read(file, layout.count), _MAX_TAGS) * layout.tag.size)
            tags = {tag: value for tag, _, _, value in layout.tag.iter_unpack(content)}
            following = _read(file, layout.pointer)
            if not kinds and _DESCRIPTION in tags:
                stated = _imagej_pages(file, min(layout.pointer.unpack(tags[_DESCRIPTION])[0], size))
            kinds[offset], offset = layout.long.unpack_from(tags.get(_SUBFILE_TYPE, bytes(4)))[0], following
    is_cut = (offset != 0 and offset not in kinds) or stated > len(kinds)
    if not kinds or (len(kinds) == 1 and not is_cut):
        return [WHOLE_FILE]
    offsets = [offset for offset, kind in kinds.items() if not kind & _PREVIEW_OR_MASK] or list(kinds)[:1]
    return [*offsets, BROKEN_OFF] if is_cut else offsets


class TiffPage:
    """A TIFF file whose header points to another page. Seeking there page by page would take quadratic time."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file = file
        if offset == BROKEN_OFF:
            file.close()
            raise OSError("this page and any after it cannot be reached")
        start = file.read(8)
        layout = _Layout(start)
        self._header = start[: layout.first_pointer] + layout.pointer.pack(offset)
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
