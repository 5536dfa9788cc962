"""The latent that names one image, and drawing that image."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.normalise import to_stored
from fastmcl.device import is_cuda, seeded
from fastmcl.inference.generator import TrainedRun
from fastmcl.models.registry import StyleBased

MOST_IMAGES_AT_ONCE = 32
WORK_ON_A_CPU, WORK_ON_A_GPU = 2**37, 2**44
"""Weights × pixels in a batch. One seed costs a whole batch, and a large generator keeps a CPU busy with one image."""
ROUNDING = 1e-4

_steady_sizes: WeakKeyDictionary[TrainedRun, int] = WeakKeyDictionary()


class Latent(NamedTuple):
    value: np.ndarray
    """Noise `[latent]`, in Z, or a style-based generator's styles `[layers, width]`, in W."""
    condition: np.ndarray | None = None
    """As it is stored. Styles hold theirs already."""
    seed: int | None = None

    @property
    def is_in_w(self) -> bool:
        return self.value.ndim == 2


@contextmanager
def repeatably(trained: TrainedRun) -> Iterator[None]:
    """A generator that draws random numbers gets the same ones each time, and a GPU does not round to TF32."""
    with seeded(trained.device, 0), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def generate(trained: TrainedRun, values: Tensor, *conditions: Tensor) -> Tensor:
    """From a batch in Z or in W. StyleGAN2's noise inputs are its fixed ones."""
    if values.ndim == 3:
        return trained.generator.synthesise(values, fresh_noise=False)
    return trained.generator(values, *conditions)


def _as_batch(trained: TrainedRun, latents: Sequence[Latent], size: int) -> list[Tensor]:
    """The last latent fills it up."""
    values, conditions, _ = zip(*latents, *[latents[-1]] * (size - len(latents)), strict=True)
    stored = None if conditions[0] is None or latents[0].is_in_w else np.array(conditions)
    return [trained.on_device(np.array(values)), *trained.encode(stored)]


def as_latents(noise: np.ndarray, conditions: np.ndarray | None) -> Iterator[Latent]:
    return map(Latent, noise) if conditions is None else map(Latent, noise, conditions)


def _trial_latents(trained: TrainedRun, count: int) -> list[Latent]:
    noise = np.random.default_rng(1).standard_normal((count, trained.noise_size), np.float32)
    return [*as_latents(noise, trained.condition.examples(trained.shapes, count) if trained.condition else None)]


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
        work = trained.pixels * max(1, sum(weight.numel() for weight in trained.generator.parameters()))
        most = trained.batch if trained.shapes.are_points else min(trained.piece // 2, MOST_IMAGES_AT_ONCE)
        most = min(most, (WORK_ON_A_GPU if is_cuda(trained.device) else WORK_ON_A_CPU) // work)
        size = 2 ** int(math.log2(max(1, most)))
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
    """The same images' latents in W, with the truncation applied, if the generator has a W."""
    if not isinstance(trained.generator, StyleBased):
        return latents

    def styles(values: Tensor, *conditions: Tensor) -> Tensor:
        return values if values.ndim == 3 else trained.generator.styles(values, *conditions)

    return [Latent(value) for batch in _in_batches(trained, styles, latents) for value in batch]
