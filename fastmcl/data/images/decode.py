"""One image, as a file, a TIFF's page or an array, to the pixels that a viewer would show."""

import io
import logging
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pi_heif
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, TiffImagePlugin

from fastmcl.data.arrays import MAX_PIXELS, PAST_LIMIT, as_one_image, npy_shape
from fastmcl.data.images.resize import ResizeSpec, resize
from fastmcl.data.images.value_range import SIXTEEN_BITS, Extent, Ranges, to_bytes

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHOLE_FILE, BROKEN_OFF = 0, -1
_SUBFILE_TYPE, _DESCRIPTION = 254, 270
_PREVIEW_OR_MASK = 0b101
_MAX_TAGS = 4096

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF", "JPEG2000")
IMAGE_SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl", ".pbm", ".pgm",
    ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
)  # fmt: skip
"""JPEG XL cannot be decoded; it is here so that it is reported by name."""
FIRST_FRAME = "cut to the first frame"
_SRGB = ImageCms.createProfile("sRGB")
_OTHER_BYTE = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B"}
_OTHER_BYTE["RGB;16N"] = "RGB;16B" if sys.byteorder == "little" else "RGB;16L"

pi_heif.register_heif_opener()
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Its remarks name no file.


class UnreadableImage(OSError):
    """Its message says why."""


class Decoded(NamedTuple):
    pixels: np.ndarray
    """uint8 HWC."""
    changes: list[str]
    """What was done to the image, in words that follow a count."""
    extent: Extent | None
    """Of its values, unless it is an 8-bit image file."""
    aspect: float
    """Its own width over its height."""


def _open_tiff(file: BinaryIO) -> ImageFile.ImageFile | np.ndarray:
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


class _TiffLayout:
    """The byte order and the sizes of a TIFF's fields. A BigTIFF's are wider."""

    def __init__(self, start: bytes) -> None:
        order, is_big = "<" if start.startswith(b"II") else ">", b"+" in start[:4]
        self.first_pointer = 8 if is_big else 4
        self.pointer, self.count = (struct.Struct(order + code) for code in ("QQ" if is_big else "IH"))
        self.tag = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))
        self.long = struct.Struct(order + "I")


def _read_field(file: BinaryIO, field: struct.Struct) -> int:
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
    layout, size, stated = _TiffLayout(start), file.seek(0, os.SEEK_END), 0
    kinds: dict[int, int] = {}
    offset = BROKEN_OFF
    with suppress(struct.error):
        file.seek(layout.first_pointer)
        offset = _read_field(file, layout.pointer)
        while 0 < offset < size and offset not in kinds:
            file.seek(offset)
            content = file.read(min(_read_field(file, layout.count), _MAX_TAGS) * layout.tag.size)
            tags = {tag: value for tag, _, _, value in layout.tag.iter_unpack(content)}
            following = _read_field(file, layout.pointer)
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
        layout = _TiffLayout(start)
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


def looks_like_image(start: bytes) -> bool:
    """Judge by the first bytes, for files whose names do not say."""
    Image.init()
    signatures = (Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN and name not in ("BMP", "PPM"))
    return any(accepts is not None and accepts(start[:16]) is True for accepts in signatures)


def _open(file: BinaryIO) -> ImageFile.ImageFile | np.ndarray:
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    if start == np.lib.format.MAGIC_PREFIX:
        shape = npy_shape(file)
        file.seek(0)
        return as_one_image(shape, lambda: np.lib.format.read_array(file, allow_pickle=False))
    if start.startswith(TIFF_SIGNATURES):
        return _open_tiff(file)
    Image.init()
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


@contextmanager
def _opened(source: BinaryIO | np.ndarray) -> Iterator[ImageFile.ImageFile | np.ndarray]:
    """The image, or HWC values where Pillow has no mode for them. Whatever fails inside is an UnreadableImage."""
    try:
        image = source if isinstance(source, np.ndarray) else _open(source)
        if isinstance(image, np.ndarray):
            yield image
            return
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"refused: {image.width}×{image.height} pixels is {PAST_LIMIT}")
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"refused: its number of pixels is {PAST_LIMIT}") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image in a format that fastmcl reads") from error
    except MemoryError:
        raise
    except Exception as error:  # The decoders report damage with many types.
        raise UnreadableImage(str(error).strip() or type(error).__name__) from error


def _raw_mode(tile: ImageFile._Tile) -> object:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _low_bytes(file: BinaryIO) -> np.ndarray:
    """The bytes that Pillow drops from 16-bit colour. It keeps them instead if told that the byte order is reversed."""
    with _opened(file) as image:
        assert isinstance(image, ImageFile.ImageFile)
        for index, tile in enumerate(image.tile):
            mode = _OTHER_BYTE[str(_raw_mode(tile))]
            image.tile[index] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        return np.asarray(image)


def _finite_extent(levels: np.ndarray) -> Extent:
    extent = Extent.of(levels)
    if not extent.is_finite:
        raise UnreadableImage("it holds values that are not finite")
    return extent


def _in_place_of(image: Image.Image, pixels: np.ndarray) -> Image.Image:
    result = Image.fromarray(pixels)
    result.info["exif"] = image.getexif().tobytes()
    return result


def _with_alpha(pixels: np.ndarray, is_opaque: np.ndarray) -> np.ndarray:
    return np.dstack([pixels, is_opaque * np.uint8(255)])


