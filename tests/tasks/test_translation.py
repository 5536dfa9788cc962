import pytest
import torch
from torch.nn.functional import softplus

from fastmcl.tasks.crops import RandomCrops
from fastmcl.tasks.task import task_for
from fastmcl.tasks.translation import TranslationSettings
from helpers.engines import tiny_config, tiny_engine

from .statement import AUGMENTED, Statement, assert_task_follows, kl_from_prior, mode_seeking, pixels, undecided

A, B = 0, 1
"""The data's domain and the target's."""


def l1(first, second):
    return (first - second).abs().mean()


class Drit(Statement):
    """Lee et al., 2018. In a name, `a` and `b` say which domain a picture or a code is in."""

    def trains(self):
        judges = {"discriminators", "heads"}
        alone = {f"content_{n}": {"content_discriminator"} for n in range(1, self.config.translation.content_updates)}
        return alone | {"discriminator": judges | {"content_discriminator"}, "r1": judges, "generator": {"generator"}}

    def content_1(self, stored_a, stored_b):
        content, says_b = self.networks["generator"].content, self.networks["content_discriminator"]
        content_a, content_b = content(A, pixels(stored_a)), content(B, pixels(stored_b))
        return softplus(says_b(content_a)).mean() + softplus(-says_b(content_b)).mean()

    content_2 = content_1

    def judges(self, domain, swapped=None, *random):
        """The number of each of a domain's discriminators, with the fakes that it sees."""
        if self.config.translation.second_discriminators:
            return {domain: [swapped], 2 + domain: random}.items()
        return {domain: [swapped, *random]}.items()

    def encode(self, a, b):
        """The two contents, and then the two attributes."""
        generator = self.networks["generator"]
        codes = [generator.content(A, a), generator.content(B, b)]
        for mean, log_variance in (generator.attribute(A, a), generator.attribute(B, b)):
            codes.append(mean + log_variance.exp().sqrt() * torch.randn(mean.shape))
        return codes

    def outputs(self, judge, *batches):
        """Each scale's head, with its features."""
        features = self.networks["discriminators"][judge](self.seen(torch.cat(batches)))
        return zip(self.networks["heads"][judge], features, strict=True)

    def discriminator(self, noise, stored_a, stored_b):
        decode, says_b = self.networks["generator"].decode, self.networks["content_discriminator"]
        a, b = pixels(stored_a), pixels(stored_b)
        content_a, content_b, attribute_a, attribute_b = self.encode(a, b)
        loss = softplus(says_b(content_a)).mean() + softplus(-says_b(content_b)).mean()
        for domain, real, content, attribute in ((A, a, content_b, attribute_a), (B, b, content_a, attribute_b)):
            for judge, fakes in self.judges(domain, decode(domain, content, attribute), decode(domain, content, noise)):
                for (head, r), (_, f) in zip(self.outputs(judge, real), self.outputs(judge, *fakes), strict=True):
                    loss += self.judging_loss(head, r, f)
        return loss

    def r1(self, stored_a, stored_b):
        reals = {A: pixels(stored_a).requires_grad_(), B: pixels(stored_b).requires_grad_()}
        seen = [(judge, x) for domain, x in reals.items() for judge, _ in self.judges(domain)]
        return sum(self.r1_term(*output, x) for judge, x in seen for output in self.outputs(judge, x))

    def generator(self, noise, stored_a, stored_b):
        generator, says_b = self.networks["generator"], self.networks["content_discriminator"]
        decode, weights, seeking = generator.decode, self.config.translation, self.config.penalty.mode_seeking
        a, b = pixels(stored_a), pixels(stored_b)
        content_a, content_b, attribute_a, attribute_b = self.encode(a, b)
        noises = [noise, torch.randn(noise.shape)] if seeking else [noise]
        swapped_a, swapped_b = decode(A, content_b, attribute_a), decode(B, content_a, attribute_b)

        # The swapped picture in domain B holds a's content, and the one in domain A holds a's attribute.
        content_of_b, content_of_a, attribute_of_a, attribute_of_b = self.encode(swapped_a, swapped_b)
        cycle = l1(decode(A, content_of_a, attribute_of_a), a) + l1(decode(B, content_of_b, attribute_of_b), b)
        reconstruction = l1(decode(A, content_a, attribute_a), a) + l1(decode(B, content_b, attribute_b), b)
        confusion = undecided(says_b(content_a)).mean() + undecided(says_b(content_b)).mean()
        kl = (kl_from_prior(*generator.attribute(A, a)) + kl_from_prior(*generator.attribute(B, b))).sum() / len(a)
        loss = weights.cycle * cycle + weights.reconstruction * reconstruction
        loss += weights.content * confusion + weights.kl * kl
        loss += weights.content_l2 * ((content_a**2).mean() + (content_b**2).mean())

        for domain, content, swapped in ((A, content_b, swapped_a), (B, content_a, swapped_b)):
            random = [decode(domain, content, z) for z in noises]
            for judge, fakes in self.judges(domain, swapped, *random):
                loss += sum(self.fooling_loss(*output) for output in self.outputs(judge, *fakes))
            loss += weights.latent * l1(generator.attribute(domain, torch.cat(random))[0], torch.cat(noises))
            if seeking:
                loss += seeking * mode_seeking(*random, *noises)
        return loss


