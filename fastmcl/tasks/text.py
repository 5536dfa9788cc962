"""StackGAN++, with M heads on both outputs of the last stage's discriminator."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from fastmcl.config.schema import register_settings
from fastmcl.config.values import Adjustable, NameOrPath, Section, Weight
from fastmcl.data.batches import Batches
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import Loader
from fastmcl.engine.recipe import Phase, Recipe, Statistics
from fastmcl.errors import UserError
from fastmcl.loss.functional import LossOutput
from fastmcl.loss.maps import total
from fastmcl.models.registry import ModelSpec
from fastmcl.tasks.adversarial import Adversarial, statistics
from fastmcl.tasks.conditions import Condition, TextCondition
from fastmcl.tasks.critic import Critic, Maps
from fastmcl.tasks.own_terms import TermInputs
from fastmcl.tasks.penalties import check_pairs, kl_from_standard_normal, paired
from fastmcl.tasks.task import (
    BatchesOf,
    Context,
    Networks,
    NewHead,
    Task,
    check_one_fake_per_real,
    register_task,
)


@register_settings("text")
class TextSettings(Section):
    encoder: NameOrPath = "sentence-transformers/all-MiniLM-L6-v2"
    """A sentence-transformers model on the hub, or its folder."""
    kl: Adjustable[Weight] = 2.0
    """Weight of conditioning augmentation's KL term, a mean over the code's dimensions."""
    short_code: bool = False
    """Scale the caption's code to a length of about 1. At its own size it [drowns the
    noise](conditional.md#variety-for-one-condition)."""
    mode_seeking_stages: Literal["all", "last"] = "all"
    """The sizes whose images get `penalty.mode_seeking`. MSGAN's code gives it to the last alone."""


def _both_outputs(body: Any, images: Tensor, captions: Tensor | None = None) -> Maps:
    """The features of the unconditional output and, given captions, of the conditional one."""
    features = body(images)
    return [features] if captions is None else [features, body.joint(features, captions)]


class TextToImage(Adversarial):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.bodies = self.networks["discriminators"]
        stages = zip(self.bodies, self.networks["heads"], strict=True)
        self.critics = [self.critic(partial(_both_outputs, body), heads) for body, heads in stages]
        assert context.dataset.conditions is not None
        embeddings = torch.from_numpy(context.dataset.conditions)
        self.generator.fit_captions(embeddings)
        self.embeddings, self.kl_weight = embeddings.to(context.device), context.config.text.kl
        self.first_seeking_stage = 0 if context.config.text.mode_seeking_stages == "all" else -1

    def draw_data(self, step: Tensor) -> list[Tensor]:
        """The images, and one of each one's captions."""
        images, spans = super().draw_data(step)
        choice = torch.randint(2**31, (len(spans),), device=spans.device) % spans[:, 1]
        return [images, self.embeddings.index_select(0, spans[:, 0] + choice)]

    def draw_noise_and_captions(self, step: Tensor) -> list[Tensor]:
        return self.draw_noise(step) + self.draw_data(step)[1:] + self.draw_real_for_terms(step)

    def sizes(self, images: Tensor) -> list[Tensor]:
        return [avg_pool2d(images, 4), avg_pool2d(images, 2), images]

    def discriminator_loss(
        self, step: Tensor, noise: Tensor, real: Tensor, embeddings: Tensor
    ) -> tuple[Tensor, Statistics]:
        scales = dict(zip(("balance_scale", "lcnn_scale"), self.scales(step), strict=True))
        reals, fakes = self.sizes(self.real(real)), self.generator.stages(noise, embeddings)[0]
        captions = self.generator.standardise(embeddings)
        outputs: list[LossOutput] = []
        for body, critic, *images in zip(self.bodies, self.critics, reals, fakes, strict=True):
            real_maps, fake_maps = (critic.features(x) for x in images)
            # A real image with its neighbour's caption counts as a fake.
            features = torch.cat([*real_maps, *fake_maps, *real_maps])
            joint = body.joint(features, torch.cat([captions, captions, captions.roll(1, 0)]))
            stage = critic.discriminator_loss(
                [*real_maps, joint[: len(real)]], [*fake_maps, joint[len(real) :]], **scales
            )
            outputs += reversed(stage.maps)
        shown = statistics(outputs[-1]) | {"conditional": outputs[-2].loss}
        shown |= self.adapt_augmentation(critic, real_maps, fake_maps)
        inputs = TermInputs(step, reals[-1], fakes[-1], embeddings, fake_maps, real_maps)
        return self.discriminator_terms.added_to(total(outputs), shown, inputs)

    def generator_loss(
        self, step: Tensor, noise: Tensor, embeddings: Tensor, stored: Tensor | None = None
    ) -> tuple[Tensor, Statistics]:
        balance_scale = self.scales(step)[0]
        embeddings = paired(embeddings) if self.mode_seeking else embeddings
        fakes, mean, log_variance = self.generator.stages(noise, embeddings)
        captions = self.generator.standardise(embeddings)
        outputs: list[LossOutput] = []
        for critic, fake in zip(self.critics, fakes, strict=True):
            maps = critic.features(fake, captions)
            outputs += reversed(critic.generator_loss(maps, balance_scale=balance_scale).maps)
        kl = kl_from_standard_normal(mean, log_variance).mean()
        seeking, seeking_statistics = self.seek_modes(fakes[self.first_seeking_stage :], noise)
        shown = statistics(outputs[-1]) | {"conditional": outputs[-2].loss, "kl": kl} | seeking_statistics
        loss = total(outputs) + self.kl_weight * kl + seeking
        if stored is None:
            return loss, shown
        real = self.real(stored)
        inputs = TermInputs(step, real, fakes[-1], embeddings, maps[:1], lambda: self.critics[-1].features(real))
        return self.generator_terms.added_to(loss, shown, inputs)

    def r1(self, *drawn: Tensor) -> Tensor:
        real, captions = self.real(drawn[0]), self.generator.standardise(drawn[1])
        return total([critic.r1(x, captions) for critic, x in zip(self.critics, self.sizes(real), strict=True)])


@register_task("text")
class TextTask(Task):
    needs_own_model = True

    @property
    def condition(self) -> Condition:
        return TextCondition()

    @property
    def unweighted_terms(self) -> set[str]:
        return super().unweighted_terms | (set() if self.config.text.kl else {"generator.kl"})

    def check(self) -> None:
        check_one_fake_per_real(self)

    def check_pass(self, reals: int, fakes: int) -> None:
        check_pairs(self.config.penalty.mode_seeking, fakes)
        if reals < 2:
            raise UserError("mismatched captions need a train.batch of at least 2 for one pass")

    def load(self, reader: Loader, reverse: bool, labels_for: str) -> Dataset:
        return reader.load(captions=True)

    def batches(self, dataset: Dataset, batches_of: BatchesOf) -> Batches:
        return batches_of([dataset.array, dataset.columns["captions"]], self.config.train.seed)

    def networks(self, spec: ModelSpec, new_head: NewHead) -> Networks:
        built: Any = self.family.build(spec)
        generator, bodies = built
        counts = zip(bodies, (1, 1, self.config.model.heads), strict=True)
        heads = (nn.ModuleList(new_head(body.feature_count, count) for _ in range(2)) for body, count in counts)
        return {"generator": generator, "discriminators": bodies, "heads": nn.ModuleList(heads)}

    def recipe(self, context: Context) -> Recipe:
        gan = TextToImage(context)
        return gan.recipe(
            Phase("discriminator", ("discriminators", "heads"), gan.draw_noise_and_data, gan.discriminator_loss),
            Phase("generator", ("generator",), gan.draw_noise_and_captions, gan.generator_loss),
        )

    def best_heads(self, networks: Networks, samples: Tensor, conditions: Tensor | None) -> Tensor:
        return Critic(networks["discriminators"][-1], networks["heads"][-1]).best_heads(samples)