def _grey_to_bytes(image: ImageFile.ImageFile, ranges: Ranges) -> tuple[Image.Image, Extent | None]:
    """Pillow clips deep grey instead of scaling it, and compares a transparent grey at the wrong depth."""
    stored = image.tile[0].args if image.tile else None
    levels = np.asarray(image)
    extent = None if image.mode == "L" else _finite_extent(levels)
    grey = levels if extent is None else to_bytes(levels, ranges.of(extent.kind))
    if "transparency" in image.info:
        grey = _with_alpha(grey, levels != image.info["transparency"] * {"L;2": 85, "L;4": 17}.get(str(stored), 1))
    return _in_place_of(image, grey), extent


def _colour_to_bytes(
    image: ImageFile.ImageFile, file: BinaryIO, ranges: Ranges, keeps_alpha: bool
) -> tuple[Image.Image, Extent]:
    """Pillow keeps the high byte of 16-bit colour, which is right only if the values fill all 16 bits."""
    if clear := image.info.get("transparency"):
        image.info["transparency"] = tuple(level >> 8 for level in clear)  # As its pixels will be.
    high = np.asarray(image).astype(np.uint16)
    fills = ranges.of("uint16") == SIXTEEN_BITS
    # The low bytes cost a second decoding, and a bright image shows the depth without them.
    levels = high * 257 if fills and high.max() >= 64 else high << 8 | _low_bytes(file)
    if fills:
        return image, Extent.of(levels)
    pixels = to_bytes(levels, ranges.of("uint16"))
    if clear and keeps_alpha:  # Laying these on white would change the fingerprints of datasets in use.
        pixels = _with_alpha(pixels, (levels != clear).any(2))
    return _in_place_of(image, pixels), Extent.of(levels)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply an embedded colour profile. Like a viewer, pass over one that is broken or is for other channels."""
    if profile:
        try:
            embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in (embedded.profile.profile_description or ""):
                return ImageCms.profileToProfile(image, embedded, _SRGB, outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError):
            pass
    return image


def _as_shown(image: Image.Image, profile: bytes | None, changes: list[str]) -> tuple[Image.Image, Image.Image | None]:
    """Its colours, and its alpha unless it is opaque."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "CMYK":
        changes.append("converted from CMYK")
    if not image.has_transparency_data:
        return _to_srgb(image.convert("RGB") if image.mode == "P" else image, profile), None
    rgba = image.convert("RGBA")
    alpha = rgba.getchannel("A")
    return _to_srgb(rgba.convert("RGB"), profile), None if alpha.getextrema()[0] == 255 else alpha


def as_shown(image: Image.Image) -> Image.Image:
    """A copy of an open image, with its EXIF rotation and its colour profile applied as a file's are."""
    shown, alpha = _as_shown(image.copy(), image.info.get("icc_profile"), [])
    if alpha is not None:
        shown.putalpha(alpha)
    return shown


def _decoded(
    image: Image.Image, alpha: Image.Image | None, spec: ResizeSpec, changes: list[str], extent: Extent | None
) -> Decoded:
    if alpha is not None and spec.keeps_alpha:
        image.putalpha(alpha)
    elif alpha is not None:
        changes.append("laid on white")
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    pixels = resize(image, spec, "black" if alpha is None else "white", changes)
    return Decoded(pixels, changes, extent, image.width / image.height)


def _decode_levels(levels: np.ndarray, spec: ResizeSpec, ranges: Ranges) -> Decoded:
    extent = _finite_extent(levels)
    pixels = to_bytes(levels, ranges.of(extent.kind))
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3])
    is_opaque = pixels.shape[2] < 4 or pixels[..., 3].min() == 255
    return _decoded(image, None if is_opaque else Image.fromarray(pixels[..., 3]), spec, [], extent)


def image_shape(source: BinaryIO | np.ndarray) -> tuple[int, ...]:
    """Height, width and channels."""
    with _opened(source) as image:
        if isinstance(image, np.ndarray):
            return image.shape
        return image.height, image.width, 1 if Image.getmodebase(image.mode) == "L" else 3


def shown_size(source: BinaryIO | np.ndarray) -> tuple[int, ...]:
    """Height and width, after any EXIF rotation."""
    with _opened(source) as image:
        if isinstance(image, np.ndarray):
            return image.shape[:2]
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
        return image.size if is_turned else image.size[::-1]


def decode_image(source: BinaryIO | np.ndarray, spec: ResizeSpec, ranges: Ranges) -> Decoded:
    """A file as a viewer shows it, or an HWC array, resized."""
    if isinstance(source, np.ndarray):
        return _decode_levels(source, spec, ranges)
    with _opened(source) as stored:
        if isinstance(stored, np.ndarray):
            return _decode_levels(stored, spec, ranges)
        # A camera's JPEG (MPO) holds previews, depth or gain maps of the one photo.
        is_one = isinstance(source, TiffPage) or stored.format == "MPO" or not getattr(stored, "is_animated", False)
        changes = [] if is_one else [FIRST_FRAME]
        image: Image.Image = stored
        extent = None
        if stored.mode.startswith(("I", "F")) or (stored.mode == "L" and "transparency" in stored.info):
            image, extent = _grey_to_bytes(stored, ranges)
        elif stored.tile and _raw_mode(stored.tile[0]) in _OTHER_BYTE:
            image, extent = _colour_to_bytes(stored, source, ranges, spec.keeps_alpha)
        return _decoded(*_as_shown(image, stored.info.get("icc_profile"), changes), spec, changes, extent)