SETTINGS = {
    "train.batch": 2,
    "train.latent_batch": 2,
    "translation.content": 1.3,
    "translation.cycle": 7.0,
    "translation.reconstruction": 11.0,
    "translation.latent": 3.0,
    "translation.kl": 0.4,
    "translation.content_l2": 0.17,
}
DEFAULTS = {f"translation.{name}": value for name, value in TranslationSettings()}
AS_FIRST_RELEASED = {key: value for key, value in DEFAULTS.items() if key not in SETTINGS} | {
    "translation.content_l2": 0.0
}
CASES = {
    "plain": {},
    "mode seeking, augmented": {"penalty.mode_seeking": 0.15} | AUGMENTED,
    "lsgan with two experts": AS_FIRST_RELEASED | {"loss.kind": "lsgan", "loss.experts": 2},
    "one pair, mode seeking, augmented": AS_FIRST_RELEASED | {"penalty.mode_seeking": 0.15} | AUGMENTED,
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients(case):
    assert_task_follows(Drit, "translation", SETTINGS | CASES[case])


def test_each_phase_draws_the_data_and_then_the_target():
    with tiny_engine(preset="translation", prepare=False) as engine:
        engine.recipe.batches.stage(0)
        for phase in engine.recipe.phases:
            *_, data, target = phase.draw(torch.tensor(0))
            assert data.shape == target.shape == (4, 28, 28, 3)
            assert pixels(data).mean() > 0 > pixels(target).mean()  # The data are the dark target's negatives.


@pytest.mark.parametrize("flip", [False, True])
def test_crops_are_every_window_of_their_own_picture_and_nothing_else(flip):
    pictures = torch.arange(200, dtype=torch.uint8).view(2, 5, 5, 4)
    crops = RandomCrops((5, 5), (4, 4), flip, torch.device("cpu"))(pictures.repeat(100, 1, 1, 1))
    for number, picture in enumerate(pictures):
        windows = [picture[top : top + 4, left : left + 4] for top in (0, 1) for left in (0, 1)]
        windows += [window.flip(1) for window in windows] if flip else []
        assert torch.equal(crops[number::2].unique(dim=0), torch.stack(windows).unique(dim=0))


def test_the_defaults_draw_whole_pictures_and_no_random_number():
    with tiny_engine(DEFAULTS, "translation", prepare=False) as engine:
        engine.recipe.batches.stage(0)
        _, *drawn = engine.recipe.phases[0].draw(torch.tensor(0))
        assert all(ours is staged for ours, staged in zip(drawn, engine.recipe.batches.draw(None), strict=True))
        assert len(set(engine.recipe.optimizers.values())) == 1 and len(engine.recipe.networks["heads"]) == 2


def test_the_preset_optimises_as_drits_published_code_does():
    with tiny_engine(preset="paper-translation", prepare=False) as engine:
        optimizers = engine.recipe.optimizers
        engine.step()
        steps = {key.split(".")[1]: int(x) for key, x in engine.state.snapshot().items() if key.endswith(".step")}
    assert steps == {"generator": 1, "discriminators": 1, "heads": 1, "content_discriminator": 3}
    for name, adam in optimizers.items():
        lr, clip_norm = (1e-4 / 2.5, 5) if name == "content_discriminator" else (1e-4, 0)
        assert adam[:4] == (pytest.approx(lr), (0.5, 0.999), 1e-4, clip_norm)
        assert adam.schedule(torch.tensor([0, 10, 15, 20])).tolist() == [1, 1, 0.5, 0]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_samples_expert_is_a_head_of_the_discriminator_of_random_translations(reverse):
    with tiny_engine(preset="translation", prepare=False) as engine:
        networks = engine.recipe.networks
    networks["generator"].reverse = reverse
    for judge, heads in enumerate(networks["heads"]):
        heads[0].bias.data[[0, 0, 1, 2][judge]] = 100
    found = task_for(tiny_config(preset="translation")).best_heads(networks, torch.randn(2, 3, 32, 32), None)
    assert found.tolist() == [1 if reverse else 2] * 2
