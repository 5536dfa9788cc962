"""A real set of which only the features' mean and covariance are at hand: an .npz with `mu` and `sigma`."""

import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastmcl.data.decode import Progress
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features
from fastmcl.evaluation.names import STANDARDISED
from fastmcl.evaluation.pixels import BACKGROUND
from fastmcl.files import explaining
from fastmcl.metrics.class_score import ClassScore
from fastmcl.metrics.moments import Moments, Standardiser, frechet_distance


@dataclass(frozen=True)
class SavedStatistics:
    path: Path
    mean: np.ndarray
    covariance: np.ndarray

    def score(
        self, features: Features, batches: Iterable[np.ndarray], count: int, progress: Progress
    ) -> dict[str, Any]:
        """The distance and the classifier score. The other scores need the real samples themselves."""
        moments, class_score, logits, name = Moments(), ClassScore(count), None, features.name
        mean, covariance, standard = self.mean, self.covariance, Standardiser.of(self.mean, self.covariance.diagonal())
        for batch in batches:
            rows, logits = features(batch)
            name = "coordinates" if batch.ndim == 2 else features.name
            if rows.shape[1] != len(self.mean):
                raise UserError(
                    f"the statistics in {self.path} are of {len(self.mean):,} features, and {name} gives "
                    f"{rows.shape[1]:,}; give the --features that made them"
                )
            moments.add(standard(rows) if batch.ndim == 2 else rows)
            if logits is not None:
                class_score.add(logits)
            progress(moments.count, count)
        if batch.ndim == 2:
            mean, covariance = standard(mean), covariance / np.outer(standard.scale, standard.scale)
        distance = frechet_distance(moments.mean, moments.covariance, mean, covariance)
        scores: dict[str, Any] = {"distance": distance}
        if logits is not None:
            scores["class_score"], scores["class_score_std"] = class_score.result()
        if features.standard:
            scores["fid"], scores["inception_score"] = distance, scores["class_score"]
        scores["method"] = {
            "features": name,
            "standard_inception": features.standard,
            "generated_count": count,
            "real_statistics": self.path.name,
        }
        if batch.ndim == 2:
            scores["method"] |= STANDARDISED
        if batch.shape[3:] == (4,):
            scores["method"]["background"] = BACKGROUND
        return scores


def _holds_statistics(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"mu.npy", "sigma.npy"} <= set(archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False  # Reading it as a set will say what is wrong.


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
