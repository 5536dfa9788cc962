"""Each class's samples against its real ones. In the scores of a whole dataset, a rare class hardly shows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fastmcl.metrics.kernel import kernel_distance
from fastmcl.metrics.moments import Moments, frechet_distance
from fastmcl.metrics.neighbours import knn_precision_and_recall

FEWEST, ENOUGH, MOST = 4, 50, 1000
"""Samples of a class: for any score, for no more to be fetched, and that are used."""

ClassScores = dict[str, dict[str, float]]


class Classed(NamedTuple):
    """The classes of one side of a comparison."""

    names: tuple[str, ...]
    labels: np.ndarray
    """The number, among `names`, of each of the samples that were scored first."""
    more: Callable[[list[int]], tuple[list[int], Iterable[np.ndarray]]]
    """For these classes: how many samples each can give, up to ENOUGH, and batches of those, class by class."""

    def rows_of(
        self, names: list[str], rows: np.ndarray, features: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """The features of each of these classes: those in `rows`, or new ones where those are too few."""
        numbers = {name: number for number, name in enumerate(self.names)}
        found = {numbers[name]: np.flatnonzero(self.labels[: len(rows)] == numbers[name])[:MOST] for name in names}
        rare = [number for number, held in found.items() if len(held) < ENOUGH]
        counts, batches = self.more(rare) if rare else ([], [])
        fetched, count_of = chain.from_iterable(map(features, batches)), dict(zip(rare, counts, strict=True))
        for number, held in found.items():
            yield np.stack([*islice(fetched, count_of[number])]) if number in count_of else rows[held]


def _moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    moments = Moments()
    moments.add(rows)
    return moments.mean, moments.covariance


def class_scores(generated: np.ndarray, real: np.ndarray, are_images: bool) -> dict[str, float]:
    """From one class's features."""
    scores: dict[str, float] = {"generated_count": len(generated), "real_count": len(real)}
    if min(len(generated), len(real)) >= FEWEST:
        turned = np.concatenate([generated, real])
        if len(turned) < turned.shape[1]:  # They span no more dimensions, and a turn keeps the distance.
            turned = np.transpose(np.linalg.qr(turned.T.astype(np.float64), mode="r"))
        scores["distance"] = frechet_distance(*_moments(turned[: len(generated)]), *_moments(turned[len(generated) :]))
        if are_images:
            scores["kernel_distance"] = kernel_distance(generated, real)
        scores["knn_precision"], scores["knn_recall"] = knn_precision_and_recall(generated, real)
    return scores
