"""Scores from nearest neighbours."""

from collections.abc import Iterator

import numpy as np

BLOCK = 500
ROUNDING = 1e-12
"""Of the squared distances, against the rows' mean square. Equal rows must lie in a ball of radius 0."""


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squared = first @ second.T
    squared *= -2
    squared += np.einsum("ij,ij->i", first, first)[:, None]
    squared += np.einsum("ij,ij->i", second, second)
    return squared.clip(min=0, out=squared)


def _blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK))


def _squared_radii(rows: np.ndarray, k: int) -> np.ndarray:
    """To each row's k-th nearest other row."""
    radii = [np.partition(squared_distances(block, rows), k)[:, k].copy() for block in _blocks(rows)]
    return np.concatenate(radii) + ROUNDING * np.vdot(rows, rows) / len(rows)


def knn_precision_and_recall(generated: np.ndarray, real: np.ndarray, k: int = 3) -> tuple[float, float]:
    """The share of generated rows in some real row's k-NN ball, and the reverse (Kynkäänniemi et al., 2019)."""
    origin = real.mean(axis=0, dtype=np.float64)
    generated, real = generated - origin, real - origin
    real_radii = _squared_radii(real, k)
    precise, recalled = 0, np.zeros(len(real), bool)
    for block, radii in zip(_blocks(generated), _blocks(_squared_radii(generated, k)), strict=True):
        squared = squared_distances(block, real)
        precise += int((squared <= real_radii).any(axis=1).sum())
        recalled |= (squared <= radii[:, None]).any(axis=0)
    return precise / len(generated), float(recalled.mean())


class Nearest:
    """Each query's k nearest rows, nearest first, of a set that comes block by block."""

    def __init__(self, queries: int, k: int) -> None:
        self.squared = np.full((queries, k), np.inf, np.float32)
        self.rows = np.zeros((queries, k), np.int64)
        self.seen = 0

    def add(self, squared: np.ndarray) -> None:
        """The queries' squared distances to the set's next rows."""
        k, count = self.rows.shape[1], squared.shape[1]
        best = np.argpartition(squared, min(k, count) - 1)[:, :k]
        distances = np.hstack([self.squared, np.take_along_axis(squared, best, 1)])
        order = distances.argsort(kind="stable")[:, :k]
        self.squared = np.take_along_axis(distances, order, 1)
        self.rows = np.take_along_axis(np.hstack([self.rows, self.seen + best]), order, 1)
        self.seen += count
