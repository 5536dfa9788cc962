"""Mode coverage of point data."""

import numpy as np
from scipy.special import chdtrc, chdtri


class Modes:
    """Round Gaussians. A point is on a mode within 3σ in the plane, or the radius of equal mass in other dimensions."""

    def __init__(self, centres: np.ndarray, sigmas: np.ndarray) -> None:
        self.centres = centres
        self._squared_radii = np.square(sigmas) * chdtri(centres.shape[1], chdtrc(2, 9))

    @staticmethod
    def of_classes(points: np.ndarray, labels: np.ndarray) -> "Modes":
        classes = [points[labels == label] for label in np.unique(labels)]
        return Modes(np.stack([c.mean(axis=0) for c in classes]), np.sqrt([c.var(axis=0).mean() for c in classes]))

    def hits(self, points: np.ndarray) -> np.ndarray:
        """How many of the points are on each mode. A point counts for its nearest only."""
        squared = np.stack([np.square(points - centre).sum(axis=1) for centre in self.centres], axis=1)
        nearest = squared.argmin(axis=1)
        return np.bincount(nearest[squared.min(axis=1) <= self._squared_radii[nearest]], minlength=len(self.centres))


def coverage(hits: np.ndarray, count: int) -> tuple[int, float]:
    """The modes that hold 1% of the points (8% of an even share, with over 8 modes), and the share on any mode."""
    return int((hits >= count * min(0.01, 0.08 / len(hits))).sum()), float(hits.sum() / count)
