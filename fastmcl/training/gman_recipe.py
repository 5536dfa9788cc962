"""GMAN (Durugkar et al., 2017), the baseline with M separate discriminators, as in MCL-GAN's appendix I.2."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout

from fastmcl.training.adversarial import Adversarial
from fastmcl.training.pixels import to_network
from fastmcl.training.recipe import Context, Phase, Recipe, Statistics

SOFTNESS_REWARD = 1e-3
"""A learned λ would fall to 0, the easiest setting, if the generator were not paid for raising it."""


class Gman(Adversarial):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = context.config.gman
        self.bodies, self.heads = self.networks["discriminators"], self.networks["heads"]
        self.rates = np.linspace(settings.dropout_min, settings.dropout_max, len(self.heads)).tolist()
        self.split_batch, self.softness = settings.split_batch, settings.softness

    def features(self, index: int, samples: Tensor) -> Tensor:
        return dropout(self.bodies[index](samples), self.rates[index])

    def parts(self, samples: Tensor) -> list[Tensor]:
        return list(samples.tensor_split(len(self.heads))) if self.split_batch else [samples] * len(self.heads)

    def discriminator_loss(self, step: Tensor, noise: Tensor, real: Tensor) -> tuple[Tensor, Statistics]:
        lcnn_scale = self.scales(step)[1]
        reals, fakes = self.parts(to_network(real, self.channels_last)), self.parts(self.generator(noise))
        outputs = [
            head.discriminator_loss(self.features(i, reals[i]), self.features(i, fakes[i]), lcnn_scale=lcnn_scale)
            for i, head in enumerate(self.heads)
        ]
        means = {name: torch.stack([o.terms[name] for o in outputs]).mean() for name in ("expert", "fake")}
        return torch.stack([output.loss for output in outputs]).sum(), means

    def generator_loss(self, step: Tensor, noise: Tensor) -> tuple[Tensor, Statistics]:
        fake, penalty, penalty_statistics = self.generate(noise, self.scales(step)[1])
        losses = torch.stack([head.generator_loss(self.features(i, fake)).loss for i, head in enumerate(self.heads)])
        statistics = {"expert": losses.mean()} | penalty_statistics
        softness = self.softness
        if softness == "learned":
            softness = statistics["softness"] = self.networks["mixer"]()
            penalty = penalty - SOFTNESS_REWARD * statistics["softness"]
        return ((losses * softness).softmax(0) * losses).sum() + penalty, statistics


def gman_recipe(context: Context) -> Recipe:
    gan = Gman(context)
    generator_side = tuple(name for name in ("generator", "mixer") if name in gan.networks)
    return gan.recipe([
        Phase("discriminator", ("discriminators", "heads"), gan.draw_noise_and_data, gan.discriminator_loss),
        Phase("generator", generator_side, gan.draw_noise, gan.generator_loss),
    ])  # fmt: skip
