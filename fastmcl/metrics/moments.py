"""Mean and covariance, and the scores that need only those."""

from typing import NamedTuple

import numpy as np

CONSTANT = 1e-14
"""A spread below this share of the mean is float64's rounding."""


class Moments:
    """Accumulated in float64 about the first batch's mean, so that a large offset costs no digits."""

    def __init__(self) -> None:
        self.count = 0
        self._origin = self._sum = self._products = np.zeros(())

    def add(self, rows: np.ndarray) -> None:
        if self.count == 0:
            self._origin = rows.mean(axis=0, dtype=np.float64)
            self._products = np.zeros((rows.shape[1], rows.shape[1]))
        shifted = rows - self._origin
        self.count += len(rows)
        self._sum = self._sum + shifted.sum(axis=0)
        self._products += shifted.T @ shifted

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / self.count

    @property
    def covariance(self) -> np.ndarray:
        return (self._products - np.outer(self._sum, self._sum) / self.count) / (self.count - 1)


def _factor(covariance: np.ndarray) -> np.ndarray:
    """`[features, rank]`, whose product with its transpose is the covariance. Few samples make it narrow, and quick."""
    from scipy.linalg.lapack import dpstrf  # It takes a while to import.

    lower, pivots, rank, _ = dpstrf(covariance, lower=True)
    return np.tril(lower[:, :rank])[pivots.argsort()]


def frechet_distance(mean_a: np.ndarray, cov_a: np.ndarray, mean_b: np.ndarray, cov_b: np.ndarray) -> float:
    """Through a symmetric matrix's eigenvalues, which unlike sqrtm stay real when samples are fewer than features."""
    half = _factor(cov_a)
    cross = np.sqrt(np.linalg.eigvalsh(half.T @ cov_b @ half).clip(min=0)).sum()
    return max(0.0, float(np.square(mean_a - mean_b).sum() + np.trace(cov_a) + np.trace(cov_b) - 2 * cross))


def principal_components(covariance: np.ndarray, energy: float = 0.83) -> int:
    """How many components hold this share of the variance: the LCNN paper's count of modes."""
    half = _factor(covariance)
    held = np.linalg.eigvalsh(half.T @ half)[::-1].clip(min=0).cumsum()
    return int(np.searchsorted(held, energy * held[-1])) + 1 if len(held) else 0


class Standardiser(NamedTuple):
    """Gives every column of a set of points mean 0 and variance 1, so that its units do not weigh in a score."""

    mean: np.ndarray
    scale: np.ndarray

    @staticmethod
    def of(mean: np.ndarray, variance: np.ndarray) -> "Standardiser":
        """A constant column keeps its units."""
        spread = np.sqrt(variance)
        return Standardiser(mean, np.where(spread > CONSTANT * np.abs(mean), spread, 1))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean) / self.scale
