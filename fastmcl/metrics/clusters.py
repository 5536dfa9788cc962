"""Scores that compare two sets' histograms over k-means clusters: PRD, NDB and JSD."""

import warnings
from statistics import NormalDist

import numpy as np

ANGLES = 1001


def cluster_centres(rows: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    from sklearn.cluster import MiniBatchKMeans

    with warnings.catch_warnings(action="ignore"):  # A collapsed generator gives fewer distinct rows than clusters.
        return MiniBatchKMeans(min(clusters, len(rows)), n_init=3, random_state=seed % 2**32).fit(rows).cluster_centers_


def histogram(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """How many rows are nearest to each centre."""
    origin = centres.mean(axis=0)
    centres = centres - origin
    nearest = (np.square(centres).sum(axis=1) - 2 * (rows - origin) @ centres.T).argmin(axis=1)
    return np.bincount(nearest, minlength=len(centres))


def prd_curve(generated: np.ndarray, real: np.ndarray) -> np.ndarray:
    """`[2, ANGLES]` precision and recall of two distributions (Sajjadi et al., 2018)."""
    slopes = np.tan(np.linspace(1e-10, np.pi / 2 - 1e-10, ANGLES))
    precision = np.minimum(slopes[:, None] * real, generated).sum(axis=1)
    return np.stack([precision, precision / slopes]).clip(0, 1)


def best_f_scores(curve: np.ndarray) -> tuple[float, float]:
    """The greatest F_8, which stands for recall, and F_1/8, which stands for precision."""
    precision, recall = curve

    def best(beta: float) -> float:
        return float(((1 + beta**2) * precision * recall / (beta**2 * precision + recall + 1e-10)).max())

    return best(8), best(1 / 8)


def prd_scores(
    generated: np.ndarray, real: np.ndarray, seed: int, clusters: int = 20, runs: int = 10
) -> tuple[float, float]:
    """Recall and precision of two sets of features. The larger is cut to the size of the smaller."""
    count = min(len(generated), len(real))
    sets = generated[:count], real[:count]
    curves = []
    for run in range(runs):
        centres = cluster_centres(np.concatenate(sets), clusters, seed + run)
        curves.append(prd_curve(*(histogram(rows, centres) / count for rows in sets)))
    return best_f_scores(np.mean(curves, axis=0))


def kl_divergence(p: np.ndarray, q: np.ndarray) -> float:
    held = p > 0
    return float(p[held] @ np.log(p[held] / q[held]))


def ndb_and_jsd(generated: np.ndarray, real: np.ndarray, significance: float = 0.05) -> tuple[int, float]:
    """From two sets' counts per bin: the bins that fail a pooled two-sided z-test, and the divergence in nats."""
    p, q = generated / generated.sum(), real / real.sum()
    pooled = (generated + real) / (generated.sum() + real.sum())
    spread = np.sqrt(pooled * (1 - pooled) * (1 / generated.sum() + 1 / real.sum()))
    middle = (p + q) / 2
    different = np.abs(p - q) > NormalDist().inv_cdf(1 - significance / 2) * spread
    return int(different.sum()), (kl_divergence(p, middle) + kl_divergence(q, middle)) / 2
