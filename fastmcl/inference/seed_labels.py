"""Sheets and folders that show each picture's seed."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastmcl.files import write_atomically
from fastmcl.inference.sheets import check_destination, grid, png

SMALLEST_FONT = 10


class _Labeller:
    """Puts a number under a picture, on a cell that is wide enough for the longest."""

    def __init__(self, shape: tuple[int, ...], digits: int) -> None:
        channels, height, width = shape
        size = max(SMALLEST_FONT, width // 16)
        self._font = ImageFont.load_default(size)
        self.shape = channels, height + size + 2, max(width, int(self._font.getlength("0" * digits)) + 4)

    def __call__(self, picture: np.ndarray, seed: int | None) -> np.ndarray:
        (channels, height, width), (top, inner, _) = self.shape, picture.shape
        strip = Image.new("L", (width, height - top), 255)
        if seed is not None:
            ImageDraw.Draw(strip).text((width // 2, strip.height // 2), str(seed), 0, self._font, "mm")
        cell = np.full((height, width, channels), 255, np.uint8)
        cell[:top, (width - inner) // 2 :][:, :inner] = picture
        cell[top:, :, :3] = np.asarray(strip)[..., None]
        return cell


def write_sheet_with_seeds(
    out: Path,
    pictures: Iterable[np.ndarray],
    seeds: list[int | None],
    shape: tuple[int, ...],
    conditions: np.ndarray | None,
) -> None:
    """A lone picture is left bare. Several conditions have a row each, and one that is a picture starts its row."""
    if len(seeds) == 1:
        write_atomically(out, png(*pictures))
        return
    label = _Labeller(shape, len(str(max(seed or 0 for seed in seeds))))
    check_destination(out, len(seeds), label.shape)
    cells = np.stack([label(picture, seed) for picture, seed in zip(pictures, seeds, strict=True)])
    columns = None
    if conditions is not None and (len(conditions) > 1 or conditions.ndim == 4):
        rows = cells.reshape(len(conditions), -1, *cells.shape[1:])
        if conditions.ndim == 4:
            rows = np.concatenate([np.stack([label(picture, None) for picture in conditions])[:, None], rows], axis=1)
        cells, columns = rows.reshape(-1, *cells.shape[1:]), rows.shape[1]
    write_atomically(out, png(grid(cells, columns)))


def write_labelled_folder(
    folder: Path, pictures: Iterable[tuple[np.ndarray, int | None, str]], seeds_differ: bool
) -> None:
    """seed0003.png or, where that would not tell them apart, 000007-CONDITION-seed0003.png."""
    for number, (picture, seed, condition) in enumerate(pictures):
        parts = [] if seeds_differ else [f"{number:06d}"]
        if condition and not seeds_differ:
            parts.append(re.sub(r"\W+", "_", condition)[:40])
        if seed is not None:
            parts.append(f"seed{seed:04d}")
        write_atomically(folder / f"{'-'.join(parts)}.png", png(picture), durable=False)
