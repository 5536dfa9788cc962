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
from fastmcl.data.captions import read_captions
from fastmcl.data.decode import Progress, decode_into
from fastmcl.data.sentences import cached_embeddings
from fastmcl.data.sources import ArrayFiles, PictureFiles, find_source
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, locked, write_atomically

DECODER_VERSION = 1
"""Raise it whenever the same files would decode to other pixels."""


@dataclass
class Samples:
    array: np.ndarray
    """uint8 NHWC images, usually a memory map, or float32 `[N, D]` points."""
    read_classes: Callable[[], np.ndarray | None] = lambda: None
    """Each sample's class as the files name it, or None. Most runs never ask."""
    notes: list[str] = field(default_factory=list)
    """Each file that was skipped and each reading that was chosen."""
    names: list[str] = field(default_factory=list)
    """Each sample's file, where it has one."""
    conditions: np.ndarray | None = None
    """What a conditional generator gets: each sample's class number, caption embeddings, or another domain's images."""
    caption_spans: np.ndarray | None = None
    """`[N, 2]`: the row of each sample's first caption in `conditions`, and how many it has."""
    captions_digest: str = ""

    def read_labels(self) -> np.ndarray | None:
        """The classes as int64 from 0, in the order of their names."""
        classes = self.read_classes()
        return None if classes is None else np.unique(classes, return_inverse=True)[1].astype(np.int64)

    def class_names(self) -> tuple[str, ...]:
        classes = self.read_classes()
        return () if classes is None else tuple(map(str, np.unique(classes)))

    def fingerprint(self) -> str:
        """Tells one set from another without reading all of it."""
        digest = hashlib.sha256(spread(self.array, 1024).tobytes())
        if self.captions_digest:  # Their embeddings differ in the last bits from one machine to the next.
            digest.update(self.captions_digest.encode())
        elif self.conditions is not None:
            digest.update(spread(self.conditions, 1024).tobytes())
        return f"{len(self.array)} samples, {digest.hexdigest()[:16]}"


def spread(array: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows, evenly spaced."""
    rows = []
    for index in np.linspace(0, len(array) - 1, min(count, len(array))).astype(np.int64):
        rows.append(np.array(array[index]))
        release_pages(array)
    return np.stack(rows)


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
    return _decoded(find_source(path), path, size, channels, cache, progress)


def load_captioned(path: Path, size: int, channels: int, cache: Path, progress: Progress, encoder: str) -> Samples:
    source = find_source(path)
    forms = "a .txt beside each image, or a metadata.csv or metadata.jsonl with file_name and text"
    if not isinstance(source, PictureFiles):
        raise UserError(f"{path} is an array, and captions need a folder or zip of pictures with {forms}")
    captions = read_captions(source.container, [entry.name for entry in source.entries])
    captioned = [entry for entry in source.entries if captions[entry.name]]
    if not captioned:
        raise UserError(f"no image in {path} has a caption ({source.entries[0].name} is the first). Give {forms}")
    samples = _decoded(PictureFiles(source.container, captioned), path, size, channels, cache, progress)
    samples.notes += [f"skipped {name}: it has no caption" for name, texts in captions.items() if not texts]
    counts = np.array([len(captions[name]) for name in samples.names])
    texts = [text for name in samples.names for text in captions[name]]
    samples.conditions = cached_embeddings(texts, encoder, cache)
    samples.caption_spans = np.stack([counts.cumsum() - counts, counts], axis=1)
    samples.captions_digest = hashlib.sha256(json.dumps([texts, counts.tolist()]).encode()).hexdigest()
    return samples


def _decoded(
    source: PictureFiles | ArrayFiles, path: Path, size: int, channels: int, cache: Path, progress: Progress
) -> Samples:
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

    def read_classes() -> np.ndarray | None:
        classes = source.labels(len(array) + len(skipped))
        return None if classes is None else np.delete(classes, skipped)

    left_out = set(skipped)
    files = source.entries if isinstance(source, PictureFiles) else []
    return Samples(array, read_classes, notes, [file.name for index, file in enumerate(files) if index not in left_out])
