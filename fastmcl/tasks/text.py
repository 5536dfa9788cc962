"""StackGAN++, with M heads on both outputs of the last stage's discriminator."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from fastmcl.data.batches import Batches
from fastmcl.data.load import Samples
from fastmcl.data.real_set import SetReader
from fastmcl.engine.recipe import Phase, Recipe, Statistics
from fastmcl.errors import UserError
from fastmcl.models.registry import ModelSpec
from fastmcl.tasks.adversarial import Adversarial, statistics, total
from fastmcl.tasks.networks import commonest_expert
from fastmcl.tasks.penalties import check_pairs, kl_from_standard_normal, paired, r1_penalty
from fastmcl.tasks.task import (
    BatchesOf,
    Condition,
    Context,
    Networks,
    NewHead,
    Task,
    check_one_fake_per_real,
    register_task,
)


class TextToImage(Adversarial):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Each stage has a body, an unconditional head and a conditional one.
        self.bodies, self.heads = self.networks["discriminators"], self.networks["heads"]
        assert context.samples.conditions is not None
        embeddings = torch.from_numpy(context.samples.conditions)
        self.generator.fit_captions(embeddings)
        self.embeddings, self.kl_weight = embeddings.to(context.device), context.config.text.kl
        self.first_seeking_stage = 0 if context.config.text.mode_seeking_stages == "all" else -1

    def draw_data(self, step: Tensor) -> list[Tensor]:
        """The images, and one of each one's captions."""
        images, spans = super().draw_data(step)
        choice = torch.randint(2**31, (len(spans),), device=spans.device) % spans[:, 1]
        return [images, self.embeddings.index_select(0, spans[:, 0] + choice)]

    def draw_noise_and_captions(self, step: Tensor) -> list[Tensor]:
        return self.draw_noise(step) + self.draw_data(step)[1:]

    def sizes(self, images: Tensor) -> list[Tensor]:
        return [avg_pool2d(images, 4), avg_pool2d(images, 2), images]

    def discriminator_loss(
        self, step: Tensor, noise: Tensor, real: Tensor, embeddings: Tensor
    ) -> tuple[Tensor, Statistics]:
        scales = dict(zip(("balance_scale", "lcnn_scale"), self.scales(step), strict=True))
        reals, fakes = self.sizes(self.real(real)), self.generator.stages(noise, embeddings)[0]
        captions = self.generator.standardise(embeddings)
        outputs = []
        for body, (unconditional, conditional), *images in zip(self.bodies, self.heads, reals, fakes, strict=True):
            real_features, fake_features = (body(self.seen(x)) for x in images)
            # A real image with its neighbour's caption counts as a fake.
            features = torch.cat([real_features, fake_features, real_features])
            joint = body.joint(features, torch.cat([captions, captions, captions.roll(1, 0)]))
            outputs.append(conditional.discriminator_loss(joint[: len(real)], joint[len(real) :], **scales))
            outputs.append(unconditional.discriminator_loss(real_features, fake_features, **scales))
        shown = statistics(outputs[-1]) | {"conditional": outputs[-2].loss}
        return total(outputs), shown | self.adapt_augmentation(unconditional, real_features, fake_features)

    def generator_loss(self, step: Tensor, noise: Tensor, embeddings: Tensor) -> tuple[Tensor, Statistics]:
        balance_scale = self.scales(step)[0]
        embeddings = paired(embeddings) if self.mode_seeking else embeddings
        fakes, mean, log_variance = self.generator.stages(noise, embeddings)
        captions = self.generator.standardise(embeddings)
        outputs = []
        for body, (unconditional, conditional), fake in zip(self.bodies, self.heads, fakes, strict=True):
            features = body(self.seen(fake))
            outputs.append(conditional.generator_loss(body.joint(features, captions), balance_scale=balance_scale))
            outputs.append(unconditional.generator_loss(features, balance_scale=balance_scale))
        kl = kl_from_standard_normal(mean, log_variance).mean()
        seeking, seeking_statistics = self.seek_modes(fakes[self.first_seeking_stage :], noise)
        shown = statistics(outputs[-1]) | {"conditional": outputs[-2].loss, "kl": kl} | seeking_statistics
        return total(outputs) + self.kl_weight * kl + seeking, shown

    def r1(self, *drawn: Tensor) -> Tensor:
        real, captions = self.real(drawn[0]), self.generator.standardise(drawn[1])

        def penalty(stage: int, images: Tensor) -> Tensor:
            body, (unconditional, conditional) = self.bodies[stage], self.heads[stage]

            def scores(images: Tensor) -> list[Tensor]:
                features = body(self.seen(images))
                return [unconditional.score(features), conditional.score(body.joint(features, captions))]

            return r1_penalty(scores, images)

        return torch.stack([penalty(stage, images) for stage, images in enumerate(self.sizes(real))]).sum()


@register_task("text")
class TextTask(Task):
    needs_own_model = True

    @property
    def condition(self) -> Condition:
        return "text"

    @property
    def unweighted_terms(self) -> set[str]:
        return super().unweighted_terms | (set() if self.config.text.kl else {"generator.kl"})

    def check(self) -> None:
        check_one_fake_per_real(self)

    def check_pass(self, reals: int, fakes: int) -> None:
        check_pairs(self.config.penalty.mode_seeking, fakes)
        if reals < 2:
            raise UserError("mismatched captions need a train.batch of at least 2 for one pass")

    def load(self, reader: SetReader, reverse: bool, labels_for: str) -> Samples:
        return reader.captioned_images()

    def batches(self, samples: Samples, batches_of: BatchesOf) -> Batches:
        assert samples.caption_spans is not None
        return batches_of([samples.array, samples.caption_spans], self.config.train.seed)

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
        return commonest_expert(networks["heads"][-1][0], networks["discriminators"][-1](samples))
