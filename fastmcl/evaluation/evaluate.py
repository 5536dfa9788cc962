"""What `fastmcl eval` does with a run, or with a set of samples."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastmcl.config import Config, EvalSettings
from fastmcl.config.data import DataSettings
from fastmcl.config_files import build_config, only_reading
from fastmcl.data.decode import Progress
from fastmcl.data.digests import array_digest
from fastmcl.data.load import Samples, cache_folder, load_images, load_points
from fastmcl.data.real_set import FileReader, is_ring
from fastmcl.data.shapes import Shapes
from fastmcl.data.sources import find_source
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features, load_features
from fastmcl.evaluation.kept_scores import KeptScores, keep, last_log, owning_run
from fastmcl.evaluation.memorising import MOST_SEARCHED, memorising
from fastmcl.evaluation.perceptual import LPIPS_CHOICES, lpips_diversity
from fastmcl.evaluation.saved_statistics import SavedStatistics, read_statistics
from fastmcl.evaluation.scorer import (
    FEWEST,
    MOST_PAIRS,
    Scorer,
    choose,
    classes_of,
    features_for,
    shuffled_batches,
    too_few_samples,
)
from fastmcl.files import write_atomically
from fastmcl.inference.arguments import whole_number
from fastmcl.inference.conditions import class_numbers, like_the_data
from fastmcl.inference.trained import Pick, TrainedRun, picker
from fastmcl.runs.outputs import check_output
from fastmcl.tasks.samples import load_samples, shapes_of

FITTING_KEYS = ("data.fit", "data.resample", "data.mirror")
SHAPE_KEYS = ("data.size", "data.channels", "data.stack_channels")
"""A run has its own."""


def scoring_settings(stated: dict[str, Any], of_run: bool) -> dict[str, Any]:
    """The settings, if all of them say how to read the sets that are compared."""
    others = FITTING_KEYS if of_run else FITTING_KEYS + SHAPE_KEYS
    try:
        only_reading({key: value for key, value in stated.items() if key not in others})
    except UserError as error:
        raise UserError(f"{error}. It also takes {', '.join(others)}") from error
    return stated


class _Result(NamedTuple):
    scores: dict[str, Any]
    data: str
    data_digest: str
    pairs_sheet: bytes | None = None


def _in_words(data: DataSettings, given: Path | None, digest: str) -> str:
    """With no folder's name, which could be a user's."""
    name = "the run's data" if given is None else f"{given.name if given.is_file() else 'a folder'} ({digest[:8]})"
    return name if data.split == "train" else f"{name}, split {data.split}"


def _with_the_runs_classes(real: Samples, shapes: Shapes, trained: TrainedRun) -> Samples:
    """A class is its name, so the real set may lack some of the run's, or number them otherwise."""
    own = trained.shapes
    if not set(shapes.classes) <= set(own.classes):
        raise UserError(f"the real set has the classes {shapes.classes}, and the run the classes {own.classes}")
    if (shapes.sample, shapes.embedding) != (own.sample, own.embedding):
        raise UserError(f"the real set has the shape {shapes.sample}, and the run the shape {own.sample}")
    if not own.classes:
        return real
    return replace(real, conditions=class_numbers(trained, list(shapes.classes))[real.read_labels()])


def _generator_digest(trained: TrainedRun) -> str:
    digest = hashlib.sha256()
    for tensor in trained.generator.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclass
class Evaluation:
    data: Path | None
    features: str | None
    count: int | None
    seed: int
    device: torch.device
    warn: Callable[[str], None]
    decoding: Progress
    scoring: Progress
    reading: dict[str, Any]
    """Settings that say how to read the real set, over the run's own."""
    lpips: str | None = None
    """One of LPIPS_CHOICES. By default alex, unless the features need no network."""
    pairs: Path | None = None
    """Where to write the sheet of the closest pairs, besides in the run."""
    searching: Progress = lambda done, total: None
    wrote: Callable[[Path], None] = lambda path: None

    def __post_init__(self) -> None:
        self.seed = whole_number("--seed", self.seed, 0)
        self.count = None if self.count is None else whole_number("--count", self.count, FEWEST)
        self.features = None if self.features is None else os.fspath(self.features)
        if self.pairs is not None and self.pairs.suffix.lower() != ".png":
            raise UserError(f"--pairs must be a file of its own that ends in .png; got {self.pairs}")
        check_output(self.pairs, self.data, self.features)

    def _noted(self, samples: Samples) -> Samples:
        for note in samples.notes:
            self.warn(note)
        return samples

    def of_run(self, trained: TrainedRun, opened_from: Path) -> dict[str, Any]:
        """If `opened_from` is a run, or a file that one keeps, the scores are also left in that run."""
        self._check_lpips(trained.task.condition is not None and not trained.shapes.are_points)
        run = owning_run(opened_from)
        logged = None if run is None else last_log(run, trained.step)
        saved = None if self.data is None else read_statistics(self.data)
        result = self._of_run_against_set(trained) if saved is None else self._of_run_against_saved(trained, saved)
        if run is not None:
            kept = KeptScores(
                step=trained.step,
                data=result.data,
                data_digest=result.data_digest,
                reverse=trained.is_reversed,
                method=result.scores["method"],
                scores={name: value for name, value in result.scores.items() if name not in ("method", "per_class")},
                per_class=result.scores.get("per_class", {}),
                last_log=logged,
            )
            try:
                for path in keep(run, kept, _generator_digest(trained), result.pairs_sheet):
                    self.wrote(path)
            except UserError as error:
                self.warn(f"the scores are not kept in the run: {error}. --json and --pairs write them elsewhere")
        return {"step": trained.step, **result.scores}

    def _run_config(self, trained: TrainedRun, settings: dict[str, Any]) -> Config:
        given = {"eval.features": self.features, "eval.count": self.count}
        return build_config(trained.config.flat() | settings | {key: value for key, value in given.items() if value})

    def _of_run_against_set(self, trained: TrainedRun) -> _Result:
        reverse = trained.is_reversed
        real_set = {trained.task.real_set_setting(reverse): str(self.data)} if self.data else {}
        config = self._run_config(trained, self.reading | real_set)
        if not config.data.path and not config.data.dataset:
            raise UserError("this generator came with no data; give --data, the real set to compare with")
        searched = self._is_searched(not trained.shapes.are_points and not config.data.stack_channels)
        features, count = features_for(config, self.device), config.eval.count
        real = self._noted(load_samples(config, self.decoding, reverse, training=False))
        real = _with_the_runs_classes(real, shapes_of(config, real), trained)
        scorer = self._scorer(real, features, count, config.data, is_ring(config.data))
        for line in scorer.warnings:
            self.warn(line)
        if trained.is_snapshot and trained.task.heads is not None:
            self.warn(f"of step {trained.step} only the generator was kept, so its heads are not scored")
        scores, sheet = scorer.score_run(trained), None
        self._add_lpips(scores, trained, features, picker(real.conditions, 2, self.seed), count)
        if searched:
            batches = trained.generate(min(count, MOST_SEARCHED), self.seed, picker(real.conditions, seed=self.seed))
            sheet = self._add_memorising(scores, batches, real, config.data)
        digest = real.digest()
        return _Result(scores, _in_words(config.data, self.data, digest), digest, sheet)

    def _of_run_against_saved(self, trained: TrainedRun, saved: SavedStatistics) -> _Result:
        self._is_searched(False)
        config = self._run_config(trained, {})
        features, count = features_for(config, self.device), config.eval.count
        batches = trained.generate(count, self.seed, like_the_data(trained, self.seed, progress=self.decoding))
        scores = self._against(saved, features, batches, count)
        self._add_lpips(scores, trained, features, like_the_data(trained, self.seed, 2), count)
        return _Result(scores, saved.path.name, array_digest(np.vstack([saved.mean, saved.covariance])))

    def _scorer(self, real: Samples, features: Features, count: int, data: DataSettings, ring: bool) -> Scorer:
        cache, stacked = cache_folder(data.cache), data.stack_channels
        return Scorer(real, features, count, self.seed, cache, self.scoring, ring, is_stacked=stacked, in_full=True)

    def _against(
        self, saved: SavedStatistics, features: Features, batches: Iterable[np.ndarray], count: int
    ) -> dict[str, Any]:
        scores = saved.score(features, batches, count, self.scoring)
        scores["method"]["seed"] = self.seed
        for line in too_few_samples(count, len(saved.mean)):
            self.warn(line)
        return scores

    def _check_lpips(self, applies: bool) -> None:
        if self.lpips not in (None, *LPIPS_CHOICES):
            raise UserError(f"--lpips must be one of {', '.join(LPIPS_CHOICES)}; got {self.lpips!r}")
        if self.lpips not in (None, "off") and not applies:
            raise UserError("--lpips compares pictures that share a condition, so it needs a conditional run")

    def _add_lpips(
        self, scores: dict[str, Any], trained: TrainedRun, features: Features, in_pairs: Pick | None, count: int
    ) -> None:
        if in_pairs is None or trained.shapes.are_points:
            return
        network, method = self.lpips or ("off" if features.network is None else "alex"), scores["method"]
        method["lpips"] = "not computed; --lpips alex or vgg asks for it"
        if network == "off":
            return
        pairs = min(count // 2, MOST_PAIRS)
        batches = trained.generate(2 * pairs, self.seed, in_pairs)
        try:
            scores["lpips"] = lpips_diversity(network, batches, pairs, self.device, self.scoring)
        except UserError as error:
            method["lpips"] = f"not computed; {network} could not be loaded"
            self.warn(f"LPIPS was not computed: {error}")
        else:
            method["lpips"], method["diversity_pairs"] = network, pairs

    def _is_searched(self, has_real_pictures: bool) -> bool:
        if self.pairs is not None and not has_real_pictures:
            raise UserError("--pairs needs real pictures: not points, saved statistics or a stacked set")
        return has_real_pictures

    def _add_memorising(
        self, scores: dict[str, Any], batches: Iterable[np.ndarray], real: Samples, data: DataSettings
    ) -> bytes:
        """Return the sheet of the closest pairs."""
        found = memorising(batches, real, cache_folder(data.cache), self.searching)
        scores |= found.scores
        if self.pairs is not None:
            write_atomically(self.pairs, found.sheet)
            self.wrote(self.pairs)
        return found.sheet

    def of_samples(self, path: Path, size: int | None) -> dict[str, Any]:
        """Both sets get the first sample's height, width and channels, unless `size` or `reading` says otherwise."""
        if self.data is None:
            raise UserError("--samples needs --data, the real set to compare with")
        check_output(self.pairs, path)
        if read_statistics(path) is not None:
            raise UserError(f"{path} holds saved statistics (mu and sigma), which can only be --data")
        self._check_lpips(False)
        saved, data, defaults = read_statistics(self.data), build_config(self.reading).data, EvalSettings()
        # The samples may be stored otherwise than the real set, so only the range and the fit hold for both.
        own_settings = data.for_other_files()
        shape = find_source(path, settings=own_settings).sample_shape()
        are_points = len(shape) == 1
        if saved is None:
            find_source(self.data, settings=data, points=are_points)
        own_shape = {} if are_points else {"data.size": list(shape[:2]), "data.channels": shape[2]}
        given = {"data.path": str(self.data)} | ({"data.size": size} if size else {})
        config = build_config(own_shape | self.reading | given)
        data = config.data
        if data.stack_channels and (are_points or data.channels != 3):
            raise UserError("data.stack_channels needs samples of three channels")
        searched = self._is_searched(saved is None and not are_points and not data.stack_channels)
        features = load_features("pixels" if are_points else self.features or defaults.features, self.device)

        if are_points:
            loaded = load_points(path, settings=own_settings)
        else:
            cache = cache_folder(data.cache)
            loaded = load_images(path, data.size, data.channels, cache, self.decoding, settings=own_settings)
        generated, count = self._noted(loaded).array, self.count or defaults.count
        chosen = choose(generated, count, self.seed)
        if saved is not None:
            scores = self._against(saved, features, shuffled_batches(generated, chosen), len(chosen))
        else:
            reader = FileReader(config, self.decoding)
            real = self._noted(reader.points("") if are_points else reader.images(""))
            if generated.shape[1:] != real.array.shape[1:]:
                found = real.array.shape[1]
                raise UserError(f"the real points have {found} dimensions; the samples {generated.shape[1]}")
            scorer = self._scorer(real, features, count, data, ring=False)
            scores = scorer.score(
                shuffled_batches(generated, chosen), len(chosen), classes_of(loaded, chosen, self.seed)
            )
            for line in too_few_samples(min(len(chosen), scores["method"]["real_count"]), scorer.dimensions):
                self.warn(line)
            if searched:
                self._add_memorising(scores, shuffled_batches(generated, chosen[:MOST_SEARCHED]), real, data)
        scores["method"]["shape"] = list(generated.shape[1:])
        return scores
