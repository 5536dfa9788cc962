"""Datasets in which each image has the input that it is to be made from."""

import hashlib
import math
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import release_pages
from fastmcl.data.cache import made_once
from fastmcl.data.dataset import Dataset
from fastmcl.data.images.decode import shown_size
from fastmcl.data.images.parts import Half, Tiles
from fastmcl.data.images.resize import ResizeSpec
from fastmcl.data.load import load_dataset, reader_of, typical_side
from fastmcl.data.report import LoadReport, Progress, check_skipped
from fastmcl.errors import UserError

PROPORTION_TOLERANCE = 0.02
NARROWEST_SIDE_BY_SIDE = 1.8
MOST_HELD_OUT = 1000
TILED_PIXELS, FEWEST_TILES_ACROSS = 2**27, 4
"""Large photos are covered in part: a few give many tiles each, and many give a few."""


class Selected:
    """Some rows of a memory map, without a copy."""

    def __init__(self, images: np.ndarray, rows: np.ndarray, shrunk_by: int = 1) -> None:
        self._images, self._rows, self._shrunk_by = images, rows, shrunk_by
        self.shape = (len(rows), *(side // shrunk_by for side in images.shape[1:3]), images.shape[3])
        self.dtype, self.ndim, self.nbytes = images.dtype, images.ndim, int(np.prod(self.shape))

    def __len__(self) -> int:
        return len(self._rows)

    def _shrunk(self, image: np.ndarray) -> np.ndarray:
        bands, size = map(Image.fromarray, np.moveaxis(image, 2, 0)), (self.shape[2], self.shape[1])
        return np.dstack([np.asarray(band.resize(size, Image.Resampling.BICUBIC)) for band in bands])

    def __getitem__(self, key: Any) -> np.ndarray:
        rows = self._rows[key]
        taken = np.array(self._images[np.ravel(rows)])
        release_pages(self._images)
        if self._shrunk_by > 1:
            taken = np.array([*map(self._shrunk, taken)], np.uint8)
        return taken.reshape(*np.shape(rows), *self.shape[1:])


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", str(PurePosixPath(name).with_suffix(""))).casefold()


def _rows_by_key(dataset: Dataset, by_name: bool) -> dict[str, int]:
    keys = [*map(_key, dataset.names)] if by_name else [f"row {row}" for row in dataset.source_rows()]
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        alike = [name for name in dataset.names if _key(name) == twice[0]]
        raise UserError(f"{' and '.join(alike[:2])} differ only in extension or case, so their partner is unclear")
    return {key: row for row, key in enumerate(keys)}


def _proportions(settings: DataSettings, path: str) -> np.ndarray:
    """Each file's width over its height, from its header."""
    reader = reader_of(settings, path)

    def measure() -> list[float]:
        found = [1.0] * len(reader)
        for row, item in enumerate(reader.items()):
            with suppress(OSError), item.opened() as source:  # One that cannot be read is in no pair.
                height, width = shown_size(source)
                found[row] = width / height
        return found

    return np.array(made_once(reader.cached("decoded", ".json", "proportions"), measure))


def _matched(sources: Dataset, targets: Dataset, proportions: list[np.ndarray] | None, limit: float) -> Dataset:
    """By name if both sides are files, and otherwise by row."""
    by_name = bool(sources.names and targets.names)
    if proportions and not by_name and len(proportions[0]) != len(proportions[1]):
        counts = " and ".join(f"{len(side):,}" for side in proportions)
        raise UserError(f"images without file names are paired in their order, and the two sides have {counts}")
    first, second = (_rows_by_key(side, by_name) for side in (sources, targets))
    reasons = [
        f"{side.names[row] if by_name else key}: it has no partner among the {others}"
        for side, own, other, others in ((sources, first, second, "targets"), (targets, second, first, "inputs"))
        for key, row in own.items()
        if key not in other
    ]
    keys = [key for key in first if key in second]
    if proportions:
        given, wanted = (every[side.source_rows()] for every, side in zip(proportions, (sources, targets), strict=True))
        unequal = {key for key in keys if abs(given[first[key]] / wanted[second[key]] - 1) > PROPORTION_TOLERANCE}
        reasons += [f"{key}: the input and its target have unequal proportions" for key in sorted(unequal)]
        keys = [key for key in keys if key not in unequal]
    check_skipped(reasons, len(keys) + len(reasons), limit if keys else 0, "make no pair")
    report = LoadReport([*dict.fromkeys(sources.report.lines + targets.report.lines)])
    report.warnings += dict.fromkeys(sources.report.warnings + targets.report.warnings)
    report.skip(reasons)
    columns: dict[str, Any] = {
        "images": Selected(targets.array, np.array([second[key] for key in keys])),
        "sources": Selected(sources.array, np.array([first[key] for key in keys])),
        "names": np.array(keys, object),
    }
    digest = " ".join([sources.digest(), targets.digest(), *keys]).encode(errors="surrogateescape")
    return Dataset(columns, report=report, digests={"images": lambda: hashlib.sha256(digest).hexdigest()})


def load_pairs(data: DataSettings, inputs: DataSettings, input_side: str, progress: Progress) -> Dataset:
    """`inputs` says how to read the inputs. They are another dataset, another column, or one half of each file."""
    if not data.target and not data.target_key:
        halves = (
            load_dataset(side, spec=Half(**asdict(ResizeSpec.of(side)), is_right=is_right), progress=progress)
            for side, is_right in ((inputs, input_side == "right"), (data, input_side == "left"))
        )
        sources, targets = halves
        pairs = _matched(sources, targets, None, data.max_skipped)
        pairs.report.add("halves", f"the {input_side} half of each image is its input, and the other its target")
        if np.median(_proportions(data, data.path)) < NARROWEST_SIDE_BY_SIDE:
            advice = "if they are not two side by side, give --target or data.target_key"
            pairs.report.warnings.append(f"the images are cut in half, though they are not wide; {advice}")
        return pairs
    sides = (
        (inputs, data.path),
        (data.model_copy(update={"key": data.target_key or data.key}), data.target or data.path),
    )
    sources, targets = (load_dataset(settings, path, progress=progress) for settings, path in sides)
    return _matched(sources, targets, [_proportions(*side) for side in sides], data.max_skipped)


def load_tiles(data: DataSettings, factor: int, progress: Progress) -> Dataset:
    """Tiles of the photos at their own resolution. Each one's input is the tile made `factor` times smaller."""
    channels, height, width = data.image_shape
    affordable = math.isqrt(TILED_PIXELS // (height * width * max(len(reader_of(data, data.path)), 1)))
    fitting = max(round(typical_side(data.path, data) / min(height, width)), 1)
    count = min(fitting, max(affordable, FEWEST_TILES_ACROSS)) ** 2
    strips = load_dataset(data, spec=Tiles(count * height, width, channels, count=count), progress=progress)
    tiles = strips.array.reshape(-1, height, width, channels)
    names = strips.names or [f"row {row}" for row in strips.source_rows()]
    columns: dict[str, Any] = {
        "images": tiles,
        "sources": Selected(tiles, np.arange(len(tiles)), factor),
        "names": np.array(names, object).repeat(count),
    }
    strips.report.add("tiles", f"{count} from each photo, at its own resolution")
    return Dataset(columns, report=strips.report, digests={"images": strips.digest})


def with_held_out(pairs: Dataset, share: float) -> Dataset:
    """The names alone decide which, so that a photo's tiles stay together and every seed is scored on the same."""
    names = sorted(set(pairs.names), key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    count = min(round(share * len(names)), MOST_HELD_OUT, len(names) - 1)
    held = set(names[:count])
    is_held = np.array([name in held for name in pairs.names])

    def part(chosen: np.ndarray) -> Dataset:
        rows = np.flatnonzero(chosen)
        columns: dict[str, Any] = {
            name: Selected(column, rows) if column.ndim == 4 else column[rows] for name, column in pairs.columns.items()
        }
        digest = hashlib.sha256(pairs.digest().encode() + rows.tobytes()).hexdigest()
        return Dataset(columns, conditions=columns["sources"], report=pairs.report, digests={"images": lambda: digest})

    pairs.report.add("pairs", f"{len(pairs):,}, of which {is_held.sum():,} are held out for scores and sample grids")
    return replace(part(~is_held), held_out=part(is_held) if count else None)
