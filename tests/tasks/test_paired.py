"""The steps of `paired` and `upscale`, against their formulas."""

import pytest
import torch
from torch.nn.functional import interpolate

from fastmcl.models.backbone import Backbone
from fastmcl.tasks.damage import Damage
from helpers.engines import assert_same_tensors, tiny_engine, tiny_losses

from .statement import Statement, assert_task_follows, pixels

WEIGHTS = {"generator.terms.l1": 1.7, "generator.terms.feature_matching": 0.6, "generator.terms.perceptual": 2.3}
WEIGHTS |= {"penalty.r1": 0.0, "train.reuse_fakes": False, "model.spectral_norm": False}


def mean_distance(first, second):
    return sum((x - y.detach()).abs().mean() for x, y in zip(first, second, strict=True)) / len(first)


class Paired(Statement):
    def __init__(self, config, networks, step):
        super().__init__(config, networks, step)
        self.heads = [*networks["head"], *networks["heads"]]

    def trains(self):
        return {"discriminator": {"discriminator", "head", "critic", "heads"}, "generator": {"generator"}}

    def pair(self, stored):
        return pixels(stored[..., 3:]), pixels(stored[..., :3])

    def maps(self, images, inputs):
        return [*self.networks["discriminator"](images, inputs), *self.networks["critic"](self.frozen(images))]

    def frozen(self, images):
        return self.networks["features"](images)

    def discriminator(self, noise, stored):
        inputs, real = self.pair(stored)
        maps = self.maps(real, inputs), self.maps(self.networks["generator"](noise, inputs), inputs)
        return sum(self.judging_loss(*each) for each in zip(self.heads, *maps, strict=True))

    def generator(self, noise, stored):
        inputs, real = self.pair(stored)
        fake = self.networks["generator"](noise, inputs)
        maps = self.maps(fake, inputs)
        fooling = sum(self.fooling_loss(*each) for each in zip(self.heads, maps, strict=True)) / len(maps)
        return (
            0.4 * fooling
            + 1.7 * (fake - real).abs().mean()
            + 0.6 * mean_distance(maps, self.maps(real, inputs))
            + 2.3 * mean_distance(self.frozen(fake), self.frozen(real))
        )


class Upscale(Paired):
    def pair(self, stored):
        small = interpolate(stored.permute(0, 3, 1, 2).double(), scale_factor=0.25, mode="bicubic", antialias=True)
        return pixels(small.round().clamp(0, 255).permute(0, 2, 3, 1)), pixels(stored)


@pytest.mark.parametrize(("statement", "preset"), [(Paired, "paired"), (Upscale, "upscale")])
def test_each_phase_has_the_gradient_of_its_formula(statement, preset, monkeypatch):
    for module in (Backbone, Damage):  # They are outside the recipe's networks, which the comparison widens.
        monkeypatch.setattr(module, "forward", lambda self, x, forward=module.forward: forward(self.to(x.dtype), x))
    assert_task_follows(statement, preset, WEIGHTS | {f"{preset}.adversarial": 0.4})


@pytest.mark.parametrize("preset", ["paired", "upscale"])
def test_one_pass_of_the_fakes_gives_the_generator_the_gradient_of_a_second(preset, monkeypatch):
    monkeypatch.setattr("fastmcl.tasks.paired.PairedGan.draw_noise", lambda self, step: [torch.eye(4, 8)])
    states = []
    for reuses in (True, False):
        with tiny_engine(
            {"train.reuse_fakes": reuses, f"{preset}.crop": 1.0, f"{preset}.flip": False}, preset
        ) as engine:
            engine.step()
            engine.step()
            states.append({key: x for key, x in engine.state.snapshot().items() if key.startswith("adam.")})
    assert_same_tensors(*states)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["paired", "upscale"])
def test_the_step_traces_whole(preset, traced_only):
    torch.testing.assert_close(tiny_losses(2, {"engine.compile": True}, preset), tiny_losses(2, {}, preset))
    assert traced_only.count >= 3
