"""A data path to the one array that training sees, through a cache of decoded sets."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fastmcl.data.array_files import read_array
from fastmcl.data.arrays import as_points, byte_conversion, release_pages
from fastmcl.data.decode import Progress, decode_into
from fastmcl.data.sources import ArrayFiles, PictureFiles, find_source
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, locked, write_atomically

DECODER_VERSION = 1
"""Raise it whenever the same files would decode to other pixels."""


@dataclass
class Samples:
    array: np.ndarray
    """uint8 NHWC images, usually a memory map, or float32 `[N, D]` points."""
    read_labels: Callable[[], np.ndarray | None] = lambda: None
    """int64 classes from 0, or None. Most runs never ask."""
    notes: list[str] = field(default_factory=list)
    """Each file that was skipped and each reading that was chosen."""

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` samples, evenly spaced."""
        rows = []
        for index in np.linspace(0, len(self.array) - 1, min(count, len(self.array))).astype(np.int64):
            rows.append(np.array(self.array[index]))
            release_pages(self.array)
        return np.stack(rows)

    def fingerprint(self) -> str:
        """Tells one set from another without reading all of it."""
        return f"{len(self.array)} samples, {hashlib.sha256(self.spread(1024).tobytes()).hexdigest()[:16]}"


def cache_folder(chosen: str = "") -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fastmcl"
    return Path(chosen or os.environ.get("FASTMCL_CACHE") or default).expanduser()


def load_points(path: Path) -> Samples:
    source = find_source(path)
    if not isinstance(source, ArrayFiles):
        raise UserError(f'the MLP takes a .npy or .npz of points, but {path} holds images; use model.kind = "dcgan"')
    points = as_points(read_array(source.paths[0]), source.paths[0])
    return Samples(points, lambda: source.labels(len(points)))


def _already_packed(source: PictureFiles | ArrayFiles, size: int, channels: int) -> np.ndarray | None:
    if not isinstance(source, ArrayFiles) or source.paths[0].suffix.lower() != ".npy":
        return None
    array = read_array(source.paths[0])
    if array.dtype != np.uint8 or array.shape[1:] != (size, size, channels) or not array.flags.c_contiguous:
        return None
    if len(array) == 0:
        return None
    byte_conversion(array, source.paths[0])  # Refuses bytes that only run from 0 to 1.
    return array


def pack_images(
    source: PictureFiles | ArrayFiles, out: Path, size: int, channels: int, progress: Progress
) -> tuple[list[str], list[int]]:
    """Decode a set into the .npy file `out`. Return the notes on it, and the indices of the images left out."""
    images = source.open()
    with atomic_file(out) as file:
        skipped = decode_into(file, images, size, channels, progress)
        if len(skipped) == images.count:
            reasons = "".join(f"\n  {reason}" for reason in list(skipped.values())[:20])
            raise UserError(f"none of the images could be read:{reasons}")
    return images.notes + [f"skipped {reason}" for reason in skipped.values()], list(skipped)


def load_images(path: Path, size: int, channels: int, cache: Path, progress: Progress) -> Samples:
    source = find_source(path)
    if (packed := _already_packed(source, size, channels)) is not None:
        return Samples(packed)

    key = hashlib.sha256(ascii((DECODER_VERSION, size, channels, str(path.resolve()))).encode())
    for entry in source.entries:
        key.update(ascii(tuple(entry)).encode())
    pixels = cache / "decoded" / f"{key.hexdigest()[:32]}.npy"
    record = pixels.with_suffix(".json")
    if not (pixels.exists() and record.exists()):
        # The first rank or job to arrive decodes. The others wait here, where nothing times out.
        with locked(pixels.with_suffix(".lock")):
            if not (pixels.exists() and record.exists()):
                write_atomically(record, json.dumps(pack_images(source, pixels, size, channels, progress)).encode())
    array = read_array(pixels)
    notes, skipped = json.loads(record.read_bytes())

    def read_labels() -> np.ndarray | None:
        labels = source.labels(len(array) + len(skipped))
        return None if labels is None else np.delete(labels, skipped)

    return Samples(array, read_labels, notes)
