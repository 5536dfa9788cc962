"""Whether samples copy the real set: each one's nearest picture in all of it, as it is or mirrored."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastmcl.data.arrays import slices
from fastmcl.data.cache import cache_key, made_once
from fastmcl.data.decode import Progress
from fastmcl.data.load import Samples
from fastmcl.evaluation.pixels import PIXEL_SIDE, shrunk
from fastmcl.inference.sheets import grid, png
from fastmcl.metrics.neighbours import Nearest, squared_distances

SEARCH_VERSION = 1
"""Raise it whenever the same real set would give another cached yardstick."""
MOST_SEARCHED = 1000
BLOCK = 2048
NEIGHBOURS, COPY_RATIO = 5, 0.5
"""A near copy is at most half as far from its nearest picture as from its fifth nearest. A blurred sample is nearer
than a real one to all of them, and so does not count."""
ALIKE = 1
"""Within this many levels a sample is a near copy anyway, since a set may hold one picture many times."""
PAIRS, PAIRS_IN_A_ROW, SHEET_SIDE, GAP = 24, 4, 128, 6


class Memorising(NamedTuple):
    scores: dict[str, float]
    sheet: bytes


def _levels(pictures: np.ndarray) -> np.ndarray:
    """About mid-grey, which costs float32 the fewest digits."""
    return np.concatenate([shrunk(part, PIXEL_SIDE).numpy() for part in slices(pictures)]) - np.float32(0.5)


def _search(queries: np.ndarray, real: np.ndarray, progress: Progress, own_rows: np.ndarray | None = None) -> Nearest:
    """`queries` are levels. If they come from the real set, they do not find their `own_rows`."""
    plain, mirrored = (images.reshape(len(queries), -1) for images in (queries, queries[..., ::-1]))
    nearest = Nearest(len(queries), NEIGHBOURS)
    for start in range(0, len(real), BLOCK):
        block = _levels(real[start : start + BLOCK]).reshape(-1, plain.shape[1])
        squared = np.minimum(squared_distances(plain, block), squared_distances(mirrored, block)) / plain.shape[1]
        if own_rows is not None:
            squared[own_rows[:, None] == start + np.arange(len(block))] = np.inf
        nearest.add(squared)
        progress(nearest.seen, len(real))
    return nearest


def _ratios(nearest: Nearest) -> np.ndarray:
    distances = 255 * np.sqrt(nearest.squared)
    return distances[:, 0] / np.maximum(distances[:, -1], ALIKE / COPY_RATIO)


def _scores(nearest: Nearest) -> dict[str, float]:
    distance = np.median(255 * np.sqrt(nearest.squared[:, 0]))
    return {"nearest_distance": float(distance), "near_copies": float((_ratios(nearest) <= COPY_RATIO).mean())}


def _yardstick(real: Samples, cache: Path, progress: Progress) -> dict[str, float]:
    """The same scores of real pictures, against the rest of their set."""

    def measure() -> dict[str, float]:
        rows = np.random.default_rng(0).permutation(len(real.array))[:MOST_SEARCHED]
        queries = np.concatenate([_levels(real.array[row : row + 1]) for row in rows])
        return _scores(_search(queries, real.array, progress, rows))

    scores = made_once(cache / "statistics" / f"{cache_key(['nearest', SEARCH_VERSION, real.digest()])}.json", measure)
    return {f"real_{name}": value for name, value in scores.items()}


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    parts = (shrunk(part, SHEET_SIDE)[:, :3].permute(0, 2, 3, 1) for part in slices(pictures))
    return np.concatenate([(255 * part).round().to(torch.uint8).numpy() for part in parts])


def _pairs_sheet(thumbnails: np.ndarray, queries: np.ndarray, real: np.ndarray, nearest: Nearest) -> bytes:
    """Each real picture once: the sample, then that picture, mirrored if it matched so."""
    order = _ratios(nearest).argsort(kind="stable")  # By distance alone, MNIST's sheet would be all ones.
    firsts = np.sort(np.unique(nearest.rows[order, 0], return_index=True)[1])
    pairs = []
    for sample in order[firsts[:PAIRS]]:
        picture = real[nearest.rows[sample, :1]]
        match = min((picture, picture[:, :, ::-1]), key=lambda x: np.square(_levels(x) - queries[sample]).sum())
        pair = grid(np.stack([thumbnails[sample], *_thumbnails(match)]), 2)
        pairs.append(np.pad(pair, ((GAP // 2,), (GAP // 2,), (0,)), constant_values=128))
    return png(grid(np.stack(pairs), PAIRS_IN_A_ROW))


def memorising(batches: Iterable[np.ndarray], real: Samples, cache: Path, progress: Progress) -> Memorising:
    """`batches` hold up to MOST_SEARCHED samples. Distances are root mean squares, in levels from 0 to 255."""
    real = real.unmirrored or real  # The search mirrors by itself, and an image must not find its own twin.
    kept = [(_levels(batch), _thumbnails(batch)) for batch in batches]
    queries, thumbnails = map(np.concatenate, zip(*kept, strict=True))
    nearest = _search(queries, real.array, progress)
    scores = _scores(nearest) | _yardstick(real, cache, progress)
    return Memorising(scores, _pairs_sheet(thumbnails, queries, real.array, nearest))
