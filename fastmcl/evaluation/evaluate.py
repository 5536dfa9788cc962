"""What `fastmcl eval` does with a run, or with samples that come from anywhere."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.config import Config, EvalSettings, flatten
from fastmcl.config.data import DataSettings
from fastmcl.config.load import only_reading, with_settings
from fastmcl.config.resolve import build_config
from fastmcl.data.cache import array_digest, cache_folder
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import load_dataset, store_dataset
from fastmcl.data.readers.detect import open_reader
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features, load_features
from fastmcl.evaluation.kept_scores import KeptScores, keep, last_log, owning_run
from fastmcl.evaluation.memorising import MOST_SEARCHED, memorising
from fastmcl.evaluation.pair_scores import FewPairs, pair_scores
from fastmcl.evaluation.perceptual import LPIPS_CHOICES, load_lpips, lpips_diversity
from fastmcl.evaluation.scorer import (
    FEWEST,
    MOST_PAIRS,
    Scorer,
    choose,
    classes_of,
    features_for,
    in_pairs,
    shuffled_batches,
    too_few_samples,
)
from fastmcl.evaluation.summary import SavedStatistics, read_statistics
from fastmcl.files import write_atomically
from fastmcl.inference.arguments import QUIET, Feedback, optional_path, user_path, whole_number
from fastmcl.inference.generator import TrainedRun
from fastmcl.pretrained import weights_digest
from fastmcl.runs.outputs import check_output
from fastmcl.tasks.conditions import Pick, class_numbers
from fastmcl.tasks.real_data import load_real_data, shapes_of
from fastmcl.torch_defaults import torch_defaults

FITTING_KEYS = ("data.fit", "data.resample", "data.mirror")
SHAPE_KEYS = ("data.size", "data.channels", "data.stack_channels")
"""A run has its own."""

Scores = dict[str, Any]


def _reading(settings: Mapping[str, Any] | None, others: tuple[str, ...]) -> dict[str, Any]:
    """The settings, if each says how to read a dataset or is one of `others`."""
    stated = flatten(settings or {})
    try:
        only_reading({key: value for key, value in stated.items() if key not in others})
    except UserError as error:
        raise UserError(f"{error}. It also takes {', '.join(others)}") from error
    return stated


def _in_words(data: DataSettings, given: Path | None, digest: str) -> str:
    """With no folder's name, which could be a user's."""
    name = "the run's data" if given is None else f"{given.name if given.is_file() else 'a folder'} ({digest[:8]})"
    return name if data.split == "train" else f"{name}, split {data.split}"


@dataclass
class Evaluation:
    """The options are those of `fastmcl eval`."""

    device: torch.device
    feedback: Feedback = QUIET
    data: Any = None
    features: str | None = None
    count: int | None = None
    seed: int = 0
    lpips: str | None = None
    """One of LPIPS_CHOICES. By default alex, unless the features need no network."""
    pairs: Any = None
    """Where to write the grid of the closest pairs, besides in the run."""
    settings: Mapping[str, Any] | None = None
    """They say how to read the real dataset, over the run's own."""
    _closest_pairs: bytes | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.seed = whole_number("--seed", self.seed, 0)
        self.count = None if self.count is None else whole_number("--count", self.count, FEWEST)
        self.features = None if self.features is None else os.fspath(self.features)
        self.data = user_path(self.data) if isinstance(self.data, str | PathLike) else self.data
        self.pairs = optional_path(self.pairs)
        if self.pairs is not None and self.pairs.suffix.lower() != ".png":
            raise UserError(f"--pairs must be a file of its own that ends in .png; got {self.pairs}")
        check_output(self.pairs, self.data if isinstance(self.data, Path) else None, self.features)
        if self.lpips not in (None, *LPIPS_CHOICES):
            raise UserError(f"--lpips must be one of {', '.join(LPIPS_CHOICES)}; got {self.lpips!r}")

    def _check_options(self, has_conditional_images: bool, has_real_images: bool) -> None:
        if self.lpips not in (None, "off") and not has_conditional_images:
            raise UserError("--lpips compares images that share a condition, so it needs a conditional run")
        if self.pairs is not None and not has_real_images:
            raise UserError("--pairs needs real images: not points, saved statistics or a stacked dataset")

    def _noted(self, dataset: Dataset) -> Dataset:
        self.feedback.warn_all(dataset.report.warnings)
        return dataset

    def _scorer(self, real: Dataset, features: Features, count: int, data: DataSettings) -> Scorer:
        return Scorer(real, features, count, self.seed, data, self.feedback.progress("scoring"), in_full=True)

    def _against(self, saved: SavedStatistics, features: Features, batches: Iterable[np.ndarray], count: int) -> Scores:
        scores = saved.score(features, batches, count, self.seed, self.feedback.progress("scoring"))
        self.feedback.warn_all(too_few_samples(count, len(saved.mean)))
        return scores

    def _memorising(self, batches: Iterable[np.ndarray], real: Dataset, data: DataSettings) -> Scores:
        progress = self.feedback.progress("searching the real data")
        scores, self._closest_pairs = memorising(batches, real, cache_folder(data.cache), progress)
        if self.pairs is not None:
            write_atomically(self.pairs, self._closest_pairs)
            self.feedback.wrote(self.pairs)
        return scores

    def _add_lpips(
        self, scores: Scores, trained: TrainedRun, features: Features, pick: Pick, real: Dataset | None
    ) -> None:
        network, method = self.lpips or ("off" if features.network is None else "alex"), scores["method"]
        method["lpips"] = "not computed; --lpips alex or vgg asks for it"
        if network == "off":
            return
        pairs = min(method["generated_count"] // 2, MOST_PAIRS)
        batches = trained.generate(2 * pairs, self.seed, in_pairs(pick))
        try:
            if trained.condition.has_pairs and real is not None:
                scores |= pair_scores(trained, real.scored, self.seed, load_lpips(network, self.device))
                method["lpips"] = network
                return
            scores["lpips"] = lpips_diversity(network, batches, pairs, self.device, self.feedback.progress("scoring"))
        except UserError as error:
            method["lpips"] = f"not computed; {network} could not be loaded"
            self.feedback.warn(f"LPIPS was not computed: {error}")
        else:
            method["lpips"], method["diversity_pairs"] = network, pairs

    def _run_config(self, trained: TrainedRun) -> Config:
        """The run's, with these options. A dataset in memory is stored in the cache first."""
        given = {"eval.features": self.features, "eval.count": self.count}
        settings = _reading(self.settings, FITTING_KEYS) | {key: value for key, value in given.items() if value}
        config = with_settings(trained.config, settings)
        if not isinstance(self.data, Path | None):
            labels_for = trained.task.labels_needed_by if trained.condition.needs_labels else ""
            reading = config.data, trained.shapes.are_points, labels_for
            self.data, report = store_dataset(self.data, *reading, self.feedback.progress("decoding"))
            self.feedback.warn_all(report.warnings)
        if self.data is not None:
            config = with_settings(config, {trained.task.real_set_setting(trained.is_reversed): str(self.data)})
        if not config.data.path and not config.data.dataset:
            raise UserError("this generator came with no data; give --data, the real dataset to compare with")
        return config

    def _real_of_run(self, trained: TrainedRun, config: Config) -> Dataset:
        """A class is its name, so the real dataset may lack some of the run's, or number them otherwise."""
        real = self._noted(
            load_real_data(config, self.feedback.progress("decoding"), trained.is_reversed, training=False)
        )
        shapes, own = shapes_of(config, real), trained.shapes
        if not set(shapes.classes) <= set(own.classes):
            raise UserError(f"the real dataset has the classes {shapes.classes}, and the run the classes {own.classes}")
        if (shapes.sample, shapes.embedding) != (own.sample, own.embedding):
            raise UserError(f"the real dataset has the shape {shapes.sample}, and the run the shape {own.sample}")
        return replace(real, conditions=class_numbers(own, shapes.classes)[real.labels]) if own.classes else real

    def of_run(self, trained: TrainedRun, opened_from: Path) -> Scores:
        """If `opened_from` is a run, or a file that one keeps, the scores are also left in that run."""
        config, are_images = self._run_config(trained), not trained.shapes.are_points
        saved = None if self.data is None else read_statistics(self.data)
        is_searched = saved is None and are_images and not (config.data.stack_channels or trained.condition.has_pairs)
        self._check_options(are_images and bool(trained.condition), is_searched)
        run = owning_run(opened_from)
        logged = None if run is None else last_log(run, trained.step)
        features, count = features_for(config, self.device), config.eval.count
        if saved is not None:
            pick = trained.condition.draw(trained, self.seed)
            scores = self._against(saved, features, trained.generate(count, self.seed, pick), count)
            data, digest = saved.path.name, array_digest(np.vstack([saved.mean, saved.covariance]))
        else:
            real = self._real_of_run(trained, config)
            is_scored = not trained.condition.has_pairs or len(real.scored) >= FEWEST
            scorer = self._scorer(real, features, count, config.data) if is_scored else FewPairs(real.scored, self.seed)
            digest = real.digest()
            if trained.condition.has_pairs and real.held_out is None:
                self.feedback.warn("no pairs were held out, so these are the scores of pairs that training saw")
            self.feedback.warn_all(scorer.warnings)
            if trained.is_snapshot and trained.task.heads is not None:
                self.feedback.warn(f"of step {trained.step} only the generator was kept, so its heads are not scored")
            scores, pick = scorer.score_run(trained), scorer.conditions(trained)
            data = _in_words(config.data, self.data, digest)
        if pick is not None and are_images:
            self._add_lpips(scores, trained, features, pick, None if saved else real)
        if is_searched:
            scores |= self._memorising(trained.generate(min(count, MOST_SEARCHED), self.seed, pick), real, config.data)
        if run is not None:
            kept = KeptScores(
                step=trained.step,
                data=data,
                data_digest=digest,
                reverse=trained.is_reversed,
                method=scores["method"],
                scores={name: value for name, value in scores.items() if name not in ("method", "per_class")},
                per_class=scores.get("per_class", {}),
                last_log=logged,
            )
            try:
                for path in keep(run, kept, weights_digest(trained.generator), self._closest_pairs):
                    self.feedback.wrote(path)
            except UserError as error:
                advice = "--json and --pairs write them elsewhere"
                self.feedback.warn(f"the scores are not kept in the run: {error}. {advice}")
        return {"step": trained.step, **scores}

    @torch_defaults()
    def of_samples(self, samples: Path, size: int | None = None) -> Scores:
        """Both sides get the first sample's height, width and channels, unless `size` or the settings say otherwise."""
        path, reading = user_path(samples), _reading(self.settings, FITTING_KEYS + SHAPE_KEYS)
        if self.data is None:
            raise UserError("--samples needs --data, the real dataset to compare with")
        check_output(self.pairs, path)
        if read_statistics(path) is not None:
            raise UserError(f"{path} holds saved statistics (mu and sigma), which can only be --data")
        saved, data, defaults = read_statistics(self.data), build_config(reading).data, EvalSettings()
        # The samples may be stored otherwise than the real dataset, so only the range and the fit hold for both.
        shape = open_reader(path, data.for_other_files()).sample_shape()
        are_points = len(shape) == 1
        if saved is None:
            open_reader(self.data, data, points=are_points)
        own_shape = {} if are_points else {"data.size": list(shape[:2]), "data.channels": shape[2]}
        given = {"data.path": str(self.data)} | ({"data.size": size} if size else {})
        data, decoding = build_config(own_shape | reading | given).data, self.feedback.progress("decoding")
        if data.stack_channels and (are_points or data.channels != 3):
            raise UserError("data.stack_channels needs samples of three channels")
        is_searched = saved is None and not are_points and not data.stack_channels
        self._check_options(False, is_searched)
        features = load_features("pixels" if are_points else self.features or defaults.features, self.device)

        loaded = self._noted(load_dataset(data.for_other_files(), path, points=are_points, progress=decoding))
        generated, count = loaded.array, self.count or defaults.count
        chosen = choose(generated, count, self.seed)
        batches = shuffled_batches(generated, chosen)
        if saved is not None:
            scores = self._against(saved, features, batches, len(chosen))
        else:
            real = self._noted(load_dataset(data, points=are_points, progress=decoding))
            if generated.shape[1:] != real.array.shape[1:]:
                found = real.array.shape[1]
                raise UserError(f"the real points have {found} dimensions; the samples {generated.shape[1]}")
            scorer = self._scorer(real, features, count, data)
            scores = scorer.score(batches, len(chosen), classes_of(loaded, chosen, self.seed))
            self.feedback.warn_all(too_few_samples(min(len(chosen), scores["method"]["real_count"]), scorer.dimensions))
            if is_searched:
                scores |= self._memorising(shuffled_batches(generated, chosen[:MOST_SEARCHED]), real, data)
        scores["method"]["shape"] = list(generated.shape[1:])
        return scores
