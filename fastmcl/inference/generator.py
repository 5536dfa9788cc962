"""A trained run's networks, and the stream of samples that a seed gives."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count as count_from
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastmcl.config.load import with_settings
from fastmcl.data.arrays import release_pages
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import decode_in_memory, load_dataset
from fastmcl.data.normalise import InUserUnits, PointUnits, to_network, to_stored
from fastmcl.device import is_cpu, seeded
from fastmcl.errors import UserError
from fastmcl.inference.arguments import QUIET, AnyPath, Feedback
from fastmcl.inference.heads import HeadAssigner, Judged
from fastmcl.layers.spectral_norm import renormalise
from fastmcl.models.registry import StyleBased
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import open_checkpoint
from fastmcl.tasks.augment import Augmenter
from fastmcl.tasks.conditions import Pick, as_condition
from fastmcl.tasks.networks import build_networks, example_inputs, noise_size
from fastmcl.tasks.real_data import load_real_data
from fastmcl.tasks.task import task_for

MOST_CALIBRATION_BATCHES = 64
CALIBRATION_SEED = 2**62


class Batch(NamedTuple):
    """Stored samples, with the conditions and the noise that they come from, where those are known."""

    samples: np.ndarray
    conditions: np.ndarray | None = None
    noise: np.ndarray | None = None

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch(self.samples[rows], *(None if x is None else x[rows] for x in (self.conditions, self.noise)))


class _WholeBatchNoise(TorchFunctionMode):
    """Gives a piece of a batch its rows of the noise that StyleGAN2's layers would draw for the whole batch."""

    def __init__(self, drawn: list[Tensor], rows: slice, batch: int) -> None:
        super().__init__()
        self._drawn, self._rows, self._batch, self._layer = drawn, rows, batch, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.randn:
            return func(*args, **kwargs or {})
        if self._layer == len(self._drawn):
            self._drawn.append(func(self._batch, *args[1:], **kwargs))
        self._layer += 1
        return self._drawn[self._layer - 1][self._rows]


def _in_pieces(generator: Callable[..., Tensor], inputs: list[Tensor], size: int, count: int) -> Tensor:
    """At least the first `count` samples of `generator(*inputs)`. Pieces fit a CPU's cache, and the rest is skipped."""
    if size == len(inputs[0]):
        return generator(*inputs)
    drawn: list[Tensor] = []
    pieces = []
    for start in range(0, min(count, len(inputs[0])), size):
        rows = slice(start, start + size)
        with _WholeBatchNoise(drawn, rows, len(inputs[0])):
            pieces.append(generator(*(x[rows] for x in inputs)))
    return torch.cat(pieces)


