"""Bodies that give several feature maps, and several updates of the discriminator in a step."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import fastmcl
from fastmcl import UserError
from helpers.commands import TINY, blobs
from helpers.engines import assert_same_tensors, tiny_engine

ONE_TERM = {"model.heads": 1, "loss.alpha": 0.0, "loss.beta_d": 0.0, "loss.beta_g": 0.0, "loss.beta_load": 0.0}


class Scales(nn.Module):
    """A map of patches from a frozen layer, a 1-D map along the rows, and the whole image."""

    def __init__(self, channels, side, last=6):
        super().__init__()
        self.frozen, self.patches = nn.Conv2d(channels, 4, 3).requires_grad_(False), nn.Conv2d(4, 5, 3, 2)
        self.rows, self.whole = nn.Conv2d(channels, 3, (1, side)), nn.Linear(channels * side * side, last)

    def forward(self, x):
        return [self.patches(self.frozen(x)).tanh(), self.rows(x)[..., 0].tanh(), self.whole(x.flatten(1)).tanh()]


@fastmcl.register_model("scales")
def build(spec):
    channels, side, _ = spec.shape
    generator = nn.Sequential(nn.Linear(spec.latent, channels * side * side), nn.Tanh(), nn.Unflatten(1, spec.shape))
    return generator, Scales(channels, side, spec.options.get("last", 6))


def test_each_map_has_heads_of_its_own_in_the_loss():
    with tiny_engine(ONE_TERM | {"model.kind": "scales"}) as engine:
        networks, (phase, _) = copy.deepcopy(engine.state.networks), engine.recipe.phases
        noise, stored = drawn = phase.draw(torch.tensor(0))
        engine.backpropagate(phase, drawn)
    body, heads = networks["discriminator"], networks["head"].requires_grad_()
    maps = zip(heads, body(stored.permute(0, 3, 1, 2) / 127.5 - 1), body(networks["generator"](noise)), strict=True)
    sum(softplus(-head(real)).mean() + softplus(head(fake)).mean() for head, real, fake in maps).backward()
    for found, expected in zip(engine.state.networks["head"].parameters(), heads.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad)


def train(steps, changes, **where):
    given = TINY | {"model.kind": "scales", "train.steps": steps, "engine.device": "cpu"} | changes
    return fastmcl.train("mnist", data=blobs(24)[0], settings=given, display=False, **where)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.spectral_norm": True, "penalty.r1": 1.0, "train.discriminator_updates": 2},
        {"train.recipe": "gman", "model.heads": 2},
    ],
    ids=str,
)
def test_several_maps_train_resume_and_leave_what_is_frozen(changes):
    whole, first = train(2, changes, out="whole"), train(1, changes, out="halves").checkpoint.tensors
    assert_same_tensors(train(2, changes, resume="halves").checkpoint.tensors, whole.checkpoint.tensors)
    weights = {
        key: x for key, x in first.items() if key.startswith("network.") and key.endswith(("weight", "original"))
    }
    for key, weight in weights.items():
        assert torch.equal(weight, whole.checkpoint.tensors[key]) == (".frozen." in key), key
    assert whole.evaluate(features="pixels", count=20)["distance"] > 0


def test_a_map_that_is_a_score_is_named():
    with pytest.raises(UserError, match="as its map 2, which looks like its score"):
        train(1, {"model.options.last": 1}, out="run")


@pytest.mark.parametrize("preset", ["mnist-conditional", "mnist-gman", "quick", "translation", "text-to-image"])
def test_each_update_of_the_discriminator_has_a_batch_of_its_own(preset):
    seen = []

    @fastmcl.register_term("note")
    def note(batch):
        seen.append((batch.real, batch.fake))
        return batch.real_features[0].mean()

    changes = {"train.discriminator_updates": 3, "discriminator.terms.note": 1e-3, "train.wrong_labels": 0.0}
    with tiny_engine(changes | {"model.heads": 3}, preset, prepare=False) as engine:
        engine.step()
        counts = {key.split(".")[1]: x.item() for key, x in engine.state.snapshot().items() if key.endswith(".step")}
    assert counts.pop("generator") == 1 and counts.get("head", counts.get("heads")) == 3
    for images in zip(*seen, strict=True):
        assert len({len(x) for x in images}) == 1 and len(torch.cat(images).unique(dim=0)) == 3 * len(images[0])
