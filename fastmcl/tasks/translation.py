"""DRIT, with M heads on every scale of both domains' patch discriminators."""

from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from fastmcl.config.schema import register_settings
from fastmcl.config.values import Adjustable, Positive, Section, Weight
from fastmcl.data.batches import Batches, UnpairedBatches
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import Loader
from fastmcl.engine.recipe import Phase, Recipe, Statistics
from fastmcl.loss.functional import LossOutput
from fastmcl.loss.maps import total
from fastmcl.loss.reference import fake_loss, real_loss, soft_loss
from fastmcl.models.drit import CONTENT_STRIDE, ContentDiscriminator
from fastmcl.models.registry import ModelSpec
from fastmcl.tasks.adversarial import Adversarial, statistics
from fastmcl.tasks.conditions import Condition, ImageCondition
from fastmcl.tasks.critic import Critic, Maps
from fastmcl.tasks.crops import RandomCrops
from fastmcl.tasks.own_terms import TermInputs
from fastmcl.tasks.penalties import kl_from_standard_normal
from fastmcl.tasks.task import (
    BatchesOf,
    Context,
    Networks,
    NewHead,
    Task,
    check_one_fake_per_real,
    register_task,
)

DOMAINS = (0, 1)
TERMS = {"reconstruction", "latent", "content", "cycle", "kl", "content_l2"}


@register_settings("translation")
class TranslationSettings(Section):
    """DRIT's terms and its training. The preset `translation` has the published values."""

    content: Adjustable[Weight] = 1.0
    """Weight of the encoders' term against the content discriminator."""
    cycle: Adjustable[Weight] = 10.0
    """Weight of the cross-cycle L1."""
    reconstruction: Adjustable[Weight] = 10.0
    """Weight of the self-reconstruction L1."""
    latent: Adjustable[Weight] = 10.0
    """Weight of latent regression."""
    kl: Adjustable[Weight] = 0.01
    """Weight of the attributes' KL term."""
    content_l2: Adjustable[Weight] = 0.0
    """Weight of the content codes' mean square."""
    content_lr: Adjustable[Positive] = 1.0
    """The content discriminator's learning rate, as a multiple of the other discriminators'."""
    content_updates: Annotated[int, Field(ge=1, le=8)] = 1
    """How many times the content discriminator is updated in a step."""
    content_clip_norm: Weight = 0.0
    """The largest norm of the content discriminator's gradient; 0 leaves it to `discriminator.clip_norm`."""
    second_discriminators: bool = False
    """Give each domain a second discriminator, for the translations with a random attribute."""
    crop: Annotated[float, Field(ge=0.5, le=1)] = 1.0
    """Train on random crops with this fraction of the side, rounded to 4 px. Samples have the whole size."""
    flip: bool = False
    """Mirror each training image with probability ½."""