class TrainedRun:
    """A checkpoint's networks in eval mode, with their averaged weights."""

    def __init__(self, checkpoint: Checkpoint, device: str | torch.device = "cpu", feedback: Feedback = QUIET) -> None:
        self.config, self.shapes, self.device = checkpoint.config, checkpoint.shapes, torch.device(device)
        self.task, self.feedback = task_for(self.config), feedback
        self.condition = as_condition(self.task.condition)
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
        self.pixels = math.prod(self.shapes.sample[1:])
        self.batch = self.piece = max(8, min(256, 2**20 // self.pixels))
        self.is_built_in = self.task.family.is_built_in
        """Such a generator's samples never affect each other."""
        if self.is_built_in and is_cpu(self.device) and not self.shapes.are_points:
            self.piece = max(2, min(64, 2**16 // self.pixels))
        self._passes = checkpoint.made_on.get("ranks", 1) * self.config.train.accumulate
        self.class_counts = checkpoint.class_counts or [1] * len(self.shapes.classes)  # NVIDIA's files have none.
        self.load(checkpoint)

    @staticmethod
    def open(path: AnyPath, device: str | torch.device = "cpu", feedback: Feedback = QUIET) -> "TrainedRun":
        return TrainedRun(open_checkpoint(Path(path), feedback.warn), device, feedback)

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

    def load_dataset(self) -> Dataset:
        return load_real_data(self.config, self.feedback.progress("decoding"), self.is_reversed, training=False)

    def load_images(self, given: Any, shape: tuple[int, ...] = ()) -> Dataset:
        """A path, one image in memory or several, fitted and resized as the run's own were."""
        data, progress = self.config.data, self.feedback.progress("decoding")
        if shape:
            data = with_settings(self.config, {"data.size": list(shape[:2]), "data.channels": shape[2]}).data
        if isinstance(given, Path):
            images = load_dataset(data.for_other_files(), given, progress=progress)
            warnings = images.report.warnings
        else:
            is_one = isinstance(given, Image.Image) or getattr(given, "ndim", 4) < 4
            array, warnings = decode_in_memory([given] if is_one else given, data, progress)
            images = Dataset({"images": array})
        self.feedback.warn_all(warnings)
        return images

    def on_device(self, stored: np.ndarray) -> Tensor:
        return to_network(torch.tensor(stored, device=self.device), self.task.family.tuned)

    def encode(self, conditions: np.ndarray | None) -> list[Tensor]:
        """The generator's inputs after its noise."""
        if conditions is None:
            return []
        return [self.condition.encode(torch.tensor(conditions, device=self.device), self.task.family.tuned)]

    def example_inputs(self) -> tuple[Tensor, ...]:
        """A batch of two for the generator."""
        return tuple(x.to(self.device) for x in example_inputs(self.task, self.shapes))

    def inputs(self, seed: int, pick: Pick | None) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Endless batches of noise and conditions. A seed gives the same ones on any device."""
        rng = np.random.default_rng(seed)
        for start in count_from(0, self.batch):
            noise = rng.standard_normal((self.batch, self.noise_size), np.float32)
            yield noise, None if pick is None else pick(start + np.arange(self.batch))

    def batches(self, count: int, seed: int, pick: Pick | None, *, untruncated: bool = False) -> Iterator[Batch]:
        """The samples of the first `count` of those inputs, so a larger count only adds."""
        generator = self._untruncated if untruncated else self.generator
        generator = partial(generator, **{"fresh_noise": True} if isinstance(self.generator, StyleBased) else {})
        for left, (noise, conditions) in zip(range(count, 0, -self.batch), self.inputs(seed, pick), strict=False):
            with seeded(self.device, int(noise.view(np.uint32)[0, 0])):
                drawn = _in_pieces(generator, [self.on_device(noise), *self.encode(conditions)], self.piece, left)
                samples = to_stored(drawn[:left]).cpu().numpy()
            yield Batch(samples, conditions, noise).take(slice(left))

    def generate(self, count: int, seed: int, pick: Pick | None = None) -> Iterator[np.ndarray]:
        return (batch.samples for batch in self.batches(count, seed, pick))

    def experts(self, samples: np.ndarray, conditions: np.ndarray | None = None) -> np.ndarray:
        """Each stored, generated sample's best head."""
        if self._generated_assigner is None:
            self._generated_assigner = self._assigner(self._generated_like_training, self.config.train.latent_batch)
        return self._generated_assigner(self._judged(Batch(samples, conditions), self.batch))

    def real_experts(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        """The best head of each of these rows. Pass the whole dataset, whose statistics it needs."""
        real, conditions = dataset.array, self.condition.of_dataset(dataset) if self.condition.is_aligned else None

        def take(chosen: np.ndarray) -> Batch:
            taken = Batch(real, conditions).take(chosen)
            release_pages(real)
            return taken

        def at_random(count: int) -> Batch:
            return take(np.random.default_rng(CALIBRATION_SEED).choice(len(real), count, replace=count > len(real)))

        assigner = self._assigner(at_random, self.config.train.batch)
        parts = np.split(rows, range(self.batch, len(rows), self.batch))
        return assigner(judged for part in parts for judged in self._judged(take(part), self.batch))

    def _generated_like_training(self, count: int) -> Batch:
        """With the run's own conditions and no truncation, whatever the user has asked to see."""
        pick = self.condition.draw_like_training(self, CALIBRATION_SEED, count)
        samples = [batch.samples for batch in self.batches(count, CALIBRATION_SEED, pick, untruncated=True)]
        return Batch(np.concatenate(samples), None if pick is None else pick(np.arange(count)))

    def _assigner(self, draw: Callable[[int], Batch], global_batch: int) -> HeadAssigner:
        size = max(1, min(self.batch, global_batch // self._passes))
        count = size * min(MOST_CALIBRATION_BATCHES, 8 * self.batch // size)

        def as_training_sees_them() -> Iterator[Judged]:
            for samples, conditions in self._judged(draw(count), size):
                yield self._networks["augmenter"](samples) if "augmenter" in self._networks else samples, conditions

        with seeded(self.device, CALIBRATION_SEED):
            return HeadAssigner(self.task, self._networks, as_training_sees_them())

    def _judged(self, stored: Batch, size: int) -> Iterator[Judged]:
        """In parts of that size, as the discriminator takes them."""
        for start in range(0, len(stored.samples), size):
            part = stored.take(slice(start, start + size))
            samples = self.on_device(part.samples)
            samples = samples if self._units is None else self._units.standardise(samples)
            yield samples, None if part.conditions is None else self.encode(part.conditions)[0]
