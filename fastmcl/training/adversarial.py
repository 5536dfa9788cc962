"""What the recipes with one generator have in common: their inputs, schedules and generator pass."""

from typing import Any

import torch
from torch import Tensor

from fastmcl.loss.functional import LossOutput
from fastmcl.training.networks import build_networks
from fastmcl.training.recipe import Adam, Context, Phase, Recipe, Statistics


class Adversarial:
    def __init__(self, context: Context) -> None:
        self.context = context
        config = context.config
        self.networks = build_networks(config, context.sample_shape, context.group, context.head_type)
        self.generator: Any = self.networks["generator"]
        # Plain numbers, because torch.compile would otherwise guard on the whole config.
        self.channels_last = context.channels_last
        self.schedule_steps = config.schedule.steps
        self.balance_final, self.lcnn_final = config.schedule.balance_final, config.schedule.lcnn_final
        self.generator_lcnn = config.penalty.generator_lcnn

    def recipe(self, phases: list[Phase]) -> Recipe:
        config = self.context.config
        adam = Adam(config.optimizer.lr, (config.optimizer.beta1, config.optimizer.beta2))
        optimizers = {name: adam for phase in phases for name in phase.updates}
        averaged = {"generator": config.train.ema} if config.train.ema else {}
        return Recipe(self.networks, optimizers, phases, self.context.batches, averaged)

    def draw_noise(self, step: Tensor) -> list[Tensor]:
        count = self.context.config.train.latent_batch // self.context.ranks
        return [torch.randn(count, self.generator.latent, device=self.context.device)]

    def draw_noise_and_data(self, step: Tensor) -> list[Tensor]:
        return self.draw_noise(step) + self.context.batches.draw(step)

    def scales(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """The balance and LCNN scales, computed on the device so that no graph depends on their values."""
        progress = (step / self.schedule_steps).clamp(max=1)
        return self.balance_final**progress, 1 + (self.lcnn_final - 1) * progress

    def generate(self, noise: Tensor, lcnn_scale: Tensor) -> tuple[Tensor, Tensor | float, Statistics]:
        """Fakes for the generator's phase, with its own weighted LCNN penalty and that penalty's statistic."""
        if not self.generator_lcnn:
            return self.generator(noise), 0.0, {}
        pre_activation = self.generator.pre_activation(noise)
        square = pre_activation.float().square().mean()
        return self.generator.activation(pre_activation), self.generator_lcnn * lcnn_scale * square, {"lcnn": square}


def statistics(output: LossOutput) -> Statistics:
    return {**output.terms, "share": output.counts}
