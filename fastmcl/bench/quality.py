"""`fastmcl bench quality`: the time to a stated Fréchet distance, beside plain one-head loops."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from fastmcl.bench.machine import describe_machine
from fastmcl.bench.plain_loop import PlainLoop
from fastmcl.bench.step import column_config
from fastmcl.bench.timing import timed
from fastmcl.bench.workload import build_loop, chosen
from fastmcl.config import Config
from fastmcl.config.load import with_settings
from fastmcl.config.local_paths import PATH_KEYS
from fastmcl.config.resolve import build_config, derive
from fastmcl.config.schema import defaults
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import typical_side
from fastmcl.engine.engine import Engine
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features
from fastmcl.evaluation.scorer import choose, features_for, shuffled_batches
from fastmcl.inference.generator import TrainedRun
from fastmcl.metrics.moments import Moments, frechet_distance
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.real_data import load_real_data, shapes_of
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import check_batches, engine_config_for

ROWS = ("fastmcl", "plain", "tuned", "textbook")
"""`plain` is the same recipe in plain PyTorch, and `tuned` is that with one head."""
FIRST_SCORED_STEP = 200
LEAST_GROWTH, MOST_GROWTH = 1.1, 2.0
TEXTBOOK = {
    **{key: value for key, value in defaults().items() if key.startswith(("loss.", "generator.", "discriminator."))},
    "model.first_bias": False,
    "optimizer.lr": 2e-4,
    "optimizer.beta1": 0.5,
    "optimizer.beta2": 0.999,
    "optimizer.orthogonalise": "none",
    "train.batch": 64,
    "train.latent_batch": 64,
    "train.reuse_fakes": "auto",
}
"""The settings of PyTorch's DCGAN example. The moving average stays, so that every row is scored alike."""


def row_config(config: Config, row: str, seed: int) -> Config:
    heads = config if row in ("fastmcl", "plain") else column_config(config, "one-head")
    return with_settings(heads, (TEXTBOOK if row == "textbook" else {}) | {"train.seed": seed})


def next_scored_step(step: int, distance: float, target: float) -> int:
    """Scoring costs as much as a hundred steps, so it is rare while the target is far away."""
    return math.ceil(step * min(max(math.sqrt(distance / target), LEAST_GROWTH), MOST_GROWTH))


def _moments(batches: Iterable[np.ndarray], features: Features) -> tuple[np.ndarray, np.ndarray]:
    moments = Moments()
    for batch in batches:
        moments.add(features(batch)[0])
    return moments.mean, moments.covariance


class Race:
    """One dataset, and the distance from it that each loop must reach."""

    def __init__(self, config: Config, dataset: Dataset, device: torch.device, target: float) -> None:
        self._dataset, self._device, self._target = dataset, device, target
        self._count, self._features = config.eval.count, features_for(config, device)
        picked = choose(dataset.array, self._count, 0)
        self._real = _moments(shuffled_batches(dataset.array, picked), self._features)

    def _distance(self, config: Config, loop: Engine | PlainLoop) -> float:
        """The one that `fastmcl eval` would give."""
        averages = loop.state.averages if isinstance(loop, Engine) else loop.averages
        weights = averages.get("generator", loop.recipe.networks["generator"]).state_dict(prefix="average.generator.")
        snapshot = Checkpoint(loop.steps_done, config, shapes_of(config, self._dataset), "", {}, weights)
        if snapshot.non_finite():
            return math.inf
        trained = TrainedRun(snapshot, self._device)
        generated = trained.generate(self._count, 0, trained.condition.draw(trained, 0))
        return frechet_distance(*_moments(generated, self._features), *self._real)

    def run(self, config: Config, row: str, note: Callable[[str], None]) -> dict[str, Any]:
        """Train until the target or `train.steps`. The clocks stop while it is scored."""
        engine_config, curve = engine_config_for(config, self._device), []
        with engine_config.applied():
            began, cpu_began = time.perf_counter(), time.process_time()
            torch.manual_seed(config.train.seed)  # The engine seeds itself, and the plain loop does not.
            loop = build_loop(config, row if row == "fastmcl" else "eager fp32", engine_config, self._dataset)
            if isinstance(loop, Engine):
                loop.prepare()
            seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
            start_seconds, step = seconds, FIRST_SCORED_STEP
            while True:
                step, cpu_began = min(step, config.train.steps), time.process_time()
                seconds += timed(loop.step, step - loop.steps_done, self._device)
                cpu_seconds += time.process_time() - cpu_began
                distance = self._distance(config, loop)
                note(f"seed {config.train.seed}, {row}: distance {distance:.2f} at step {step:,}, {seconds:.1f} s")
                if math.isfinite(distance):
                    curve.append([step, round(distance, 3)])
                if distance <= self._target or step == config.train.steps or distance == math.inf:
                    break
                step = next_scored_step(step, distance, self._target)
        times = {"seconds": seconds, "cpu_seconds": cpu_seconds, "start_seconds": start_seconds}
        return {"seed": config.train.seed, "reached": distance <= self._target, "steps": step, **times, "curve": curve}


def summarise_row(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Means over the seeds. Unless every seed reached the target, they are lower bounds."""
    means = {key: statistics.mean(run[key] for run in runs) for key in ("steps", "seconds", "cpu_seconds")}
    return means | {"reached": sum(run["reached"] for run in runs), "runs": runs}


def bench_quality(
    settings: dict[str, Any],
    device: torch.device,
    target: float,
    rows: list[str] | None,
    seeds: int,
    note: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each run. The seeds count up from `train.seed`."""
    config = build_config(settings)
    task = task_for(config)
    usual = ["fastmcl", "plain", "tuned"] if task.has_pretrained_critic else ["fastmcl", "tuned", "textbook"]
    rows = chosen("--row", rows or usual, ROWS)
    if task.condition and not task.has_pretrained_critic:
        raise UserError("bench quality needs an unconditional run")
    for row in rows:
        check_batches(row_config(config, row, 0), 1)
    if settings.get("data.size") == "auto":
        settings = settings | derive(config, ["data.size"], 1, image_side=typical_side(config.data.path, config.data))
    dataset = load_real_data(build_config(settings))
    config = build_config(settings, dataset_size=len(dataset))
    race = Race(config, dataset, device, target)
    results = {
        "machine": describe_machine(device),
        "engine": engine_config_for(config, device).describe(),
        "distance": target,
        "settings": {key: value for key, value in config.flat().items() if key not in PATH_KEYS},
    }
    runs: dict[str, list[dict[str, Any]]] = {}
    for seed in range(config.train.seed, config.train.seed + seeds):
        for row in rows:
            runs.setdefault(row, []).append(race.run(row_config(config, row, seed), row, note))
            yield results | {"rows": {name: summarise_row(found) for name, found in runs.items()}}
