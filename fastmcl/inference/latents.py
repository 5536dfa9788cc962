"""The latent that names one picture, and drawing that picture."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.units import to_stored
from fastmcl.inference.trained import TrainedRun
from fastmcl.models.registry import StyleBased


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


def _batch_of_one(trained: TrainedRun, latent: Latent) -> list[Tensor]:
    return [trained.on_device(np.asarray(x)[None]) for x in (latent.value, latent.condition) if x is not None]


def draw(trained: TrainedRun, latent: Latent) -> np.ndarray:
    """One stored sample. It is drawn alone, since the size of a batch changes how its sums are rounded."""
    with repeatably(trained):
        return to_stored(generate(trained, *_batch_of_one(trained, latent))).cpu().numpy()[0]


def in_w(trained: TrainedRun, latent: Latent) -> Latent:
    """The same picture's latent in W, with the truncation applied, if the generator has a W."""
    if latent.is_in_w:
        return latent._replace(condition=None)
    if not isinstance(trained.generator, StyleBased):
        return latent
    with repeatably(trained):
        return Latent(trained.generator.styles(*_batch_of_one(trained, latent))[0].cpu().numpy(), seed=latent.seed)
