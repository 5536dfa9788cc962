"""The scores that need only a dataset's feature mean and covariance, which an .npz can hold as `mu` and `sigma`."""

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastmcl.data.report import Progress
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features
from fastmcl.evaluation.names import STANDARDISED
from fastmcl.evaluation.pixels import BACKGROUND
from fastmcl.files import explaining
from fastmcl.metrics.class_score import ClassScore
from fastmcl.metrics.moments import Moments, Standardiser, frechet_distance


class FeatureSummary:
    """Of `count` samples, which come batch by batch."""

    def __init__(self, features: Features, count: int) -> None:
        self._features, self._count = features, count
        self.moments, self._class_score, self._has_logits = Moments(), ClassScore(count), False

    def add(self, rows: np.ndarray, logits: np.ndarray | None) -> None:
        self.moments.add(rows)
        if logits is not None:
            self._has_logits = True
            self._class_score.add(logits)

    def scores(self, mean: np.ndarray, covariance: np.ndarray, shape: tuple[int, ...], **method: Any) -> dict[str, Any]:
        """Against a real dataset's moments. `shape` is a stored sample's, and `method` adds to the record."""
        are_points, standard = len(shape) == 1, self._features.standard
        scores: dict[str, Any] = {
            "distance": frechet_distance(self.moments.mean, self.moments.covariance, mean, covariance)
        }
        if self._has_logits:
            scores["class_score"], scores["class_score_std"] = self._class_score.result()
        if standard:
            scores["fid"], scores["inception_score"] = scores["distance"], scores["class_score"]
        name = "coordinates" if are_points else self._features.name
        method = {"features": name, "standard_inception": standard, "generated_count": self._count} | method
        method |= STANDARDISED if are_points else {"background": BACKGROUND} if shape[2] == 4 else {}
        return scores | {"method": method}


class SavedStatistics(NamedTuple):
    path: Path
    mean: np.ndarray
    covariance: np.ndarray

    def score(
        self, features: Features, batches: Iterable[np.ndarray], count: int, seed: int, progress: Progress
    ) -> dict[str, Any]:
        summary, (path, mean, covariance) = FeatureSummary(features, count), self
        standard = Standardiser.of(mean, covariance.diagonal())
        for batch in batches:
            rows, logits = features(batch)
            if rows.shape[1] != len(mean):
                name = "coordinates" if batch.ndim == 2 else features.name
                raise UserError(
                    f"the statistics in {path} are of {len(mean):,} features, and {name} gives "
                    f"{rows.shape[1]:,}; give the --features that made them"
                )
            summary.add(standard(rows) if batch.ndim == 2 else rows, logits)
            progress(summary.moments.count, count)
        if batch.ndim == 2:
            mean, covariance = standard(mean), covariance / np.outer(standard.scale, standard.scale)
        return summary.scores(mean, covariance, batch.shape[1:], real_statistics=path.name, seed=seed)


def _holds_statistics(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"mu.npy", "sigma.npy"} <= set(archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False  # Reading it as a dataset will say what is wrong.


def read_statistics(path: Path) -> SavedStatistics | None:
    """None if `path` is anything else."""
    if not path.is_file() or not _holds_statistics(path):
        return None
    try:
        with explaining("read", path), np.load(path) as arrays:
            mean, covariance = (arrays[key].astype(np.float64, casting="same_kind") for key in ("mu", "sigma"))
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read the statistics in {path}: {error}") from error
    if mean.ndim != 1 or mean.size == 0 or covariance.shape != (len(mean), len(mean)):
        shapes = f"{list(mean.shape)} and {list(covariance.shape)}"
        raise UserError(f"the statistics in {path} need mu of shape [F] and sigma of [F, F]; got {shapes}")
    if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
        raise UserError(f"the statistics in {path} hold a NaN or an infinity")
    if covariance.diagonal().min() < 0 or np.abs(covariance - covariance.T).max() > 1e-3 * np.abs(covariance).max():
        raise UserError(f"sigma in {path} is not a covariance: it is not symmetric, or has a negative variance")
    return SavedStatistics(path, mean, covariance)
