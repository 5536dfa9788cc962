"""Each side's Adam, with its learning-rate schedule."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from fastmcl.config.resolve import learning_rate
from fastmcl.config.schema import Config, NetworkSettings
from fastmcl.engine.recipe import Adam


@dataclass(frozen=True)
class LearningRateSchedule:
    settings: NetworkSettings = field(hash=False)
    steps: Tensor

    def __call__(self, step: Tensor) -> Tensor:
        settings = self.settings
        multiple = ((step + 1) / max(settings.lr_warmup, 1)).clamp(max=1)
        if settings.lr_schedule == "constant":
            return multiple
        progress = ((step / self.steps - settings.lr_hold) / (1 - settings.lr_hold)).clamp(0, 1)
        if settings.lr_schedule == "cosine":
            progress = (1 - (math.pi * progress).cos()) / 2
        return multiple * (1 + (settings.lr_final - 1) * progress)


def adam_for(config: Config, settings: NetworkSettings, updates_per_step: float, steps: Tensor) -> Adam:
    """Lazy regularisation adds updates, so each is made smaller and forgets less (Karras et al., 2020)."""
    ratio, shared = 1 / updates_per_step, config.optimizer
    is_scheduled = settings.lr_schedule != "constant" or settings.lr_warmup
    schedule = LearningRateSchedule(settings, steps) if is_scheduled else None
    betas = shared.beta1**ratio, shared.beta2**ratio
    return Adam(
        lr=learning_rate(config, settings) * ratio,
        betas=betas,
        weight_decay=settings.weight_decay,
        clip_norm=settings.clip_norm,
        schedule=schedule,
        orthogonalise=shared.orthogonalise if settings.orthogonalise else "none",
        orthogonal_decay=shared.orthogonal_decay,
    )
