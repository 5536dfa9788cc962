"""Scoring batches of samples against one real dataset."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from fastmcl.config import Config
from fastmcl.config.data import DataSettings
from fastmcl.config.local_paths import require_paths
from fastmcl.data.arrays import release_pages, slices
from fastmcl.data.cache import cache_folder
from fastmcl.data.dataset import Dataset
from fastmcl.data.report import Progress, no_progress
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features, load_features
from fastmcl.evaluation.pair_scores import pair_scores
from fastmcl.evaluation.per_class import ENOUGH, Classed, ClassScores, class_scores
from fastmcl.evaluation.pixels import pixel_rows
from fastmcl.evaluation.summary import FeatureSummary
from fastmcl.files import atomic_file, locked
from fastmcl.inference.generator import TrainedRun
from fastmcl.metrics.clusters import cluster_centres, histogram, ndb_and_jsd, prd_scores
from fastmcl.metrics.heads import dead_heads, purity
from fastmcl.metrics.kernel import kernel_distance
from fastmcl.metrics.moments import Moments, Standardiser, principal_components
from fastmcl.metrics.neighbours import knn_precision_and_recall
from fastmcl.tasks.conditions import Pick, picker
from fastmcl.tasks.task import task_for

STATISTICS_VERSION = 2
"""Raise it whenever the cached statistics of the same dataset would change."""
MOST_CLUSTERED = 10_000
"""k-means, KID and k-NN need their rows in memory, so they see this many of each side."""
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
        raise UserError(f"scoring needs at least {FEWEST} samples on each side; got {len(array)}")
    return np.random.default_rng(seed).choice(len(array), min(count, len(array)), replace=False)


def too_few_samples(count: int, dimensions: int) -> list[str]:
    """A warning if a covariance from `count` samples must be singular."""
    if count > dimensions:
        return []
    return [
        f"{count:,} samples are too few for {dimensions:,} features: the Fréchet distance is strongly biased upwards. "
        "Compare it only with one from the same counts"
    ]


def classes_of(dataset: Dataset, chosen: np.ndarray, seed: int) -> Classed | None:
    """Those of a dataset whose `chosen` rows are scored, if it has any."""
    labels = dataset.labels
    if labels is None:
        return None

    def more(numbers: list[int]) -> tuple[list[int], Iterable[np.ndarray]]:
        rng = np.random.default_rng(seed)
        rows = [rng.permutation(np.flatnonzero(labels == number))[:ENOUGH] for number in numbers]
        return [*map(len, rows)], shuffled_batches(dataset.array, np.concatenate(rows))

    return Classed(dataset.class_names(), labels[chosen], more)


def in_pairs(pick: Pick) -> Pick:
    """Each condition for two samples running."""
    return lambda numbers: pick(numbers // 2)


def _standardiser(points: np.ndarray) -> Standardiser:
    origin = points[0].astype(np.float64)  # So that a constant column's variance is exactly 0.
    mean = sum((rows - origin).sum(0) for rows in slices(points)) / len(points) + origin
    squares = np.sum([np.square(rows - mean).sum(0) for rows in slices(points)], axis=0)
    return Standardiser.of(mean, squares / (len(points) - 1))


class Scorer:
    def __init__(
        self,
        real: Dataset,
        features: Features,
        count: int,
        seed: int,
        data: DataSettings,
        progress: Progress = no_progress,
        *,
        in_full: bool = False,
    ) -> None:
        """`in_full` adds the slow scores, which training does without: the k-NN ones, and each class's."""
        from fastmcl.evaluation.modes import modes_of  # SciPy takes a while to import.

        real = real.scored
        self._real, self._features, self._count, self._seed, self._progress = real, features, count, seed, progress
        self._in_full, self._scores_classes = in_full, in_full and not data.stack_channels
        self._chosen = choose(real.array, count, seed)
        self._standard = _standardiser(real.array) if real.array.ndim == 2 else None
        self._modes = modes_of(real, data, self._standard)

        key = hashlib.sha256(ascii((STATISTICS_VERSION, features.identity, seed, real.array.shape[1:])).encode())
        for batch in shuffled_batches(real.array, self._chosen):
            key.update(self._compared(batch).tobytes())
        path = cache_folder(data.cache) / "statistics" / f"{key.hexdigest()[:32]}.npz"
        with locked(path.with_suffix(".lock")):
            if not path.exists():
                measured = self._real_statistics()
                with atomic_file(path) as file:
                    np.savez(file, **measured)
        with np.load(path) as statistics:
            self._statistics = dict(statistics)
        self.dimensions = len(self._statistics["mean"])
        self.warnings = too_few_samples(len(self._chosen), self.dimensions)

    def _compared(self, samples: np.ndarray) -> np.ndarray:
        return samples if self._standard is None else self._standard(samples).astype(np.float32)

    def _rows(self, samples: np.ndarray) -> np.ndarray:
        return self._features(self._compared(samples))[0]

    def _summarise(
        self, batches: Iterable[np.ndarray], count: int, bin_centres: np.ndarray
    ) -> tuple[FeatureSummary, dict[str, Any]]:
        """What the scores need of one side: its features' summary, its first features, and its pixels' statistics."""
        summary, pixel_moments = FeatureSummary(self._features, count), Moments()
        first_rows, bins = [], np.zeros(len(bin_centres), np.int64)
        for batch in map(self._compared, batches):
            (rows, logits), pixels = self._features(batch), pixel_rows(batch)
            if summary.moments.count < MOST_CLUSTERED:
                first_rows.append(rows[: MOST_CLUSTERED - summary.moments.count])
            summary.add(rows, logits)
            pixel_moments.add(pixels)
            bins += histogram(pixels, bin_centres)
            self._progress(summary.moments.count, count)
        components = principal_components(pixel_moments.covariance)
        return summary, {"rows": np.concatenate(first_rows), "bins": bins, "components": components}

    def _real_statistics(self) -> dict[str, Any]:
        clustered = shuffled_batches(self._real.array, self._chosen[:MOST_CLUSTERED])
        pixels = np.concatenate([pixel_rows(self._compared(batch)) for batch in clustered])
        centres = cluster_centres(pixels, NDB_BINS, self._seed)
        summary, rest = self._summarise(shuffled_batches(self._real.array, self._chosen), len(self._chosen), centres)
        return rest | {"mean": summary.moments.mean, "covariance": summary.moments.covariance, "bin_centres": centres}

    def score(self, batches: Iterable[np.ndarray], count: int, classes: Classed | None = None) -> dict[str, Any]:
        real, modes, on_modes = self._statistics, self._modes, np.zeros((), np.int64)

        def counted(batch: np.ndarray) -> np.ndarray:
            nonlocal on_modes
            on_modes = on_modes if modes is None else on_modes + modes.count(batch)
            return batch

        summary, ours = self._summarise(map(counted, batches), count, real["bin_centres"])
        scores = summary.scores(
            real["mean"],
            real["covariance"],
            self._real.array.shape[1:],
            real_count=len(self._chosen),
            prd_count=min(count, len(self._chosen), MOST_CLUSTERED),
            ndb_bins=len(real["bins"]),
            seed=self._seed,
        )
        if self._standard is None:  # A cubic kernel on coordinates would depend on their origin.
            scores["kernel_distance"] = kernel_distance(ours["rows"], real["rows"])
        if self._features.standard:
            scores["kid"] = scores["kernel_distance"]
        scores["recall"], scores["precision"] = prd_scores(ours["rows"], real["rows"], self._seed)
        if self._in_full:
            scores["knn_precision"], scores["knn_recall"] = knn_precision_and_recall(ours["rows"], real["rows"])
        scores["ndb"], scores["jsd"] = ndb_and_jsd(ours["bins"], real["bins"])
        scores["components"], scores["real_components"] = ours["components"], int(real["components"])
        if modes is not None:
            scores |= {"modes": len(on_modes), **modes.scores(on_modes, count)}
        if self._scores_classes and classes and (per_class := self._per_class(classes, ours["rows"])):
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
        names, condition = trained.shapes.classes, trained.condition
        if pick is None or not names:
            return None

        def more(numbers: list[int]) -> tuple[list[int], Iterable[np.ndarray]]:
            values = condition.parse(trained, {"classes": [names[number] for number in numbers]}).values
            return [ENOUGH] * len(numbers), trained.generate(
                ENOUGH * len(numbers), self._seed, condition.picker(values, ENOUGH, self._seed)
            )

        return Classed(names, condition.classes_of(trained, pick(np.arange(min(self._count, MOST_CLUSTERED)))), more)

    def conditions(self, trained: TrainedRun) -> Pick | None:
        """As the real dataset has them."""
        own = picker(trained.condition.of_dataset(self._real), seed=self._seed)
        return own or trained.condition.draw(trained, self._seed)

    def score_run(self, trained: TrainedRun) -> dict[str, Any]:
        pick = self.conditions(trained)
        count = len(self._chosen) if trained.condition.has_pairs else self._count  # An input has one output.
        batches = trained.generate(count, self._seed, pick)
        scores = self.score(batches, count, self._classes_of_run(trained, pick))
        if trained.condition.has_pairs:
            scores |= pair_scores(trained, self._real, self._seed)
        elif pick is not None:
            pairs = scores["method"]["diversity_pairs"] = min(self._count // 2, MOST_PAIRS)
            rows = np.concatenate([*map(self._rows, trained.generate(2 * pairs, self._seed, in_pairs(pick)))])
            scores["diversity"] = float(np.linalg.norm(rows[::2] - rows[1::2], axis=1).mean())
        if trained.heads is not None:
            experts = trained.real_experts(self._real, self._chosen)
            scores["heads_in_use"] = trained.heads - len(dead_heads(np.bincount(experts, minlength=trained.heads)))
            if self._real.labels is not None:
                scores["purity"] = purity(experts, self._real.labels[self._chosen])
        return scores

    def rehearse(self, trained: TrainedRun) -> None:
        """One batch through each network that `score_run` uses."""
        for batch in trained.generate(min(self._count, trained.batch), self._seed, self.conditions(trained)):
            self._features(batch)
        if trained.heads is not None:
            trained.real_experts(self._real, self._chosen[: trained.batch])


def features_for(config: Config, device: torch.device) -> Features:
    if task_for(config).family.points:
        return load_features("pixels", device)
    require_paths(config, "eval.features")
    return load_features(config.eval.features, device)


def training_scorer(config: Config, real: Dataset, device: torch.device) -> Scorer:
    """Loads the weights and scores the real dataset now, so that what can fail does so before step one."""
    return Scorer(real, features_for(config, device), config.eval.count, 0, config.data)
