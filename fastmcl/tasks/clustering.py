"""Giving each image a head: k-means on codes that sum up its features, within classes where the data has them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastmcl.data.report import Progress

MOST_FITTED = 8192
"""The centres are fitted to at most this many images, so that memory does not grow with the data."""
PRIOR_IMAGES = 2
"""Each covariance leans to the heads' pooled one by this many images, so that a tiny cluster has variety too."""
BATCH = 32


class Clusters(NamedTuple):
    assignment: np.ndarray
    """uint8: each image's head."""
    classes: np.ndarray
    """Each head's class."""
    centre: np.ndarray
    basis: np.ndarray
    """An image's code is (features − centre) @ basis."""
    means: np.ndarray
    roots: np.ndarray
    """Of each head's codes: their mean, and the Cholesky factor of their covariance."""


def heads_by_class(counts: np.ndarray, heads: int) -> np.ndarray:
    """One each, and each further one to the class whose clusters are then the largest."""
    shares = np.ones(len(counts), np.int64)
    for _ in range(heads - len(counts)):
        shares[np.argmax(counts / (shares + 0.5) * (shares < counts))] += 1
    return shares


def _fitted_rows(labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A sample in which each class has as many images for each of its heads."""
    order = rng.permutation(len(labels))
    each = MOST_FITTED // shares.sum()
    return np.sort(
        np.concatenate([order[labels[order] == label][: each * share] for label, share in enumerate(shares)])
    )


def _basis(centred: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The principal components, half whitened: colour and layout would otherwise drown the rest."""
    from sklearn.utils.extmath import randomized_svd

    _, spreads, directions = randomized_svd(centred, min(size, *centred.shape), random_state=seed)
    basis = np.pad(directions.T / np.sqrt(spreads + 1e-3 * spreads[0] + 1e-6), ((0, 0), (0, size - len(spreads))))
    return basis / (np.sqrt(np.square(centred @ basis).mean()) or 1)


def _roots(offsets: np.ndarray, assignment: np.ndarray, heads: int) -> np.ndarray:
    prior = PRIOR_IMAGES * (offsets.T @ offsets / len(offsets) + 1e-4 * np.eye(offsets.shape[1]))
    members = (offsets[assignment == head] for head in range(heads))
    return np.linalg.cholesky([(own.T @ own + prior) / (len(own) + PRIOR_IMAGES) for own in members])


def cluster(
    describe: Callable[[np.ndarray], np.ndarray],
    labels: np.ndarray,
    heads: int,
    code_size: int,
    seed: int,
    progress: Progress,
) -> Clusters:
    """`describe` gives the features of those rows, and sees each row once. Every head gets an image at least."""
    from sklearn.cluster import KMeans

    shares, done = heads_by_class(np.bincount(labels), heads), 0
    classes, assignment = np.arange(len(shares)).repeat(shares), np.empty(len(labels), np.uint8)

    def counted(rows: np.ndarray) -> np.ndarray:
        nonlocal done
        features, done = describe(rows), done + len(rows)
        progress(done, len(labels))
        return features

    def in_batches(rows: np.ndarray) -> list[np.ndarray]:
        return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]

    fitted = _fitted_rows(labels, shares, np.random.default_rng(seed))
    features = np.concatenate([counted(rows) for rows in in_batches(fitted)])
    centre = features.mean(0)
    basis = _basis(features - centre, code_size, seed % 2**32)
    # The jitter tells copies apart, which would otherwise leave a cluster empty.
    codes = (features - centre) @ basis + np.random.default_rng(seed).normal(0, 1e-4, (len(fitted), code_size))
    means = np.empty((heads, code_size))
    for label, share in enumerate(shares):
        members = labels[fitted] == label
        found = KMeans(share, n_init=1, random_state=seed % 2**32).fit(codes[members])
        means[classes == label] = found.cluster_centers_
        assignment[fitted[members]] = np.flatnonzero(classes == label)[found.labels_]
    for rows in in_batches(np.delete(np.arange(len(labels)), fitted)):
        distances = np.square(((counted(rows) - centre) @ basis)[:, None] - means).sum(2)
        assignment[rows] = np.where(labels[rows, None] == classes, distances, np.inf).argmin(1)
    roots = _roots(codes - means[assignment[fitted]], assignment[fitted], heads)
    return Clusters(assignment, classes, centre, basis, means, roots)
