"""What an array's shape and values mean: images, points, or something to ask the user about."""

import mmap
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fastmcl.data.pictures import MAX_PIXELS
from fastmcl.errors import UserError

CHANNEL_COUNTS = (1, 3, 4)


def release_pages(array: np.ndarray) -> None:
    """Hand a memory map's pages back to the system's cache, so that the process does not grow as it reads."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)


def _check_numbers(array: np.ndarray, path: Path) -> None:
    if array.dtype.kind not in "buif":
        raise UserError(f"{path} holds {array.dtype}, not numbers")
    if array.size == 0:
        raise UserError(f"{path} is empty: its shape is {list(array.shape)}")


def as_nhwc(array: np.ndarray, path: Path) -> np.ndarray:
    _check_numbers(array, path)
    shape = f"{path} has shape {list(array.shape)}"
    if array.ndim == 3:
        if array.shape[2] in CHANNEL_COUNTS:
            raise UserError(f"{shape}, which is ambiguous: one HWC picture, or NHW. Save it as [N, H, W, C]")
        array = array[..., None]
    elif array.ndim != 4:
        raise UserError(f'{shape}, but images are NHWC, NCHW or NHW. Points, [N, D], need model.kind = "mlp"')
    elif array.shape[1] in CHANNEL_COUNTS:
        if array.shape[3] in CHANNEL_COUNTS:
            raise UserError(f"{shape}, which is ambiguous: both NHWC and NCHW fit it")
        array = array.transpose(0, 2, 3, 1)
    elif array.shape[3] not in CHANNEL_COUNTS:
        raise UserError(f"{shape}: neither axis 1 nor axis 3 has 1, 3 or 4 channels")
    if array.shape[1] * array.shape[2] > MAX_PIXELS:
        raise UserError(f"{shape}, past the limit of {MAX_PIXELS // 10**6} megapixels an image")
    return array


def _survey(array: np.ndarray) -> tuple[float, float, bool]:
    """The least and greatest value, and whether all are whole, read a few megabytes at a time."""
    low, high, whole = np.float64(np.inf), np.float64(-np.inf), True
    rows = max(1, 2**22 // array[0].nbytes)
    for start in range(0, len(array), rows):
        chunk = array[start : start + rows]
        low, high = np.minimum(low, chunk.min()), np.maximum(high, chunk.max())
        whole = whole and (array.dtype.kind != "f" or bool((chunk == np.rint(chunk)).all()))
        release_pages(array)
        if array.dtype == np.uint8 and high > 1:
            break
    return float(low), float(high), whole


def byte_conversion(array: np.ndarray, path: Path) -> tuple[Callable[[np.ndarray], np.ndarray], str | None]:
    """How to turn the array's pixels into bytes, and a line that says so unless they already are."""
    low, high, whole = _survey(array)
    holds = f"{path} holds {array.dtype} values from {low:g} to {high:g}"
    if not np.isfinite([low, high]).all():
        raise UserError(f"{path} holds values that are not finite")
    if array.dtype.kind in "bf" and low >= -1 and high <= 1:
        black, white = (-1 if low < 0 else 0), 1
    elif whole and low >= 0 and high <= 255 and high != 1:
        black, white = 0, 255
    else:
        raise UserError(f"{holds}, so black and white are ambiguous. Save uint8 from 0 to 255, or floats in [0, 1]")
    if array.dtype == np.uint8:
        return np.asarray, None

    def convert(pixels: np.ndarray) -> np.ndarray:
        return np.rint((pixels.astype(np.float32) - black) * (255 / (white - black))).astype(np.uint8)

    return convert, f"{holds}: read with {black} as black and {white} as white"


def as_points(array: np.ndarray, path: Path) -> np.ndarray:
    _check_numbers(array, path)
    if array.ndim != 2 or array.dtype.kind != "f":
        raise UserError(f"the MLP takes float points of shape [N, D]; {path} holds {array.dtype} {list(array.shape)}")
    low, high, _ = _survey(array)
    if not max(abs(low), abs(high)) <= float(np.finfo(np.float32).max):
        raise UserError(f"{path} holds values that are not finite in float32")
    return array.astype(np.float32, copy=False)
