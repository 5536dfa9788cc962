"""An image's partner, after pix2pix (Isola et al., 2017), or its enlargement, after ESRGAN (Wang et al., 2018)."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fastmcl.config.data import height_and_width
from fastmcl.config.local_paths import require_paths
from fastmcl.config.resolve import reuses_fakes
from fastmcl.config.schema import register_settings
from fastmcl.config.values import Adjustable, Section, Weight
from fastmcl.data.arrays import spread
from fastmcl.data.batches import Batches
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import Loader
from fastmcl.data.pairs import with_held_out
from fastmcl.device import seeded
from fastmcl.engine.recipe import Phase, Recipe, SharedPass, Statistics
from fastmcl.errors import UserError
from fastmcl.models.backbone import Backbone
from fastmcl.models.feature_critic import FeatureCritic
from fastmcl.models.frozen_features import FrozenFeatures
from fastmcl.models.registry import ModelSpec
from fastmcl.tasks.adversarial import Adversarial, statistics
from fastmcl.tasks.conditions import Condition, PairCondition
from fastmcl.tasks.critic import Critic, Maps
from fastmcl.tasks.crops import RandomCrops
from fastmcl.tasks.damage import Damage
from fastmcl.tasks.networks import head_for, listed_heads
from fastmcl.tasks.own_terms import TermInputs
from fastmcl.tasks.task import BatchesOf, Context, Networks, NewHead, Task, check_one_fake_per_real, register_task

SMALLEST_CROP, CROP_MULTIPLE = 16, 8
STANDARDISED_IMAGES = 32
UNUSED = (
    "data.mirror",
    "penalty.r1",
    "penalty.mode_seeking",
    "penalty.code",
    "augment.probability",
    "augment.adaptive",
)


class _PairSettings(Section):
    adversarial: Adjustable[Weight] = 1.0
    """Weight of the generator's adversarial loss, as a mean over the critic's maps."""
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Train on random crops with this fraction of each side, rounded to 8 px."""
    flip: bool = True
    """Mirror each training pair with probability ½."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    """The share of the files that is kept from training, for scores and sample grids; at most 1,000."""


@register_settings("paired")
class PairedSettings(_PairSettings):
    input_channels: Literal[0, 1, 3, 4] = 0
    """Of the inputs; 0 takes `data.channels`."""
    input_side: Literal["left", "right"] = "left"
    """Where each file holds both images, side by side."""


@register_settings("upscale")
class UpscaleSettings(_PairSettings):
    factor: Literal[2, 4] = 4
    """How many times larger each side becomes."""
    blur: Adjustable[Weight] = 0.0
    """The largest σ of the blur before shrinking, in pixels."""
    noise: Adjustable[Weight] = 0.0
    """The largest σ of the noise after it, in levels of 255."""
    jpeg: Adjustable[Annotated[int, Field(ge=1, le=100)]] = 100
    """The lowest JPEG quality; 100 compresses nothing."""


class PairedGan(Adversarial):
    def __init__(self, context: Context, task: "PairedTask") -> None:
        super().__init__(context)
        size, settings = task.crop_size, task.settings
        self.adversarial, self.reuses_fakes = settings.adversarial, reuses_fakes(context.config)
        self.channels, self.damage = context.shapes.sample[0], task.damage()
        self.damage = None if self.damage is None else self.damage.to(context.device)
        self.crops = RandomCrops(context.shapes.sample[1:], size, settings.flip, context.device)
        self.body, heads = self.networks["discriminator"], listed_heads(self.networks["head"])
        self.features: FrozenFeatures | None = None
        if backbones := [backbone.placed(context.device, context.dtype) for backbone in task.fetch()]:
            heads += self._pretrained_critic(backbones, size)
        self.judge = Critic(self._body, heads)

    def _pretrained_critic(self, backbones: list[Backbone], size: tuple[int, int]) -> list[Any]:
        context = self.context
        with torch.autocast(context.device.type, context.dtype, context.dtype != torch.float32):
            stored = torch.from_numpy(spread(context.dataset.array, STANDARDISED_IMAGES)[:, : size[0], : size[1]])
            images = self.real(stored.to(context.device))
            self.features = FrozenFeatures(backbones, images[:1], 0)
            if context.starts_run:
                self.features.standardise([images])
        with seeded(torch.device("cpu"), context.config.train.seed + 1):
            self.backbone_body = FeatureCritic(None, self.features.shapes)
            heads = [context.new_head(count, context.config.model.heads) for count in self.backbone_body.feature_counts]
        self.networks.update(features=self.features, critic=self.backbone_body, heads=nn.ModuleList(heads))
        return heads

    def _body(self, seen: list[Tensor], inputs: Tensor) -> Maps:
        """`seen` holds the images, and then their backbone's maps."""
        return [*self.body(seen[0], inputs), *(self.backbone_body(seen[1:]) if self.features is not None else [])]

    def _seen(self, images: Tensor) -> list[Tensor]:
        return [images] if self.features is None else [images, *self.features(images)]

    def draw_data(self, step: Tensor) -> list[Tensor]:
        """Both sides are cropped as one image."""
        return [self.crops(torch.cat(super().draw_data(step), 3))]

    def pair(self, noise: Tensor, stored: Tensor) -> list[Tensor]:
        """The inputs, what the critic sees of the targets, and what it sees of the fakes."""
        both = self.real(stored)
        real = both[:, : self.channels]
        inputs = both[:, self.channels :] if self.damage is None else self.damage(real)
        return [inputs, *self._seen(real), *self._seen(self.generator(noise, inputs))]

    def _unpacked(self, given: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        inputs, *seen = given if self.reuses_fakes else self.pair(*given)
        return inputs, seen[: len(seen) // 2], seen[len(seen) // 2 :]

    def discriminator_loss(self, step: Tensor, *given: Tensor) -> tuple[Tensor, Statistics]:
        inputs, real, fake = self._unpacked(given)
        real_maps, fake_maps = (self.judge.learned_features(seen, inputs) for seen in (real, fake))
        balance_scale, lcnn_scale = self.scales(step)
        output = self.judge.discriminator_loss(real_maps, fake_maps, balance_scale=balance_scale, lcnn_scale=lcnn_scale)
        batch = TermInputs(step, real[0], fake[0], inputs, fake_maps, real_maps, fake[1:], real[1:])
        return self.discriminator_terms.added_to(output.loss, statistics(output.maps[0]), batch)

    def generator_loss(self, step: Tensor, *given: Tensor) -> tuple[Tensor, Statistics]:
        inputs, real, fake = self._unpacked(given)
        maps, loss, shown = [], fake[0].new_zeros(()), {}
        if self.adversarial:
            maps = self.judge.learned_features(fake, inputs)
            output = self.judge.generator_loss(maps, balance_scale=self.scales(step)[0])
            loss, shown = self.adversarial / len(maps) * output.loss, statistics(output.maps[0])
        batch = TermInputs(
            step, real[0], fake[0], inputs, maps, lambda: self.judge.learned_features(real, inputs), fake[1:], real[1:]
        )
        return self.generator_terms.added_to(loss, shown, batch)


@register_task("paired")
class PairedTask(Task):
    needs_own_model = can_reuse_fakes = takes_backbone = True

    @property
    def settings(self) -> Any:
        return getattr(self.config, self.name)

    @property
    def condition(self) -> Condition:
        return PairCondition(self.settings.input_channels or self.config.data.channels, factor=1)

    @property
    def heads(self) -> int | None:
        return self.config.model.heads if self.settings.adversarial else None

    @property
    def crop_size(self) -> tuple[int, int]:
        height, width = (
            min(side, CROP_MULTIPLE * round(self.settings.crop * side / CROP_MULTIPLE))
            for side in height_and_width(self.config.data.size)
        )
        return height, width

    def damage(self) -> Damage | None:
        """What makes the inputs from the targets, if the data has none."""
        return None

    def check(self) -> None:
        settings, terms = self.config.flat(), self.config.generator.terms
        if used := [key for key in UNUSED if settings[key]]:
            raise UserError(f"{self.name} does not use {used[0]}; it has {self.name}.crop and {self.name}.flip")
        if min(self.crop_size) < SMALLEST_CROP:
            raise UserError(f"data.size times {self.name}.crop must be {SMALLEST_CROP} px or more")
        if not self.settings.adversarial and (terms.get("feature_matching") or not any(terms.values())):
            raise UserError(f"with {self.name}.adversarial = 0, generator.terms needs a term, but not feature_matching")
        if terms.get("perceptual") and not self.config.critic.backbones:
            raise UserError("generator.terms.perceptual needs a critic.backbone; or set it to 0")
        check_one_fake_per_real(self)
        reuses_fakes(self.config)

    def real_set_setting(self, reverse: bool) -> str:
        return "data.target" if self.config.data.target else "data.path"

    def load(self, reader: Loader, reverse: bool, labels_for: str) -> Dataset:
        return with_held_out(
            reader.pairs(self.settings.input_channels, self.settings.input_side), self.settings.held_out
        )

    def batches(self, dataset: Dataset, batches_of: BatchesOf) -> Batches:
        return batches_of([dataset.array, dataset.columns["sources"]], self.config.train.seed)

    def networks(self, spec: ModelSpec, new_head: NewHead) -> Networks:
        generator, body = self.family.build(spec)
        head = head_for(self, body, spec, self.config.model.heads, new_head)
        return {"generator": generator, "discriminator": body, "head": head}

    @cached_property
    def _backbones(self) -> list[Backbone]:
        require_paths(self.config, "critic.backbone")
        return [Backbone(name, self.crop_size) for name in self.config.critic.backbones]

    def fetch(self) -> list[Backbone]:
        return self._backbones

    def recipe(self, context: Context) -> Recipe:
        gan = PairedGan(context, self)
        judges = tuple(name for name in ("discriminator", "head", "critic", "heads") if name in gan.networks)
        if self.fetch():
            self.pretrained["critic.backbone"] = " ".join(backbone.digest for backbone in self.fetch())
        reuses = gan.reuses_fakes
        draw: Any = (lambda step: []) if reuses else gan.draw_noise_and_data
        recipe = gan.recipe(
            Phase("discriminator", judges, draw, gan.discriminator_loss, reuses=reuses),
            Phase("generator", ("generator",), draw, gan.generator_loss, reuses=reuses),
        )
        return replace(
            recipe,
            phases=recipe.phases if self.settings.adversarial else recipe.phases[-1:],
            shared=SharedPass("generator", gan.draw_noise_and_data, gan.pair) if reuses else None,
        )

    def best_heads(self, networks: Networks, samples: Tensor, conditions: Tensor | None) -> Tensor:
        assert conditions is not None
        return Critic(networks["discriminator"], listed_heads(networks["head"])).best_heads(samples, conditions)


@register_task("upscale")
class UpscaleTask(PairedTask):
    @property
    def condition(self) -> Condition:
        return PairCondition(self.config.data.channels, self.settings.factor)

    def damage(self) -> Damage:
        return Damage(self.crop_size, **self.settings.model_dump(include={"factor", "blur", "noise", "jpeg"}))

    def check(self) -> None:
        super().check()
        if self.config.data.target or self.config.data.target_key:
            raise UserError("upscale makes its own pairs; leave out --target, or use the preset paired")
        if np.any(np.array(height_and_width(self.config.data.size)) % self.settings.factor):
            raise UserError(f"data.size must be a multiple of upscale.factor, {self.settings.factor}")

    def load(self, reader: Loader, reverse: bool, labels_for: str) -> Dataset:
        return with_held_out(reader.tiles(self.settings.factor), self.settings.held_out)

    def batches(self, dataset: Dataset, batches_of: BatchesOf) -> Batches:
        return batches_of([dataset.array], self.config.train.seed)
