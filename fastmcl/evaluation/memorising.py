"""Whether samples copy the real dataset: each one's nearest image in all of it, as it is or mirrored."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastmcl.data.arrays import slices
from fastmcl.data.cache import cache_key, made_once
from fastmcl.data.dataset import Dataset
from fastmcl.data.report import Progress
from fastmcl.evaluation.pixels import PIXEL_SIDE, shrunk
from fastmcl.inference.write import grid, png
from fastmcl.metrics.neighbours import Nearest, squared_distances

SEARCH_VERSION = 1
"""Raise it whenever the same real dataset would give another cached baseline."""
MOST_SEARCHED = 1000
BLOCK = 2048
NEIGHBOURS, COPY_RATIO = 5, 0.5
"""A near copy is at most half as far from its nearest image as from its fifth nearest. A blurred sample is nearer
than a real one to all of them, and so does not count."""
ALIKE = 1
"""Within this many levels a sample is a near copy anyway, since a dataset may hold one image many times."""
PAIRS, PAIRS_IN_A_ROW, THUMBNAIL_SIDE, GAP = 24, 4, 128, 6


class Memorising(NamedTuple):
    scores: dict[str, float]
    closest_pairs: bytes


def _levels(images: np.ndarray) -> np.ndarray:
    """About mid-grey, which costs float32 the fewest digits."""
    return np.concatenate([shrunk(part, PIXEL_SIDE).numpy() for part in slices(images)]) - np.float32(0.5)


def _search(queries: np.ndarray, real: np.ndarray, progress: Progress, own_rows: np.ndarray | None = None) -> Nearest:
    """`queries` are levels. If they come from the real dataset, they do not find their `own_rows`."""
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


def real_baseline(real: Dataset, cache: Path, progress: Progress) -> dict[str, float]:
    """The same scores of real images, against the rest of their dataset."""

    def measure() -> dict[str, float]:
        rows = np.random.default_rng(0).permutation(len(real.array))[:MOST_SEARCHED]
        queries = np.concatenate([_levels(real.array[row : row + 1]) for row in rows])
        return _scores(_search(queries, real.array, progress, rows))

    scores = made_once(cache / "statistics" / f"{cache_key(['nearest', SEARCH_VERSION, real.digest()])}.json", measure)
    return {f"real_{name}": value for name, value in scores.items()}


def _thumbnails(images: np.ndarray) -> np.ndarray:
    parts = (shrunk(part, THUMBNAIL_SIDE)[:, :3].permute(0, 2, 3, 1) for part in slices(images))
    return np.concatenate([(255 * part).round().to(torch.uint8).numpy() for part in parts])


def _pairs_grid(thumbnails: np.ndarray, queries: np.ndarray, real: np.ndarray, nearest: Nearest) -> bytes:
    """Each real image once: the sample, then that image, mirrored if it matched so."""
    order = _ratios(nearest).argsort(kind="stable")  # By distance alone, MNIST's grid would be all ones.
    firsts = np.sort(np.unique(nearest.rows[order, 0], return_index=True)[1])
    pairs = []
    for sample in order[firsts[:PAIRS]]:
        image = real[nearest.rows[sample, :1]]
        match = min((image, image[:, :, ::-1]), key=lambda x: np.square(_levels(x) - queries[sample]).sum())
        pair = grid(np.stack([thumbnails[sample], *_thumbnails(match)]), 2)
        pairs.append(np.pad(pair, ((GAP // 2,), (GAP // 2,), (0,)), constant_values=128))
    return png(grid(np.stack(pairs), PAIRS_IN_A_ROW))


def memorising(batches: Iterable[np.ndarray], real: Dataset, cache: Path, progress: Progress) -> Memorising:
    """`batches` hold up to MOST_SEARCHED samples. Distances are root mean squares, in levels from 0 to 255."""
    real = real.unmirrored or real  # The search mirrors by itself, and an image must not find its own twin.
    kept = [(_levels(batch), _thumbnails(batch)) for batch in batches]
    queries, thumbnails = map(np.concatenate, zip(*kept, strict=True))
    nearest = _search(queries, real.array, progress)
    scores = _scores(nearest) | real_baseline(real, cache, progress)
    return Memorising(scores, _pairs_grid(thumbnails, queries, real.array, nearest))
