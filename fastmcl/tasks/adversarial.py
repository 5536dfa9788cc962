"""What the recipes have in common: their inputs, schedules, augmentation and lazy regularisers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmcl.data.batches import SplitBatches
from fastmcl.data.normalise import PointUnits, to_network
from fastmcl.engine.recipe import Phase, Recipe, Statistics
from fastmcl.layers.convolution import TwiceDifferentiableConvolutions
from fastmcl.loss.functional import LossOutput
from fastmcl.loss.modules import MCLHead
from fastmcl.tasks.augment import Augmenter
from fastmcl.tasks.critic import Critic, Maps
from fastmcl.tasks.optimizers import adam_for
from fastmcl.tasks.own_terms import OwnTerms
from fastmcl.tasks.penalties import mode_seeking_penalty, over_ranks
from fastmcl.tasks.task import Context


class Adversarial:
    """A subclass gives the two losses, and `r1`."""

    def __init__(self, context: Context) -> None:
        self.context = context
        config = context.config
        self.networks, self.noise_size = context.networks, context.noise_size
        self.units = PointUnits(context.shapes).to(context.device) if context.shapes.scale else None
        self.generator: Any = self.networks["generator"]
        self.augmenter = None
        if config.augment.is_on:
            self.augmenter = self.networks["augmenter"] = Augmenter(config.augment)
        # Plain values, because torch.compile would otherwise guard on the whole config.
        self.channels_last, self.group, self.ranks = context.channels_last, context.group, context.ranks
        self.schedule_steps = torch.tensor(config.schedule.steps, device=context.device)
        self.balance_final, self.lcnn_final = config.schedule.balance_final, config.schedule.lcnn_final
        self.generator_lcnn, self.mode_seeking = config.penalty.generator_lcnn, config.penalty.mode_seeking
        self.discriminator_terms, self.generator_terms = (
            OwnTerms(config, "discriminator"),
            OwnTerms(config, "generator"),
        )

    def r1(self, *drawn: Tensor) -> Tensor:
        """The unweighted penalty, from what `draw_data` gives."""
        raise NotImplementedError

    def recipe(
        self, discriminator: Phase, generator: Phase, *generator_regularisers: Phase, r1_updates: tuple[str, ...] = ()
    ) -> Recipe:
        config = self.context.config
        phases, penalty = [discriminator], config.penalty
        if penalty.r1:
            updates = r1_updates or discriminator.updates
            phases.append(lazy_phase("r1", updates, self.draw_data, self.r1, penalty.r1 / 2, penalty.r1_every))
        phases += [generator, *generator_regularisers]
        optimizers = {}
        for phase, settings in ((discriminator, config.discriminator), (generator, config.generator)):
            for name in phase.updates:
                updates_per_step = sum(1 / other.period for other in phases if name in other.updates)
                optimizers[name] = adam_for(config, settings, updates_per_step, self.schedule_steps)
        further = [
            replace(discriminator, name=f"discriminator_{part + 1}", draw=partial(self._draw_part, discriminator, part))
            for part in range(1, config.train.discriminator_updates)
        ]
        averaged = {"generator": config.train.ema} if config.train.ema else {}
        return Recipe(
            self.networks,
            optimizers,
            further + phases,
            self.context.batches,
            averaged,
            average_ramp=config.train.ema_ramp,
            schedule_steps=self.schedule_steps,
        )

    def _draw_part(self, phase: Phase, part: int, step: Tensor) -> list[Tensor]:
        batches = self.context.batches
        assert isinstance(batches, SplitBatches)
        batches.part = part
        drawn, batches.part = phase.draw(step), 0
        return drawn

    def draw_noise(self, step: Tensor) -> list[Tensor]:
        count = self.context.config.train.latent_batch // self.ranks
        return [torch.randn(count, self.noise_size, device=self.context.device)]

    def draw_data(self, step: Tensor) -> list[Tensor]:
        return self.context.batches.draw(step)

    def draw_noise_and_data(self, step: Tensor) -> list[Tensor]:
        return self.draw_noise(step) + self.draw_data(step)

    def draw_real_for_terms(self, step: Tensor) -> list[Tensor]:
        """The stored samples, if the generator has terms of the user's. Its own loss does without them."""
        return self.context.batches.draw(step)[:1] if self.generator_terms else []

    def real(self, stored: Tensor) -> Tensor:
        return to_network(stored, self.channels_last) if self.units is None else self.units.standardise(stored)

    def augment(self, images: Tensor) -> Tensor:
        """Real or fake images as a discriminator gets them."""
        if self.augmenter is None:
            return images
        augmented = self.augmenter(images)
        # `contiguous` would leave one channel with channels-last strides, which convolutions pass on.
        return augmented if self.channels_last else augmented.clone(memory_format=torch.contiguous_format)

    def critic(self, body: Callable[..., Any], heads: Iterable[MCLHead]) -> Critic:
        return Critic(body, heads, frozen=self.augment)

    def adapt_augmentation(self, critic: Critic, real: Maps, fake: Maps) -> Statistics:
        """Follow the sign of the first map's experts. The other heads sit near zero however much those overfit."""
        if self.augmenter is None or not self.augmenter.adaptive:
            return {}
        with torch.no_grad():
            mean_sign = over_ranks(critic.heads[0].overfitting_signal(real[0], fake[0]), self.group)
            self.augmenter.adapt(mean_sign, len(real[0]) * self.ranks)
        return {"real_sign": mean_sign, "augment": self.augmenter.probability.clone()}

    def scales(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """The balance and LCNN scales, computed on the device so that no graph depends on their values."""
        progress = (step / self.schedule_steps).clamp(max=1)
        both = torch.stack([self.balance_final**progress, 1 + (self.lcnn_final - 1) * progress])  # One launch.
        return both[0], both[1]

    def generate(self, lcnn_scale: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor | float, Statistics]:
        """Fakes for the generator's phase, with its own weighted LCNN penalty and that penalty's statistic."""
        if not self.generator_lcnn:
            return self.generator(*inputs), 0.0, {}
        pre_activation = self.generator.pre_activation(*inputs)
        square = pre_activation.float().square().mean()
        return self.generator.activation(pre_activation), self.generator_lcnn * lcnn_scale * square, {"lcnn": square}

    def seek_modes(self, batches: list[Tensor], noise: Tensor) -> tuple[Tensor | float, Statistics]:
        """The weighted term, summed over batches of images whose conditions are `paired`, and its statistic."""
        if not self.mode_seeking:
            return 0.0, {}
        term = torch.stack([mode_seeking_penalty(images, noise, self.group) for images in batches]).sum()
        return self.mode_seeking * term, {"mode_seeking": term}


def lazy_phase(
    name: str,
    updates: tuple[str, ...],
    draw: Callable[[Tensor], list[Tensor]],
    penalty: Callable[..., Tensor],
    weight: float,
    period: int,
) -> Phase:
    """A gradient penalty that runs every `period` steps, and weighs that much more."""

    def loss(step: Tensor, *drawn: Tensor) -> tuple[Tensor, Statistics]:
        with TwiceDifferentiableConvolutions():
            value = penalty(*drawn)
        return value * (weight * period), {"penalty": value}

    return Phase(name, updates, draw, loss, period, second_order=True)


def statistics(output: LossOutput) -> Statistics:
    return {**output.terms, "share": output.counts.float()}


def mean_terms(outputs: Sequence[LossOutput], *names: str) -> Statistics:
    return {name: torch.stack([output.terms[name] for output in outputs]).mean() for name in names}
