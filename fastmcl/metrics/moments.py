"""Mean and covariance, and the scores that need only those."""

import numpy as np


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


def frechet_distance(mean_a: np.ndarray, cov_a: np.ndarray, mean_b: np.ndarray, cov_b: np.ndarray) -> float:
    """Through symmetric eigendecompositions, which unlike sqrtm stay real when samples are fewer than features."""
    values, vectors = np.linalg.eigh(cov_a)
    half = vectors * np.sqrt(values.clip(min=0))
    cross = np.sqrt(np.linalg.eigvalsh(half.T @ cov_b @ half).clip(min=0)).sum()
    return max(0.0, float(np.square(mean_a - mean_b).sum() + np.trace(cov_a) + np.trace(cov_b) - 2 * cross))


def principal_components(covariance: np.ndarray, energy: float = 0.83) -> int:
    """How many components hold this share of the variance: the LCNN paper's count of modes."""
    held = np.linalg.eigvalsh(covariance)[::-1].clip(min=0).cumsum()
    return int(np.searchsorted(held, energy * held[-1])) + 1 if held[-1] > 0 else 0
