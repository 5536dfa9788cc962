"""Scoring batches of samples against one real set."""

import hashlib
import importlib.util
import io
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.config import Config
from fastmcl.config.local_paths import require_paths
from fastmcl.data import ring
from fastmcl.data.arrays import release_pages, slices
from fastmcl.data.decode import Progress
from fastmcl.data.load import Samples, cache_folder
from fastmcl.data.real_set import is_ring
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features, load_features
from fastmcl.evaluation.names import STANDARDISED
from fastmcl.evaluation.per_class import ENOUGH, Classed, ClassScores, class_scores
from fastmcl.evaluation.pixels import BACKGROUND, pixel_rows
from fastmcl.evaluation.stacked_modes import classifier_for, count_modes, stacked_scores
from fastmcl.files import locked, write_atomically
from fastmcl.inference.trained import Pick, TrainedRun, picker
from fastmcl.metrics.class_score import ClassScore
from fastmcl.metrics.clusters import cluster_centres, histogram, ndb_and_jsd, prd_scores
from fastmcl.metrics.heads import dead_heads, purity
from fastmcl.metrics.kernel import kernel_distance
from fastmcl.metrics.moments import Moments, Standardiser, frechet_distance, principal_components
from fastmcl.metrics.neighbours import knn_precision_and_recall
from fastmcl.tasks.task import task_for

STATISTICS_VERSION = 2
"""Raise it whenever the cached statistics of the same real set would change."""
MOST_CLUSTERED = 10_000
"""k-means, KID and k-NN need their rows in memory, so they see this many of each set."""
MOST_PAIRS = 2000
NDB_BINS = 100
BATCH = 256
FEWEST = 20


def shuffled_batches(array: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(indices), BATCH):
        yield array[indices[start : start + BATCH]]
        release_pages(array)


