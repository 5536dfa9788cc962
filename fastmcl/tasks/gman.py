"""GMAN (Durugkar et al., 2017), the baseline with M separate discriminators, as in MCL-GAN's appendix I.2."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from fastmcl.config.schema import register_settings
from fastmcl.config.values import Decay, Section, Weight
from fastmcl.engine.recipe import Phase, Recipe, Statistics
from fastmcl.errors import UserError
from fastmcl.loss.maps import total
from fastmcl.models.registry import ModelSpec
from fastmcl.tasks.adversarial import Adversarial, mean_terms
from fastmcl.tasks.critic import Maps, as_maps
from fastmcl.tasks.networks import generator_and_body, head_for, listed_heads
from fastmcl.tasks.own_terms import TermInputs
from fastmcl.tasks.task import Context, Networks, NewHead, Task, register_task

SOFTNESS_REWARD = 1e-3
"""A learned λ would fall to 0, the easiest setting, if the generator were not paid for raising it."""


@register_settings("gman")
class GmanSettings(Section):
    softness: Weight | Literal["learned"] = 1.0
    """λ of the softmax over the discriminators' losses: 0 averages them, and more leans to the harshest."""
    dropout_min: Decay = 0.4
    """The first discriminator's dropout rate."""
    dropout_max: Decay = 0.6
    """The last discriminator's dropout rate. The others' are spread evenly between the two."""
    split_batch: bool = True
    """Train each discriminator on its own part of the batch."""


class Mixer(nn.Module):
    """GMAN's λ, when it is learned. Softplus keeps it positive."""

    def __init__(self) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.tensor(-2.0))

    def forward(self) -> Tensor:
        return nn.functional.softplus(self.raw)


def _with_dropout(body: nn.Module, rate: float, samples: Tensor) -> Maps:
    return [dropout(features, rate) for features in as_maps(body(samples))]


class Gman(Adversarial):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings: GmanSettings = context.config.gman
        bodies, heads = self.networks["discriminators"], self.networks["heads"]
        rates = np.linspace(settings.dropout_min, settings.dropout_max, len(heads)).tolist()
        parts = zip(bodies, rates, heads, strict=True)
        self.critics = [
            self.critic(partial(_with_dropout, body, rate), listed_heads(head)) for body, rate, head in parts
        ]
        self.split_batch, self.softness = settings.split_batch, settings.softness

    def parts(self, samples: Tensor) -> list[Tensor]:
        return list(samples.tensor_split(len(self.critics))) if self.split_batch else [samples] * len(self.critics)

    def discriminator_loss(self, step: Tensor, noise: Tensor, real: Tensor) -> tuple[Tensor, Statistics]:
        lcnn_scale = self.scales(step)[1]
        samples = self.real(real), self.generator(noise)
        (reals, fakes), outputs, augmentation = map(self.parts, samples), [], {}
        real_maps: Maps = []
        fake_maps: Maps = []
        for index, critic in enumerate(self.critics):
            maps = critic.features(reals[index]), critic.features(fakes[index])
            real_maps, fake_maps = real_maps + maps[0], fake_maps + maps[1]
            outputs.append(critic.discriminator_loss(*maps, lcnn_scale=lcnn_scale))
            if self.split_batch or index == 0:  # So that each real image counts once.
                augmentation = self.adapt_augmentation(critic, *maps)
        means = mean_terms([output.maps[0] for output in outputs], "expert", "fake")
        inputs = TermInputs(step, *samples, None, fake_maps, real_maps)
        return self.discriminator_terms.added_to(total(outputs), means | augmentation, inputs)

    def r1(self, *drawn: Tensor) -> Tensor:
        reals = self.parts(self.real(drawn[0]))
        return total([critic.r1(real) for critic, real in zip(self.critics, reals, strict=True)])

    def draw_for_generator(self, step: Tensor) -> list[Tensor]:
        return self.draw_noise(step) + self.draw_real_for_terms(step)

    def generator_loss(self, step: Tensor, noise: Tensor, stored: Tensor | None = None) -> tuple[Tensor, Statistics]:
        fake, penalty, penalty_statistics = self.generate(self.scales(step)[1], noise)
        maps = [critic.features(fake) for critic in self.critics]
        losses = torch.stack([critic.generator_loss(x).loss for critic, x in zip(self.critics, maps, strict=True)])
        statistics = {"expert": losses.mean()} | penalty_statistics
        softness: Any = self.softness
        if softness == "learned":
            softness = statistics["softness"] = self.networks["mixer"]()
            penalty = penalty - SOFTNESS_REWARD * statistics["softness"]
        loss = ((losses * softness).softmax(0) * losses).sum() + penalty
        if stored is None:
            return loss, statistics
        real, fake_maps = self.real(stored), [x for own in maps for x in own]
        inputs = TermInputs(
            step, real, fake, None, fake_maps, lambda: [x for c in self.critics for x in c.features(real)]
        )
        return self.generator_terms.added_to(loss, statistics, inputs)


@register_task("gman")
class GmanTask(Task):
    @property
    def heads(self) -> None:
        return None

    def check(self) -> None:
        if self.config.model.conditional:
            raise UserError('model.conditional needs train.recipe = "mcl"')

    def check_pass(self, reals: int, fakes: int) -> None:
        for key, batch in (("train.batch", reals), ("train.latent_batch", fakes)):
            if self.config.gman.split_batch and batch < self.config.model.heads:
                raise UserError(
                    f"gman.split_batch cannot split {batch} samples ({key} for one pass) "
                    f"among {self.config.model.heads} discriminators"
                )

    def networks(self, spec: ModelSpec, new_head: NewHead) -> Networks:
        generator, body = generator_and_body(self, spec)
        bodies, heads, build_alone = nn.ModuleList(), nn.ModuleList(), self.family.discriminator
        for index in range(self.config.model.heads):
            if index > 0:
                body = generator_and_body(self, spec)[1] if build_alone is None else build_alone(spec)
            bodies.append(body)
            heads.append(head_for(self, body, spec, 1, new_head))
        networks = {"generator": generator, "discriminators": bodies, "heads": heads}
        return networks | ({"mixer": Mixer()} if self.config.gman.softness == "learned" else {})

    def recipe(self, context: Context) -> Recipe:
        gan = Gman(context)
        generator_side = tuple(name for name in ("generator", "mixer") if name in gan.networks)
        return gan.recipe(
            Phase("discriminator", ("discriminators", "heads"), gan.draw_noise_and_data, gan.discriminator_loss),
            Phase("generator", generator_side, gan.draw_for_generator, gan.generator_loss),
        )

    def best_heads(self, networks: Networks, samples: Tensor, conditions: Tensor | None) -> Tensor:
        raise UserError("this run has separate discriminators, and so no experts")
