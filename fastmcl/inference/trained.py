"""A trained run's networks, for sampling and scoring."""

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.arrays import release_pages
from fastmcl.data.units import InUserUnits, PointUnits, to_network, to_stored
from fastmcl.errors import UserError
from fastmcl.inference.assignment import Batch, HeadAssigner
from fastmcl.inference.pieces import in_pieces
from fastmcl.layers.spectral_norm import renormalise
from fastmcl.models.registry import StyleBased
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import open_checkpoint
from fastmcl.tasks.augment import Augmenter
from fastmcl.tasks.networks import build_networks, example_inputs, noise_size
from fastmcl.tasks.samples import load_samples
from fastmcl.tasks.task import task_for

DRAWS_PER_HEAD_SAMPLE = 100
"""How many times its even share of the draws a head gets before the search for its samples gives up."""
MOST_CALIBRATION_BATCHES = 64
CALIBRATION_SEED = 2**62

Stored = tuple[np.ndarray, np.ndarray | None]
"""Stored samples, and their conditions."""
Pick = Callable[[np.ndarray], np.ndarray]
"""Samples' numbers to their conditions: classes, caption embeddings or stored images."""


def picker(pool: np.ndarray | None, repeat: int = 1, seed: int | None = None) -> Pick | None:
    """Each condition for `repeat` samples running, in the pool's order or, given a seed, in a random one."""
    if pool is None:
        return None
    order = np.arange(len(pool)) if seed is None else np.random.default_rng(seed).permutation(len(pool))

    def pick(numbers: np.ndarray) -> np.ndarray:
        conditions = pool[order[numbers // repeat % len(pool)]]
        release_pages(pool)
        return conditions

    return pick


class TrainedRun:
    def __init__(self, checkpoint: Checkpoint, device: str | torch.device = "cpu") -> None:
        self.config, self.shapes, self.device = checkpoint.config, checkpoint.shapes, torch.device(device)
        self.task = task_for(self.config)
        self._networks = build_networks(self.task, self.shapes)
        self.is_snapshot = checkpoint.is_snapshot()
        if self.is_snapshot:
            self._networks = {"generator": self._networks["generator"]}
        elif checkpoint.weights("network.augmenter."):
            self._networks["augmenter"] = Augmenter(self.config.augment)
        for network in self._networks.values():
            network.to(self.device).eval().requires_grad_(False)
        self._units = PointUnits(self.shapes).to(self.device) if self.shapes.scale else None
        self.noise_size, self.is_reversed = noise_size(self.task, self.shapes), False
        generator = self._networks["generator"]
        self.generator: Any = generator if self._units is None else InUserUnits(generator, self._units).eval()
        for name, value in (("latent", self.noise_size), ("classes", self.shapes.classes)):
            if not hasattr(self.generator, name):
                setattr(self.generator, name, value)
        self._untruncated = self.generator
        self.heads = None if self.is_snapshot else self.task.heads
        self.batch = max(8, min(256, 2**20 // math.prod(self.shapes.sample[1:])))
        self.is_built_in = self.task.family.build.__module__.startswith("fastmcl.")
        """Such a generator's samples never affect each other."""
        self.piece = self.batch
        if self.is_built_in and self.device.type == "cpu" and not self.shapes.are_points:
            self.piece = max(2, min(64, 2**16 // math.prod(self.shapes.sample[1:])))
        self._passes = checkpoint.made_on.get("ranks", 1) * self.config.train.accumulate
        self.class_counts = checkpoint.class_counts or [1] * len(self.shapes.classes)
        self.load(checkpoint)

    @staticmethod
    def open(
        path: str | PathLike[str],
        device: str | torch.device = "cpu",
        warn: Callable[[str], None] = warnings.warn,
        step: int | None = None,
    ) -> "TrainedRun":
        return TrainedRun(open_checkpoint(Path(path), warn, step), device)

    def load(self, checkpoint: Checkpoint) -> None:
        """Take the weights of another step of the same run."""
        self.step = checkpoint.step
        self._generated_assigner: HeadAssigner | None = None
        for name, network in self._networks.items():
            averaged = checkpoint.weights(f"average.{name}.")
            network.load_state_dict(averaged or checkpoint.weights(f"network.{name}."))
            if averaged:  # Earlier versions also averaged spectral norm's vectors.
                renormalise(network)

    def steer(self, truncation: float | None = None, reverse: bool = False) -> None:
        if truncation is not None:
            generator = self.generator
            if not isinstance(generator, StyleBased) or not 0 <= truncation <= 1:
                raise UserError("--truncation takes a value from 0 to 1, and needs a StyleGAN2 run")
            if not self.is_truncated:
                self._untruncated = copy.deepcopy(self.generator)
            generator.truncate(truncation)
        if reverse:
            self.task.reverse(self.generator)
            self.is_reversed = True

    @property
    def is_truncated(self) -> bool:
        return self._untruncated is not self.generator

    def on_device(self, stored: np.ndarray) -> Tensor:
        return to_network(torch.tensor(stored, device=self.device), self.task.family.tuned)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)  # torch.manual_seed would also reseed every other GPU.
            if self.device.type == "cuda":
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(seed)
            yield

    def _noise_batches(self, seed: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        while True:
            yield rng.standard_normal((self.batch, self.noise_size), np.float32)

    def _draw(self, generator: Any, count: int, seed: int, pick: Pick | None) -> Iterator[Stored]:
        options = {"fresh_noise": True} if isinstance(generator, StyleBased) else {}
        for start, noise in zip(range(0, count, self.batch), self._noise_batches(seed), strict=False):
            conditions = None if pick is None else pick(start + np.arange(self.batch))
            with self.seeded(int(noise.view(np.uint32)[0, 0])):
                inputs = [self.on_device(x) for x in (noise, conditions) if x is not None]
                drawn = in_pieces(partial(generator, **options), inputs, self.piece, count - start)
                samples = to_stored(drawn[: count - start]).cpu().numpy()
            yield samples, None if conditions is None else conditions[: count - start]

    def generate(self, count: int, seed: int, pick: Pick | None = None) -> Iterator[np.ndarray]:
        """Batches of stored samples. A seed gives the same latents on any device, and a larger count only adds."""
        return (samples for samples, _ in self._draw(self.generator, count, seed, pick))

    def generate_with_conditions(self, count: int, seed: int, pick: Pick | None, head: int | None) -> Iterator[Stored]:
        """With a `head`, only the samples whose expert it is."""
        if head is None:
            return self._draw(self.generator, count, seed, pick)
        return (
            (batch[rows], None if pick is None else pick(index * self.batch + rows))
            for index, (batch, rows) in enumerate(self._rows_for_head(head, count, seed, pick))
        )

    def generate_with_experts(
        self, count: int, seed: int, pick: Pick | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        drawn = self._draw(self.generator, count, seed, pick)
        return ((samples, self.experts(samples, conditions)) for samples, conditions in drawn)

    def experts(self, samples: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
        """Each stored, generated sample's best head. Only a class-conditional run reads `classes`."""
        if self._generated_assigner is None:
            self._generated_assigner = self._assigner(self._generated_like_training, self.config.train.latent_batch)
        return self._assign(self._generated_assigner, samples, classes)

    def real_experts(self, real: np.ndarray, classes: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
        """The best head of each of these rows of a real set. Pass the whole set, whose statistics it needs."""

        def take(chosen: np.ndarray) -> Stored:
            taken = real[chosen], None if classes is None else classes[chosen]
            release_pages(real)
            return taken

        def at_random(count: int) -> Stored:
            return take(np.random.default_rng(CALIBRATION_SEED).choice(len(real), count, replace=count > len(real)))

        assigner = self._assigner(at_random, self.config.train.batch)
        parts = np.split(rows, range(self.batch, len(rows), self.batch))
        return np.concatenate([self._assign(assigner, *take(part)) for part in parts])

    def _generated_like_training(self, count: int) -> Stored:
        """With the run's own conditions and no truncation, whatever the user has asked to see."""
        pool = None
        if self.shapes.classes:
            frequencies = np.array(self.class_counts) / sum(self.class_counts)
            pool = np.random.default_rng(CALIBRATION_SEED).choice(len(frequencies), count, p=frequencies)
        elif self.task.condition is not None:
            pool = load_samples(self.config, reverse=self.is_reversed, training=False).conditions
        drawn = list(self._draw(self._untruncated, count, CALIBRATION_SEED, picker(pool, seed=CALIBRATION_SEED)))
        conditions = [part for _, part in drawn if part is not None]
        return np.concatenate([part for part, _ in drawn]), np.concatenate(conditions) if conditions else None

    def _assigner(self, draw: Callable[[int], Stored], global_batch: int) -> HeadAssigner:
        size = max(1, min(self.batch, global_batch // self._passes))
        count = size * min(MOST_CALIBRATION_BATCHES, 8 * self.batch // size)

        def as_training_sees_them() -> Iterator[Batch]:
            for samples, classes in self._batches(*draw(count), size):
                yield self._networks["augmenter"](samples) if "augmenter" in self._networks else samples, classes

        with self.seeded(CALIBRATION_SEED):
            return HeadAssigner(self.task, self._networks, as_training_sees_them())

    def _batches(self, samples: np.ndarray, classes: np.ndarray | None, size: int) -> Iterator[Batch]:
        for start in range(0, len(samples), size):
            rows = slice(start, start + size)
            batch = self.on_device(samples[rows])
            batch = batch if self._units is None else self._units.standardise(batch)
            yield batch, None if classes is None else self.on_device(classes[rows])

    def _assign(self, assigner: HeadAssigner, samples: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        return np.concatenate([assigner(*batch).cpu().numpy() for batch in self._batches(samples, classes, self.batch)])

    def numbered_noise(
        self, count: int, seed: int, pick: Pick | None, head: int | None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The noise of each sample that `generate_with_conditions` gives, after its number among the draws."""
        if head is None:
            return zip(range(count), itertools.chain.from_iterable(self._noise_batches(seed)), strict=False)
        batches = zip(self._rows_for_head(head, count, seed, pick), self._noise_batches(seed), strict=False)
        return (
            (index * self.batch + row, noise[row].copy())
            for index, ((_, rows), noise) in enumerate(batches)
            for row in rows
        )

    def _rows_for_head(
        self, head: int, count: int, seed: int, pick: Pick | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of samples, each with the rows that are this head's."""
        if self.is_snapshot:
            raise UserError(f"--head needs a checkpoint, and of step {self.step} only the generator was kept")
        if self.heads is None:
            raise UserError("--head needs a run with heads, and this one has separate discriminators")
        if head not in range(self.heads):
            raise UserError(f"--head must be from 0 to {self.heads - 1}; got {head}")
        found = drawn = 0
        for batch, experts in self.generate_with_experts(2**62, seed, pick):
            kept = np.flatnonzero(experts == head)[: count - found]
            found, drawn = found + len(kept), drawn + len(batch)
            yield batch, kept
            if found == count:
                return
            if drawn > DRAWS_PER_HEAD_SAMPLE * self.heads * (found + 5):
                raise UserError(f"head {head} is the expert of only {found} in {drawn} samples; it is not in use")

    def example_inputs(self) -> tuple[Tensor, ...]:
        """A batch of two for the generator."""
        return tuple(x.to(self.device) for x in example_inputs(self.task, self.shapes))
