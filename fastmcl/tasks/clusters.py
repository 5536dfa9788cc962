"""Cluster heads on a frozen, pretrained critic. Each head owns a cluster of the data, and the generator is told one."""

import dataclasses
import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fastmcl.config.local_paths import require_paths
from fastmcl.config.resolve import reuses_fakes
from fastmcl.data.arrays import release_pages
from fastmcl.data.batches import Batches
from fastmcl.data.dataset import Dataset
from fastmcl.device import seeded
from fastmcl.engine.recipe import Phase, Recipe, SharedPass, Statistics
from fastmcl.errors import UserError
from fastmcl.models.backbone import Backbone
from fastmcl.models.feature_critic import FeatureCritic
from fastmcl.models.frozen_features import FrozenFeatures
from fastmcl.models.registry import ModelSpec
from fastmcl.models.steered import EMBEDDING_SIZE, Steered
from fastmcl.tasks.adversarial import Adversarial, mean_terms
from fastmcl.tasks.clustering import BATCH, cluster
from fastmcl.tasks.conditions import Condition, NoCondition
from fastmcl.tasks.critic import Critic, Maps
from fastmcl.tasks.head_condition import HeadCondition
from fastmcl.tasks.networks import generator_and_body
from fastmcl.tasks.own_terms import TermInputs
from fastmcl.tasks.task import BatchesOf, Context, Networks, NewHead, Task, check_one_fake_per_real, register_task

STANDARDISED_IMAGES = 4 * BATCH
UNUSED = (
    "model.conditional", "model.spectral_norm", "penalty.r1", "penalty.path_length", "penalty.mode_seeking",
    "penalty.generator_lcnn",
)  # fmt: skip


class Assignment(nn.Module):
    """Each image's head. As a network's buffer it is saved with the run, and reaches every rank."""

    heads: Tensor

    def __init__(self, images: int) -> None:
        super().__init__()
        self.register_buffer("heads", torch.zeros(images, dtype=torch.uint8))

    def forward(self, rows: Tensor) -> Tensor:
        return self.heads.index_select(0, rows).long()


class ClusterGan(Adversarial):
    """Each fake is drawn for the head of one real image in the batch."""

    def __init__(self, context: Context, backbones: list[Backbone]) -> None:
        super().__init__(context)
        config, shape = context.config, context.shapes.sample
        self.is_steered, self.code_weight = isinstance(self.generator, Steered), config.penalty.code
        self.reuses_fakes = reuses_fakes(config)
        # No backbone sees alpha, or detail finer than its own input.
        self.judges_pixels = shape[0] == 4 or all(math.prod(x.size) < math.prod(shape[1:]) for x in backbones)
        with self._autocast():
            blank = torch.zeros(1, *shape, device=context.device)
            self.features = FrozenFeatures(backbones, blank, self.generator.code_size if self.is_steered else 0)
        with seeded(torch.device("cpu"), config.train.seed + 1):
            body = FeatureCritic(shape if self.judges_pixels else None, self.features.shapes)
            heads = [context.new_head(count, config.model.heads) for count in body.feature_counts]
        self.map_count = len(body.patches) + len(body.pixels)
        self.assignment = Assignment(len(context.dataset))
        self.networks.update(
            features=self.features, critic=body, heads=nn.ModuleList(heads), assignment=self.assignment
        )
        self.judge = Critic(body, heads, frozen=self.frozen)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.context.device.type, self.context.dtype, self.context.dtype != torch.float32)

    def _images(self, rows: np.ndarray) -> Tensor:
        stored = torch.from_numpy(np.array(self.context.dataset.array[rows]))
        release_pages(self.context.dataset.array)
        return self.real(stored.to(self.context.device))

    def _describe(self, rows: np.ndarray) -> np.ndarray:
        return self.features.describe(self._images(rows)).cpu().numpy()

    def fit_to_data(self) -> None:
        context, dataset, generator = self.context, self.context.dataset, self.generator
        rows = np.linspace(0, len(dataset) - 1, STANDARDISED_IMAGES).round().astype(np.int64)
        labels = dataset.required_labels("") if context.shapes.classes else np.zeros(len(dataset), np.int64)
        with self._autocast():
            self.features.standardise([*map(self._images, rows.reshape(-1, BATCH))])
            if not self.is_steered:
                return
            sizes = context.config.model.heads, generator.code_size
            found = cluster(self._describe, labels, *sizes, context.config.train.seed, context.progress("clustering"))
        for buffer, values in (
            (self.assignment.heads, found.assignment),
            (self.features.centre, found.centre),
            (self.features.basis, found.basis),
            (generator.frequencies, np.bincount(found.assignment) / len(dataset)),
            (generator.head_classes, found.classes),
            (generator.means, found.means),
            (generator.roots, found.roots),
        ):
            buffer.copy_(torch.from_numpy(values))

    def draw_noise_and_rows(self, step: Tensor) -> list[Tensor]:
        return self.draw_noise(step) + self.draw_rows(step)

    def draw_rows(self, step: Tensor) -> list[Tensor]:
        return self.draw_data(step)[1:]

    def draw_for_generator(self, step: Tensor) -> list[Tensor]:
        noise = [] if self.reuses_fakes else self.draw_noise(step)
        return noise + self.draw_real_for_terms(step) + self.draw_rows(step)

    def frozen(self, images: Tensor) -> Maps:
        augmented = self.augment(images)
        return self.features(augmented) + [augmented] * self.judges_pixels

    def fakes(self, noise: Tensor, rows: Tensor) -> list[Tensor]:
        """Their pass through the frozen part, which then serves both phases, and how far they miss their codes.

        For the user's terms, the images themselves come first.
        """
        heads = self.assignment(rows)
        images = self.generator(noise, heads) if self.is_steered else self.generator(noise)
        maps = self.frozen(images)
        kept = [images] if self.discriminator_terms or self.generator_terms else []
        if not self.code_weight:
            return [*kept, *maps, noise.new_zeros(())]
        found = self.features.codes(self.features.describe(images, maps))
        return [*kept, *maps, (found - self.generator.codes(noise, heads)).square().mean()]

    def discriminator_loss(self, step: Tensor, *inputs: Tensor) -> tuple[Tensor, Statistics]:
        """The inputs are noise, or the output of `fakes` when that is reused, and then the real batch and its rows."""
        *source, stored, rows = inputs
        *fake, _ = source if self.reuses_fakes else self.fakes(source[0], rows)
        real = self.real(stored)
        pairs = zip(self.frozen(real), fake[-self.map_count :], strict=True)
        halves = [x.chunk(2) for x in self.judge.learned_features([torch.cat(pair) for pair in pairs])]
        real_maps, fake_maps, heads = [x[0] for x in halves], [x[1] for x in halves], self.assignment(rows)
        balance_scale, lcnn_scale = self.scales(step)
        output = self.judge.discriminator_loss(
            real_maps, fake_maps, labels=heads, fake_labels=heads, balance_scale=balance_scale, lcnn_scale=lcnn_scale
        )
        shown = mean_terms(output.maps, "expert", "fake") | self.adapt_augmentation(self.judge, real_maps, fake_maps)
        given = TermInputs(step, real, fake[0], heads, fake_maps, real_maps)
        return self.discriminator_terms.added_to(output.loss, shown, given)

    def generator_loss(self, step: Tensor, *inputs: Tensor) -> tuple[Tensor, Statistics]:
        *source, rows = inputs
        real = self.real(source.pop()) if self.generator_terms else None
        *fake, miss = source if self.reuses_fakes else self.fakes(source[0], rows)
        maps, heads = self.judge.learned_features(fake[-self.map_count :]), self.assignment(rows)
        output = self.judge.generator_loss(maps, labels=heads, balance_scale=self.scales(step)[0])
        shown = mean_terms(output.maps, "expert") | ({"code": miss} if self.code_weight else {})
        loss = output.loss + self.code_weight * miss
        if real is None:
            return loss, shown
        given = TermInputs(step, real, fake[0], heads, maps, lambda: self.judge.features(real))
        return self.generator_terms.added_to(loss, shown, given)


