"""The latent that names one picture, and drawing that picture."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.units import to_stored
from fastmcl.inference.trained import TrainedRun
from fastmcl.models.registry import StyleBased

MOST_IMAGES_AT_ONCE = 32
WORK_AT_ONCE = {"cpu": 2**37, "cuda": 2**44}
"""Weights times pixels. One seed costs a whole batch, and a large generator keeps a CPU busy with one image."""
ROUNDING = 1e-4

_steady_sizes: WeakKeyDictionary[TrainedRun, int] = WeakKeyDictionary()


class Latent(NamedTuple):
    value: np.ndarray
    """Noise `[latent]`, in Z, or a style-based generator's styles `[layers, width]`, in W."""
    condition: np.ndarray | None = None
    """A class's number, a caption's embedding or a stored image. Styles hold theirs already."""
    seed: int | None = None

    @property
    def is_in_w(self) -> bool:
        return self.value.ndim == 2


@contextmanager
def repeatably(trained: TrainedRun) -> Iterator[None]:
    """A generator that draws random numbers gets the same ones each time, and a card does not round to TF32."""
    with trained.seeded(0), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def generate(trained: TrainedRun, values: Tensor, *conditions: Tensor) -> Tensor:
    """From a batch in Z or in W. StyleGAN2's noise inputs are its fixed ones."""
    if values.ndim == 3:
        return trained.generator.synthesise(values, fresh_noise=False)
    return trained.generator(values, *conditions)


def _as_batch(trained: TrainedRun, latents: Sequence[Latent], size: int) -> list[Tensor]:
    """The last latent fills it up."""
    values, conditions, _ = zip(*latents, *[latents[-1]] * (size - len(latents)), strict=True)
    parts: list[Any] = [values] if conditions[0] is None or latents[0].is_in_w else [values, conditions]
    return [trained.on_device(np.array(part)) for part in parts]


def _trial_latents(trained: TrainedRun, count: int) -> list[Latent]:
    rng, shapes = np.random.default_rng(0), trained.shapes
    conditions: Any = [None] * count
    if trained.task.condition == "class":
        conditions = np.arange(count) % len(shapes.classes)
    elif trained.task.condition == "text":
        conditions = rng.standard_normal((count, shapes.embedding), np.float32)
    elif trained.task.condition == "image":
        conditions = rng.integers(0, 256, (count, *shapes.sample[1:], shapes.sample[0]), np.uint8)
    return list(map(Latent, rng.standard_normal((count, trained.noise_size), np.float32), conditions))


def _keeps_samples_apart(trained: TrainedRun, size: int) -> bool:
    """Whether a sample is the same to the bit in another row among others, and but for rounding the same alone."""

    def drawn(latents: list[Latent]) -> Tensor:
        with repeatably(trained):
            return generate(trained, *_as_batch(trained, latents, len(latents)))

    if trained.is_built_in:  # Only its rounding could differ from row to row.
        copies = drawn(_trial_latents(trained, 1) * size)
        return bool((copies == copies[0]).all())
    trial = _trial_latents(trained, size + 1)
    batch, shifted = drawn(trial[:-1]), drawn(trial[1:])
    if not torch.equal(batch[1:], shifted[:-1]):
        return False
    alone = torch.cat([drawn(trial[:1]), drawn(trial[-2:-1])])
    return bool((alone - batch[[0, -1]]).abs().max() <= ROUNDING * batch.abs().max())


def _steady_size(trained: TrainedRun) -> int:
    """The size of every batch, since it changes how sums are rounded. It is 1 if samples affect each other."""
    if trained not in _steady_sizes:
        pixels = math.prod(trained.shapes.sample[1:])
        work = pixels * max(1, sum(weight.numel() for weight in trained.generator.parameters()))
        most = trained.batch if trained.shapes.are_points else min(trained.piece // 2, MOST_IMAGES_AT_ONCE)
        size = 2 ** int(math.log2(max(1, min(most, WORK_AT_ONCE[trained.device.type] // work))))
        _steady_sizes[trained] = size if size == 1 or _keeps_samples_apart(trained, size) else 1
    return _steady_sizes[trained]


def _in_batches(
    trained: TrainedRun, function: Callable[..., Tensor], latents: Iterable[Latent]
) -> Iterator[np.ndarray]:
    size = _steady_size(trained)
    for _, alike in groupby(latents, lambda latent: latent.is_in_w):
        while taken := list(islice(alike, size)):
            with repeatably(trained):
                results = function(*_as_batch(trained, taken, size))
            yield results[: len(taken)].cpu().numpy()


def draw(trained: TrainedRun, latents: Iterable[Latent]) -> Iterator[np.ndarray]:
    """Batches of stored samples. Each sample depends on its own latent alone."""
    return _in_batches(trained, lambda *inputs: to_stored(generate(trained, *inputs)), latents)


def in_w(trained: TrainedRun, latents: list[Latent]) -> list[Latent]:
    """The same pictures' latents in W, with the truncation applied, if the generator has a W."""
    if not isinstance(trained.generator, StyleBased):
        return latents

    def styles(values: Tensor, *classes: Tensor) -> Tensor:
        return values if values.ndim == 3 else trained.generator.styles(values, *classes)

    return [Latent(value) for batch in _in_batches(trained, styles, latents) for value in batch]
