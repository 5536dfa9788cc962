"""Opening a picture file: with Pillow, or as bare values where Pillow has no mode for them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, BinaryIO

import numpy as np
import pi_heif
import tifffile
from PIL import Image, ImageFile, TiffImagePlugin

from fastmcl.data.arrays import MAX_PIXELS, picture_layout

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF", "JPEG2000")
_PAST_LIMIT = f"past the limit of {MAX_PIXELS // 10**6} megapixels"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OTHER_BYTE = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B"}
_OTHER_BYTE["RGB;16N"] = "RGB;16B" if sys.byteorder == "little" else "RGB;16L"

pi_heif.register_heif_opener()
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Its remarks name no file.


class UnreadablePicture(Exception):
    """Its message says why."""


def looks_like_picture(start: bytes) -> bool:
    """Judge by the first bytes, for files whose names do not say."""
    Image.init()
    signatures = (Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN and name not in ("BMP", "PPM"))
    return any(accepts is not None and accepts(start[:16]) is True for accepts in signatures)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(f"refused: its number of pixels is {_PAST_LIMIT}") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadablePicture("not a picture in a format that fastmcl reads") from error
    except (UnreadablePicture, MemoryError):
        raise
    except Exception as error:  # The decoders report damage with many types.
        raise UnreadablePicture(str(error).strip() or type(error).__name__) from error


def _raw_mode(tile: ImageFile._Tile) -> object:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether the file has 16 bits for each of red, green and blue. Ask before it is loaded."""
    return bool(image.tile) and _raw_mode(image.tile[0]) in _OTHER_BYTE


def low_bytes(file: BinaryIO) -> np.ndarray:
    """The bytes that Pillow drops from 16-bit colour. It keeps them instead if told that the byte order is reversed."""
    with opened(file) as image:
        assert isinstance(image, ImageFile.ImageFile)
        for index, tile in enumerate(image.tile):
            mode = _OTHER_BYTE[str(_raw_mode(tile))]
            image.tile[index] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        return np.asarray(image)


def npy_shape(file: IO[bytes]) -> tuple[int, ...]:
    """From the header alone."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)[0]


def _numbers(levels: np.ndarray) -> np.ndarray:
    if levels.dtype.kind not in "buif":
        raise UnreadablePicture(f"it holds {levels.dtype}, not numbers")
    return levels


def _read_npy(file: BinaryIO) -> np.ndarray:
    as_hwc = picture_layout(npy_shape(file))
    file.seek(0)
    return _numbers(as_hwc(np.lib.format.read_array(file, allow_pickle=False)))


def _pillow_tiff(file: BinaryIO) -> ImageFile.ImageFile | None:
    """It has no mode for float colour or for 64 bits, and garbles deep colour that is stored plane by plane."""
    try:
        image = TiffImagePlugin.TiffImageFile(file)
    except SyntaxError:
        return None
    is_planar = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    return None if is_planar and image.mode == "RGB" and image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] > 8 else image


def _read_tiff(file: BinaryIO) -> np.ndarray:
    file.seek(0)
    with tifffile.TiffFile(file, name="picture") as tiff:
        if not tiff.pages:
            raise UnreadablePicture("it is a TIFF with no picture in it")
        page = tiff.pages.first
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise UnreadablePicture("its values are neither grey nor RGB")
        return _numbers(picture_layout(page.shape)(page.asarray()))


def _open(file: BinaryIO) -> ImageFile.ImageFile | np.ndarray:
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    if start == np.lib.format.MAGIC_PREFIX:
        return _read_npy(file)
    if start.startswith(TIFF_SIGNATURES):
        return _pillow_tiff(file) or _read_tiff(file)
    Image.init()
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


@contextmanager
def opened(file: BinaryIO) -> Iterator[ImageFile.ImageFile | np.ndarray]:
    """The image, or the HWC values of a .npy or of a TIFF that Pillow cannot read.

    Whatever fails inside the block is an UnreadablePicture.
    """
    with _explained():
        if isinstance(image := _open(file), np.ndarray):
            yield image
            return
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadablePicture(f"refused: {image.width}×{image.height} pixels is {_PAST_LIMIT}")
            yield image