@register_task("clusters")
class ClustersTask(Task):
    can_reuse_fakes = has_pretrained_critic = True

    @property
    def condition(self) -> Condition:
        return HeadCondition(self.config.model.heads) if self.config.model.heads > 1 else NoCondition()

    @property
    def heads(self) -> None:
        """A sample's head is given, so the critic is never asked for it."""
        return None

    def check(self) -> None:
        settings = self.config.flat()
        if self.family.points or not self.config.critic.backbones:
            raise UserError('train.recipe = "clusters" needs images and a critic.backbone, as in the preset quick')
        if used := [key for key in UNUSED if settings[key]]:
            raise UserError(f'train.recipe = "clusters" does not use {used[0]}; switch it off, or start from quick')
        check_one_fake_per_real(self)
        reuses_fakes(self.config)

    def batches(self, dataset: Dataset, batches_of: BatchesOf) -> Batches:
        return batches_of([dataset.array, np.arange(len(dataset))], self.config.train.seed)

    def networks(self, spec: ModelSpec, new_head: NewHead) -> Networks:
        """The critic's shape is the backbone's, so the recipe builds it, and sampling needs neither."""
        spec = dataclasses.replace(spec, classes=0)
        if self.config.model.heads == 1 and not self.config.penalty.code:
            return {"generator": generator_and_body(self, spec)[0]}
        generator = generator_and_body(self, dataclasses.replace(spec, latent=spec.latent + EMBEDDING_SIZE))[0]
        return {"generator": Steered(generator, self.config.model.heads, spec.latent)}

    @cached_property
    def _backbones(self) -> list[Backbone]:
        require_paths(self.config, "critic.backbone")
        return [Backbone(name, self.config.data.image_shape[1:]) for name in self.config.critic.backbones]

    def fetch(self) -> list[Backbone]:
        return self._backbones

    def recipe(self, context: Context) -> Recipe:
        heads, count, backbones = self.config.model.heads, len(context.dataset), self.fetch()
        if heads > count:
            raise UserError(f"model.heads is {heads}, and each needs an image of its own; there are {count}")
        gan = ClusterGan(context, [backbone.placed(context.device, context.dtype) for backbone in backbones])
        self.pretrained["critic.backbone"] = " ".join(backbone.digest for backbone in backbones)
        if context.starts_run:
            gan.fit_to_data()
        for name, backbone in zip(self.config.critic.backbones, backbones, strict=True):
            self.notes.append(f"critic  {name}, frozen, at {'×'.join(map(str, backbone.size))} px")
        if heads > 1:
            within = f", within its {len(context.shapes.classes)} classes" if context.shapes.classes[1:] else ""
            self.notes.append(f"heads   {heads}, one for each cluster of the data{within}")
        reuses = gan.reuses_fakes
        recipe = gan.recipe(
            Phase(
                "discriminator",
                ("critic", "heads"),
                gan.draw_data if reuses else gan.draw_noise_and_data,
                gan.discriminator_loss,
                reuses=reuses,
            ),
            Phase("generator", ("generator",), gan.draw_for_generator, gan.generator_loss, reuses=reuses),
        )
        return dataclasses.replace(
            recipe, shared=SharedPass("generator", gan.draw_noise_and_rows, gan.fakes) if reuses else None
        )