class Translation(Adversarial):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.critics = [*map(self.critic, self.networks["discriminators"], self.networks["heads"])]
        self.content_discriminator = self.networks["content_discriminator"]
        settings, side = context.config.translation, context.shapes.sample[-1]
        self.weights = settings.model_dump(include=TERMS)
        crop = CONTENT_STRIDE * round(settings.crop * side / CONTENT_STRIDE)
        is_cropped = settings.flip or crop < side
        self.crops = RandomCrops([side] * 2, [crop] * 2, settings.flip, context.device) if is_cropped else None

    def draw_data(self, step: Tensor) -> list[Tensor]:
        stored = super().draw_data(step)
        return stored if self.crops is None else [self.crops(images) for images in stored]

    def judged(self, domain: int, fakes: Tensor, swapped: int) -> list[tuple[Critic, Tensor]]:
        """A domain's critics, with the fakes that each judges. The swapped ones come first."""
        if len(self.critics) == len(DOMAINS):
            return [(self.critics[domain], fakes)]
        return [(self.critics[domain], fakes[:swapped]), (self.critics[len(DOMAINS) + domain], fakes[swapped:])]

    def shown(self, outputs: list[LossOutput]) -> Statistics:
        """The log follows the finest scale of the last critic, which judges the target's random translations."""
        return statistics(outputs[-len(self.critics[-1].heads)])

    def term_inputs(self, step: Tensor, reals: list[Tensor], fakes: Tensor, maps: Maps, real_maps: Any) -> TermInputs:
        """Of the data's translations with a random attribute, which are the last that the last critic judged."""
        count = len(reals[0])
        return TermInputs(step, reals[1], fakes[-count:], reals[0], [x[-count:] for x in maps], real_maps)

    def encode(self, images: list[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each domain's contents and sampled attributes, and the attributes' KL term."""
        contents = [self.generator.content(domain, images[domain]) for domain in DOMAINS]
        moments = [self.generator.attribute(domain, images[domain]) for domain in DOMAINS]
        attributes = [mean + (log_variance / 2).exp() * torch.randn_like(mean) for mean, log_variance in moments]
        kl = torch.stack([kl_from_standard_normal(*pair).sum(1).mean() for pair in moments]).sum()
        return contents, attributes, kl

    def content_term(self, contents: list[Tensor]) -> Tensor:
        first, second = (self.content_discriminator(content) for content in contents)
        return fake_loss(first, "bce").mean() + real_loss(second, "bce").mean()

    def content_loss(self, step: Tensor, *stored: Tensor) -> tuple[Tensor, Statistics]:
        """For the content discriminator's updates beside the one that it has with the other discriminators."""
        return self.content_term([self.generator.content(d, self.real(stored[d])) for d in DOMAINS]), {}

    def discriminator_loss(self, step: Tensor, noise: Tensor, *stored: Tensor) -> tuple[Tensor, Statistics]:
        balance_scale, lcnn_scale = self.scales(step)
        reals = [self.real(images) for images in stored]
        contents, attributes, _ = self.encode(reals)
        outputs: list[LossOutput] = []
        for domain in DOMAINS:
            fakes = self.generator.decode(
                domain, contents[1 - domain].repeat(2, 1, 1, 1), torch.cat([attributes[domain], noise])
            )
            for critic, judged in self.judged(domain, fakes, len(noise)):
                maps = critic.features(reals[domain]), critic.features(judged)
                outputs += critic.discriminator_loss(*maps, balance_scale=balance_scale, lcnn_scale=lcnn_scale).maps
        content = self.content_term(contents)
        shown = self.shown(outputs) | self.adapt_augmentation(critic, *maps)
        inputs = self.term_inputs(step, reals, judged, maps[1], maps[0])
        return self.discriminator_terms.added_to(total(outputs) + content, shown | {"content": content}, inputs)

    def generator_loss(self, step: Tensor, noise: Tensor, *stored: Tensor) -> tuple[Tensor, Statistics]:
        balance_scale, count = self.scales(step)[0], len(noise)
        reals = [self.real(images) for images in stored]
        contents, attributes, kl = self.encode(reals)
        # Mode seeking compares two random translations of each image.
        noise = torch.cat([noise, torch.randn_like(noise)]) if self.mode_seeking else noise
        outputs: list[LossOutput] = []
        terms: dict[str, list[Tensor]] = {"reconstruction": [], "latent": [], "content": [], "cycle": [], "kl": [kl]}
        if self.weights["content_l2"]:
            terms["content_l2"] = [content.float().square().mean() for content in contents]
        swapped, random = [], []
        for domain in DOMAINS:
            # One pass decodes the image itself, then the other domain's content with its attribute and with noise.
            content = torch.cat([contents[domain], *[contents[1 - domain]] * (1 + len(noise) // count)])
            made = self.generator.decode(domain, content, torch.cat([attributes[domain], attributes[domain], noise]))
            swapped.append(made[count : 2 * count])
            random.append(made[2 * count :])
            for critic, judged in self.judged(domain, made[count:], count):
                maps = critic.features(judged)
                outputs += critic.generator_loss(maps, balance_scale=balance_scale).maps
            terms["reconstruction"].append(l1_loss(made[:count].float(), reals[domain]))
            terms["latent"].append(l1_loss(self.generator.attribute(domain, random[domain])[0], noise))
            terms["content"].append(soft_loss(self.content_discriminator(contents[domain]), "bce").mean())

        # The cross cycle: swapping the attributes a second time must give the images back.
        contents, attributes, _ = self.encode(swapped)
        for domain in DOMAINS:
            returned = self.generator.decode(domain, contents[1 - domain], attributes[domain])
            terms["cycle"].append(l1_loss(returned.float(), reals[domain]))

        sums = {name: torch.stack(values).sum() for name, values in terms.items()}
        seeking, seeking_statistics = self.seek_modes(random, noise)
        loss = total(outputs) + sum(self.weights[name] * value for name, value in sums.items()) + seeking
        inputs = self.term_inputs(step, reals, judged, maps, lambda: self.critics[-1].features(reals[1]))
        return self.generator_terms.added_to(loss, self.shown(outputs) | sums | seeking_statistics, inputs)

    def r1(self, *drawn: Tensor) -> Tensor:
        return total([critic.r1(self.real(drawn[index % len(DOMAINS)])) for index, critic in enumerate(self.critics)])


@register_task("translation")
class TranslationTask(Task):
    needs_own_model = True

    @property
    def condition(self) -> Condition:
        return ImageCondition()

    @property
    def unweighted_terms(self) -> set[str]:
        weights = self.config.translation.model_dump(include=TERMS)
        return super().unweighted_terms | {f"generator.{name}" for name, weight in weights.items() if not weight}

    def check(self) -> None:
        check_one_fake_per_real(self)

    def real_set_setting(self, reverse: bool) -> str:
        return "data.path" if reverse else "data.target"

    def load(self, reader: Loader, reverse: bool, labels_for: str) -> Dataset:
        data, target = reader.images(""), reader.load(self.config.data.target)
        given, dataset = (target, data) if reverse else (data, target)
        dataset.conditions, dataset.unpaired = given.array, given
        dataset.report = given.report + dataset.report
        return dataset

    def batches(self, dataset: Dataset, batches_of: BatchesOf) -> Batches:
        assert dataset.conditions is not None
        seed = self.config.train.seed
        # Another seed, or two sets of one size would always meet in the same pairs.
        return UnpairedBatches([batches_of([dataset.conditions], seed + 2**63), batches_of([dataset.array], seed)])

    def networks(self, spec: ModelSpec, new_head: NewHead) -> Networks:
        built: Any = self.family.build(spec)
        generator, bodies = built
        count = self.config.model.heads
        heads = (nn.ModuleList(new_head(body.feature_count, count) for _ in body.scales) for body in bodies)
        return {
            "generator": generator,
            "discriminators": bodies,
            "heads": nn.ModuleList(heads),
            "content_discriminator": ContentDiscriminator(generator.content_channels),
        }

    def recipe(self, context: Context) -> Recipe:
        gan, settings = Translation(context), self.config.translation
        image_side = ("discriminators", "heads")
        recipe = gan.recipe(
            Phase(
                "discriminator", (*image_side, "content_discriminator"), gan.draw_noise_and_data, gan.discriminator_loss
            ),
            Phase("generator", ("generator",), gan.draw_noise_and_data, gan.generator_loss),
            r1_updates=image_side,
        )
        adam = recipe.optimizers["content_discriminator"]
        adam = adam._replace(lr=settings.content_lr * adam.lr, clip_norm=settings.content_clip_norm or adam.clip_norm)
        alone = [
            Phase(f"content_{number}", ("content_discriminator",), gan.draw_data, gan.content_loss)
            for number in range(1, settings.content_updates)
        ]
        return replace(
            recipe, phases=alone + recipe.phases, optimizers=recipe.optimizers | {"content_discriminator": adam}
        )

    def best_heads(self, networks: Networks, samples: Tensor, conditions: Tensor | None) -> Tensor:
        number = -2 if networks["generator"].reverse else -1  # The last pair judges the random translations.
        return Critic(networks["discriminators"][number], networks["heads"][number]).best_heads(samples)

    def reverse(self, generator: Any) -> None:
        generator.reverse = True
