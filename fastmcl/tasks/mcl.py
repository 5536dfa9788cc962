"""MCL-GAN: one discriminator body with M heads, with or without classes. With one head it is the ordinary GAN."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastmcl.config.resolve import reuses_fakes
from fastmcl.data.batches import Batches
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import Loader
from fastmcl.engine.recipe import Phase, Recipe, SharedPass, Statistics
from fastmcl.errors import UserError
from fastmcl.models.registry import ModelSpec
from fastmcl.tasks.adversarial import Adversarial, lazy_phase, statistics
from fastmcl.tasks.conditions import ClassCondition, Condition, NoCondition
from fastmcl.tasks.critic import Critic, Maps
from fastmcl.tasks.networks import generator_and_body, head_for, listed_heads
from fastmcl.tasks.own_terms import TermInputs
from fastmcl.tasks.penalties import PathLength, check_pairs, paired, path_lengths
from fastmcl.tasks.task import BatchesOf, Context, Networks, NewHead, Task, register_task


class MclGan(Adversarial):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.judge = self.critic(self.networks["discriminator"], listed_heads(self.networks["head"]))
        self.conditional, self.assign_by_label = context.config.model.conditional, context.config.train.assign_by_label
        self.joint_batch = context.joint_batch and getattr(self.judge.body, "takes_joint_batch", False)
        self.wrong_labels = context.config.train.wrong_labels if self.conditional else 0.0
        self.reuses_fakes = reuses_fakes(context.config)

    def classes(self, count: int, labels: Tensor | None) -> tuple[Tensor, ...]:
        """The networks' further input, if any. Fakes repeat the real batch's classes, to have their frequencies."""
        if labels is None or not self.conditional:
            return ()
        return (labels.repeat(math.ceil(count / len(labels)))[:count],)

    def features(self, real: tuple[Tensor, ...], fake: tuple[Tensor, ...]) -> tuple[Maps, Maps]:
        """Of real and fake inputs that have been through the frozen part. They never share a batch's statistics."""
        if not self.joint_batch:
            return self.judge.learned_features(*real), self.judge.learned_features(*fake)
        sizes = [len(real[0]), len(fake[0])]
        joined = (torch.cat([first.to(second.dtype), second]) for first, second in zip(real, fake, strict=True))
        parts = [features.split(sizes) for features in self.judge.learned_features(*joined, first_samples=sizes[0])]
        return [part[0] for part in parts], [part[1] for part in parts]

    def fakes(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.generator(noise, *self.classes(len(noise), labels))

    def discriminator_loss(
        self, step: Tensor, source: Tensor, real: Tensor, labels: Tensor | None = None
    ) -> tuple[Tensor, Statistics]:
        """`source` is noise, or the fakes themselves when they are reused."""
        balance_scale, lcnn_scale = self.scales(step)
        wrong, shown_labels = min(math.ceil(self.wrong_labels * len(real)), len(real) // 2), labels
        if wrong and labels is not None:  # Classes from the batch keep their frequencies, so no rare one is swamped.
            shown_labels = torch.cat([labels[-wrong:], labels[wrong:]])
        samples = self.real(real)
        real_inputs = self.judge.frozen(samples), *self.classes(len(real), shown_labels)
        fake = source if self.reuses_fakes else self.fakes(source, labels)
        real_maps, fake_maps = self.features(real_inputs, (self.judge.frozen(fake), *self.classes(len(fake), labels)))
        rejected = fake_maps
        if wrong:
            rejected = [torch.cat([fakes, reals[:wrong]]) for reals, fakes in zip(real_maps, fake_maps, strict=True)]
            real_maps = [reals[wrong:] for reals in real_maps]
        output = self.judge.discriminator_loss(
            real_maps,
            rejected,
            balance_scale=balance_scale,
            lcnn_scale=lcnn_scale,
            labels=labels[wrong:] if self.assign_by_label and labels is not None else None,
        )
        shown = statistics(output.maps[0]) | self.adapt_augmentation(self.judge, real_maps, fake_maps)
        if not self.discriminator_terms:
            return output.loss, shown
        (condition,) = self.classes(len(fake), labels) or (None,)
        inputs = TermInputs(step, samples[wrong:], fake, condition, fake_maps, real_maps)
        return self.discriminator_terms.added_to(output.loss, shown, inputs)

    def draw_labels(self, step: Tensor) -> list[Tensor]:
        return self.draw_data(step)[1:] if self.conditional else []

    def draw_noise_and_labels(self, step: Tensor) -> list[Tensor]:
        return self.draw_noise(step) + self.draw_labels(step)

    def draw_for_generator(self, step: Tensor) -> list[Tensor]:
        noise = [] if self.reuses_fakes else self.draw_noise(step)
        return noise + self.draw_labels(step) + self.draw_real_for_terms(step)

    def fooling_loss(
        self, step: Tensor, fake: Tensor, classes: Sequence[Tensor], balance_scale: Tensor, drawn: Sequence[Tensor]
    ) -> tuple[Tensor, Statistics]:
        maps = self.judge.features(fake, *classes)
        output = self.judge.generator_loss(maps, balance_scale=balance_scale)
        if not self.generator_terms:
            return output.loss, statistics(output.maps[0])
        labels, real = drawn[:-1], self.real(drawn[-1])
        condition = classes[0] if classes else None
        inputs = TermInputs(step, real, fake, condition, maps, lambda: self.judge.features(real, *labels))
        return self.generator_terms.added_to(output.loss, statistics(output.maps[0]), inputs)

    def generator_loss(self, step: Tensor, source: Tensor, *drawn: Tensor) -> tuple[Tensor, Statistics]:
        """`drawn` holds the labels and the real batch, where those are needed."""
        balance_scale, lcnn_scale = self.scales(step)
        labels = drawn[0] if self.conditional else None
        classes = [paired(x) if self.mode_seeking else x for x in self.classes(len(source), labels)]
        if self.reuses_fakes:
            return self.fooling_loss(step, source, classes, balance_scale, drawn)
        fake, lcnn, lcnn_statistics = self.generate(lcnn_scale, source, *classes)
        seeking, seeking_statistics = self.seek_modes([fake], source)
        loss, shown = self.fooling_loss(step, fake, classes, balance_scale, drawn)
        return loss + (lcnn + seeking), shown | lcnn_statistics | seeking_statistics

    def r1(self, *drawn: Tensor) -> Tensor:
        real, labels = drawn[0], drawn[1] if len(drawn) > 1 else None
        experts = labels if self.assign_by_label else None
        return self.judge.r1(self.real(real), *self.classes(len(real), labels), experts=experts)

    def path_length(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        half = noise[: max(1, len(noise) // 2)]  # The second derivative's memory would otherwise set the batch.
        lengths = path_lengths(self.generator, half, *self.classes(len(half), labels))
        return self.networks["path_length"](lengths, self.group)


@register_task("mcl")
class MclTask(Task):
    can_reuse_fakes = True

    @property
    def condition(self) -> Condition:
        return ClassCondition() if self.config.model.conditional else NoCondition()

    @property
    def labels_needed_by(self) -> str:
        if self.config.model.conditional:
            return "model.conditional"
        return "train.assign_by_label" if self.config.train.assign_by_label else ""

    def check(self) -> None:
        if self.config.train.assign_by_label and self.config.loss.experts != 1:
            raise UserError("train.assign_by_label needs loss.experts = 1")
        reuses_fakes(self.config)

    def check_pass(self, reals: int, fakes: int) -> None:
        check_pairs(self.config.penalty.mode_seeking, fakes)

    def load(self, reader: Loader, reverse: bool, labels_for: str) -> Dataset:
        dataset = super().load(reader, reverse, labels_for)
        if self.config.model.conditional:
            dataset.conditions = dataset.required_labels(labels_for)
        return dataset

    def batches(self, dataset: Dataset, batches_of: BatchesOf) -> Batches:
        if not self.labels_needed_by:
            return super().batches(dataset, batches_of)
        labels = dataset.required_labels(self.labels_needed_by)
        if self.config.train.assign_by_label and labels.max() >= self.config.model.heads:
            raise UserError(f"train.assign_by_label needs model.heads of at least {labels.max() + 1}, one a class")
        return batches_of([dataset.array, labels], self.config.train.seed)

    def networks(self, spec: ModelSpec, new_head: NewHead) -> Networks:
        generator, body = generator_and_body(self, spec)
        head = head_for(self, body, spec, self.config.model.heads, new_head)
        return {"generator": generator, "discriminator": body, "head": head}

    def recipe(self, context: Context) -> Recipe:
        gan, penalty, regularisers = MclGan(context), context.config.penalty, []
        if penalty.path_length:
            gan.networks["path_length"] = PathLength()
            parts = gan.draw_noise_and_labels, gan.path_length, penalty.path_length, penalty.path_length_every
            regularisers.append(lazy_phase("path_length", ("generator",), *parts))
        reuses = gan.reuses_fakes
        draw = gan.draw_data if reuses else gan.draw_noise_and_data
        recipe = gan.recipe(
            Phase("discriminator", ("discriminator", "head"), draw, gan.discriminator_loss, reuses=reuses),
            Phase("generator", ("generator",), gan.draw_for_generator, gan.generator_loss, reuses=reuses),
            *regularisers,
        )
        shared = SharedPass("generator", gan.draw_noise_and_labels, gan.fakes) if reuses else None
        return dataclasses.replace(recipe, shared=shared)

    def best_heads(self, networks: Networks, samples: Tensor, conditions: Tensor | None) -> Tensor:
        inputs = (samples, conditions) if self.config.model.conditional else (samples,)
        return Critic(networks["discriminator"], listed_heads(networks["head"])).best_heads(*inputs)