def choose(array: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Indices in a random order, since a folder is often sorted by class."""
    if len(array) < FEWEST:
        raise UserError(f"scoring needs at least {FEWEST} samples in each set; got {len(array)}")
    return np.random.default_rng(seed).choice(len(array), min(count, len(array)), replace=False)


def too_few_samples(count: int, dimensions: int) -> list[str]:
    """A warning if a covariance from `count` samples must be singular."""
    if count > dimensions:
        return []
    return [
        f"{count:,} samples are too few for {dimensions:,} features: the Fréchet distance is strongly biased upwards. "
        "Compare it only with one from the same counts"
    ]


def classes_of(samples: Samples, chosen: np.ndarray, seed: int) -> Classed | None:
    """Those of a stored dataset whose `chosen` rows are scored, if it has any."""
    labels = samples.read_labels()
    if labels is None:
        return None

    def more(numbers: list[int]) -> tuple[list[int], Iterable[np.ndarray]]:
        rng = np.random.default_rng(seed)
        rows = [rng.permutation(np.flatnonzero(labels == number))[:ENOUGH] for number in numbers]
        return [*map(len, rows)], shuffled_batches(samples.array, np.concatenate(rows))

    return Classed(samples.class_names(), labels[chosen], more)


def _standardiser(points: np.ndarray) -> Standardiser:
    origin = points[0].astype(np.float64)  # So that a constant column's variance is exactly 0.
    mean = sum((rows - origin).sum(0) for rows in slices(points)) / len(points) + origin
    squares = np.sum([np.square(rows - mean).sum(0) for rows in slices(points)], axis=0)
    return Standardiser.of(mean, squares / (len(points) - 1))


class _Summary:
    """What the scores need of one set."""

    def __init__(self, features: Features, bin_centres: np.ndarray, count: int) -> None:
        self._features, self._bin_centres = features, bin_centres
        self.features, self.pixels = Moments(), Moments()
        self.class_score, self.has_classes = ClassScore(count), False
        self.bins = np.zeros(len(bin_centres), np.int64)
        self._first_rows: list[np.ndarray] = []

    def add(self, samples: np.ndarray) -> None:
        (rows, logits), pixels = self._features(samples), pixel_rows(samples)
        if self.features.count < MOST_CLUSTERED:
            self._first_rows.append(rows[: MOST_CLUSTERED - self.features.count])
        self.features.add(rows)
        self.pixels.add(pixels)
        self.bins += histogram(pixels, self._bin_centres)
        if logits is not None:
            self.has_classes = True
            self.class_score.add(logits)

    def first_rows(self) -> np.ndarray:
        return np.concatenate(self._first_rows)


class Scorer:
    def __init__(
        self,
        real: Samples,
        features: Features,
        count: int,
        seed: int,
        cache: Path,
        progress: Progress,
        is_ring: bool,
        *,
        is_stacked: bool = False,
        in_full: bool = False,
    ) -> None:
        """`in_full` adds the slow scores, which training does without: the k-NN ones, and each class's."""
        if importlib.util.find_spec("sklearn") is None:
            raise UserError("scoring needs the package scikit-learn: install fastmcl's extra [eval]")
        from fastmcl.metrics.modes import Modes  # SciPy takes a while to import.

        self._real, self._features, self._count, self._seed, self._progress = real, features, count, seed, progress
        self._in_full = in_full
        self._chosen = choose(real.array, count, seed)
        self._labels = real.read_labels()
        self._standard = _standardiser(real.array) if real.array.ndim == 2 else None
        self._modes = Modes(ring.CENTRES, np.full(len(ring.CENTRES), ring.SIGMA)) if is_ring else None
        self._modes_in_own_units = is_ring and self._labels is None
        if self._standard is not None and self._labels is not None:
            self._modes = Modes.of_classes(self._standard(real.array), self._labels)
        self._classifier = classifier_for(real, cache) if is_stacked else None

        key = hashlib.sha256(ascii((STATISTICS_VERSION, features.identity, seed, real.array.shape[1:])).encode())
        for batch in shuffled_batches(real.array, self._chosen):
            key.update(self._compared(batch).tobytes())
        path = cache / "statistics" / f"{key.hexdigest()[:32]}.npz"
        with locked(path.with_suffix(".lock")):
            if not path.exists():
                content = io.BytesIO()
                np.savez(content, **self._real_statistics())
                write_atomically(path, content.getvalue())
        with np.load(path) as statistics:
            self._statistics = dict(statistics)
        self.dimensions = len(self._statistics["mean"])
        self.warnings = too_few_samples(min(count, len(self._chosen)), self.dimensions)

    def _compared(self, samples: np.ndarray) -> np.ndarray:
        return samples if self._standard is None else self._standard(samples).astype(np.float32)

    def _rows(self, samples: np.ndarray) -> np.ndarray:
        return self._features(self._compared(samples))[0]

    def _summarise(self, batches: Iterable[np.ndarray], bin_centres: np.ndarray, count: int) -> _Summary:
        summary = _Summary(self._features, bin_centres, count)
        for batch in batches:
            summary.add(self._compared(batch))
            self._progress(summary.features.count, count)
        return summary

    def _real_statistics(self) -> dict[str, Any]:
        batches = partial(shuffled_batches, self._real.array)
        pixels = np.concatenate([pixel_rows(self._compared(x)) for x in batches(self._chosen[:MOST_CLUSTERED])])
        bin_centres = cluster_centres(pixels, NDB_BINS, self._seed)
        summary = self._summarise(batches(self._chosen), bin_centres, len(self._chosen))
        return {
            "mean": summary.features.mean,
            "covariance": summary.features.covariance,
            "rows": summary.first_rows(),
            "bin_centres": bin_centres,
            "bins": summary.bins,
            "components": principal_components(summary.pixels.covariance),
        }

    def score(self, batches: Iterable[np.ndarray], count: int, classes: Classed | None = None) -> dict[str, Any]:
        from fastmcl.metrics.modes import coverage

        real, modes, classifier = self._statistics, self._modes, self._classifier
        hits = np.zeros((), np.int64)

        def counting_hits() -> Iterator[np.ndarray]:
            nonlocal hits
            for batch in batches:
                if modes is not None:
                    hits = hits + modes.hits(batch if self._modes_in_own_units else self._compared(batch))
                elif classifier is not None:
                    hits = hits + count_modes(classifier, batch)
                yield batch

        summary = self._summarise(counting_hits(), real["bin_centres"], count)
        moments, rows = summary.features, summary.first_rows()
        scores: dict[str, Any] = {
            "distance": frechet_distance(moments.mean, moments.covariance, real["mean"], real["covariance"])
        }
        if self._real.array.ndim > 2:  # A cubic kernel on coordinates would depend on their origin.
            scores["kernel_distance"] = kernel_distance(rows, real["rows"])
        if summary.has_classes:
            scores["class_score"], scores["class_score_std"] = summary.class_score.result()
        if self._features.standard:
            scores["fid"], scores["inception_score"] = scores["distance"], scores["class_score"]
            scores["kid"] = scores["kernel_distance"]
        scores["recall"], scores["precision"] = prd_scores(rows, real["rows"], self._seed)
        if self._in_full:
            scores["knn_precision"], scores["knn_recall"] = knn_precision_and_recall(rows, real["rows"])
        scores["ndb"], scores["jsd"] = ndb_and_jsd(summary.bins, real["bins"])
        scores["components"] = principal_components(summary.pixels.covariance)
        scores["real_components"] = int(real["components"])
        if modes is not None:
            scores["modes"] = len(hits)
            scores["modes_covered"], scores["on_mode"] = coverage(hits, count)
        elif classifier is not None:
            scores |= stacked_scores(classifier, hits)
        scores["method"] = {
            "features": "coordinates" if self._real.array.ndim == 2 else self._features.name,
            "standard_inception": self._features.standard,
            "generated_count": count,
            "real_count": len(self._chosen),
            "prd_count": min(count, len(self._chosen), MOST_CLUSTERED),
            "ndb_bins": len(real["bins"]),
            "seed": self._seed,
        }
        if self._real.array.shape[3:] == (4,):
            scores["method"]["background"] = BACKGROUND
        if self._standard is not None:
            scores["method"] |= STANDARDISED
        if self._in_full and classes and classifier is None and (per_class := self._per_class(classes, rows)):
            scores["per_class"] = per_class
        return scores

    def _per_class(self, generated: Classed, rows: np.ndarray) -> ClassScores:
        """For each class that both sides name."""
        real = classes_of(self._real, self._chosen, self._seed)
        if real is None:
            return {}
        shared = set(generated.names)
        names = [name for name in real.names if name in shared]
        sides = generated.rows_of(names, rows, self._rows), real.rows_of(names, self._statistics["rows"], self._rows)
        are_images = self._standard is None
        return {name: class_scores(ours, theirs, are_images) for name, ours, theirs in zip(names, *sides, strict=True)}

    def _classes_of_run(self, trained: TrainedRun, pick: Pick | None) -> Classed | None:
        if pick is None or not trained.shapes.classes:
            return None

        def more(numbers: list[int]) -> tuple[list[int], Iterable[np.ndarray]]:
            drawn = trained.generate(ENOUGH * len(numbers), self._seed, picker(np.array(numbers), ENOUGH))
            return [ENOUGH] * len(numbers), drawn

        return Classed(trained.shapes.classes, pick(np.arange(min(self._count, MOST_CLUSTERED))), more)

    def _real_experts(self, trained: TrainedRun, rows: np.ndarray) -> np.ndarray:
        classes = self._real.conditions if trained.shapes.classes else self._labels
        return trained.real_experts(self._real.array, classes, rows)

    def _diversity(self, trained: TrainedRun, pairs: int) -> float:
        """The mean distance between the features of two samples with one condition."""
        batches = trained.generate(2 * pairs, self._seed, picker(self._real.conditions, 2, self._seed))
        rows = np.concatenate([*map(self._rows, batches)])
        return float(np.linalg.norm(rows[::2] - rows[1::2], axis=1).mean())

    def score_run(self, trained: TrainedRun) -> dict[str, Any]:
        pick = picker(self._real.conditions, seed=self._seed)
        batches = trained.generate(self._count, self._seed, pick)
        scores = self.score(batches, self._count, self._classes_of_run(trained, pick))
        if pick is not None:
            pairs = scores["method"]["diversity_pairs"] = min(self._count // 2, MOST_PAIRS)
            scores["diversity"] = self._diversity(trained, pairs)
        if trained.heads is not None:
            experts = self._real_experts(trained, self._chosen)
            scores["heads_in_use"] = trained.heads - len(dead_heads(np.bincount(experts, minlength=trained.heads)))
            if self._labels is not None:
                scores["purity"] = purity(experts, self._labels[self._chosen])
        return scores

    def rehearse(self, trained: TrainedRun) -> None:
        """One batch through each network that `score_run` uses."""
        for batch in trained.generate(min(self._count, trained.batch), self._seed, picker(self._real.conditions)):
            self._features(batch)
        if trained.heads is not None:
            self._real_experts(trained, self._chosen[: trained.batch])


def features_for(config: Config, device: torch.device) -> Features:
    if task_for(config).family.points:
        return load_features("pixels", device)
    require_paths(config, "eval.features")
    return load_features(config.eval.features, device)


def training_scorer(config: Config, real: Samples, device: torch.device) -> Scorer:
    """Loads the weights and scores the real set now, so that what can fail does so before step one."""
    features, cache = features_for(config, device), cache_folder(config.data.cache)
    count, on_ring, stacked = config.eval.count, is_ring(config.data), config.data.stack_channels
    return Scorer(real, features, count, 0, cache, lambda done, total: None, on_ring, is_stacked=stacked)
