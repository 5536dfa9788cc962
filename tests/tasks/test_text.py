import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from helpers.commands import blobs
from helpers.engines import tiny_engine

from .statement import AUGMENTED, Statement, assert_task_follows, kl_from_prior, mode_seeking, pixels

EMBEDDINGS = torch.from_numpy(np.random.default_rng(0).standard_normal((80, 6), np.float32))
"""`tiny_engine`'s. Image i has row 2i, and if i is odd the next row too."""


class StackGan(Statement):
    """Zhang et al., 2018."""

    def trains(self):
        judges = {"discriminators", "heads"}
        return {"discriminator": judges, "r1": judges, "generator": {"generator"}}

    def stages(self, *images):
        """Each stage's body and two heads, with its part of each list of images."""
        heads = self.networks["heads"]
        assert [[len(head.weight) for head in pair] for pair in heads] == [[1, 1], [1, 1], [3, 3]]
        return zip(self.networks["discriminators"], heads, *images, strict=True)

    def reals(self, stored):
        return [interpolate(pixels(stored), size=side, mode="area") for side in (8, 16, 32)]

    def discriminator(self, noise, stored, embeddings):
        generator, loss = self.networks["generator"], 0
        captions, fakes = generator.standardise(embeddings), generator.stages(noise, embeddings)[0]
        others = captions[torch.arange(len(captions)) - 1]
        for body, (unconditional, conditional), real, fake in self.stages(self.reals(stored), fakes):
            r, f = body(self.seen(real)), body(self.seen(fake))
            rejected = torch.cat([body.joint(f, captions), body.joint(r, others)])
            loss += self.judging_loss(unconditional, r, f)
            loss += self.judging_loss(conditional, body.joint(r, captions), rejected)
        return loss

    def r1(self, stored, embeddings):
        captions, loss = self.networks["generator"].standardise(embeddings), 0
        for body, (unconditional, conditional), real in self.stages(self.reals(stored)):
            r = body(self.seen(real.requires_grad_()))
            loss += self.r1_term(unconditional, r, real) + self.r1_term(conditional, body.joint(r, captions), real)
        return loss

    def generator(self, noise, embeddings):
        generator, seeking, half = self.networks["generator"], self.config.penalty.mode_seeking, len(noise) // 2
        if seeking:
            embeddings = embeddings[torch.arange(len(noise)) % half]
        fakes, mean, log_variance = generator.stages(noise, embeddings)
        loss = self.config.text.kl * kl_from_prior(mean, log_variance).mean()
        for body, (unconditional, conditional), fake in self.stages(fakes):
            f = body(self.seen(fake))
            loss += self.fooling_loss(unconditional, f)
            loss += self.fooling_loss(conditional, body.joint(f, generator.standardise(embeddings)))
            if fake is fakes[-1] or self.config.text.mode_seeking_stages == "all":
                loss += seeking * mode_seeking(fake[:half], fake[half:], noise[:half], noise[half:])
        return loss


CASES = {
    "plain": {},
    "mode seeking, augmented": {"penalty.mode_seeking": 0.15} | AUGMENTED,
    "mode seeking at every size": {"penalty.mode_seeking": 0.15, "text.mode_seeking_stages": "all"},
    "hinge with two experts": {"loss.kind": "hinge", "loss.experts": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients(case):
    assert_task_follows(StackGan, "text-to-image", {"text.kl": 1.7} | CASES[case])


def test_the_networks_see_the_sets_captions_standardised():
    with tiny_engine(preset="text-to-image", prepare=False) as engine:
        captions = engine.recipe.networks["generator"].standardise(EMBEDDINGS)
    centred = EMBEDDINGS.double() - EMBEDDINGS.double().mean(0)
    torch.testing.assert_close(captions, (centred / centred.std(correction=0)).float())


def test_an_image_is_drawn_with_each_of_its_own_captions_and_no_other():
    images, pairs = torch.from_numpy(blobs(40, 32, 3)[0]), set()

    def row_of(table, value):
        return (table == value).flatten(1).all(1).nonzero().item()

    with tiny_engine({"train.batch": 40, "train.latent_batch": 40}, "text-to-image", prepare=False) as engine:
        for step in range(16):
            engine.recipe.batches.stage(step)
            _, stored, embeddings = engine.recipe.phases[0].draw(torch.tensor(step))
            pairs |= {(row_of(images, x), row_of(EMBEDDINGS, e)) for x, e in zip(stored, embeddings, strict=True)}
    assert pairs == {(image, 2 * image + extra) for image in range(40) for extra in range(1 + image % 2)}


@pytest.mark.parametrize(("short_code", "length"), [(True, 1), (False, 8**0.5)])
def test_the_length_of_the_code_that_each_stage_gets(short_code, length):
    with tiny_engine({"text.short_code": short_code}, "text-to-image", prepare=False) as engine:
        generator, codes = engine.recipe.networks["generator"], []
    for parameter in generator.moments.parameters():
        parameter.data.zero_()  # The code is then its standard normal noise: here, eight ones.
    for layer in (generator.project, *(stage.code for stage in generator.later)):
        layer.register_forward_pre_hook(lambda _, inputs: codes.append(inputs[0][0, -8:]))
    generator(torch.ones(2, generator.latent), EMBEDDINGS[:2])
    assert [code.norm().item() for code in codes] == pytest.approx([length] * 3)
