"""The step of `quick`, against its formulas."""

import copy

import pytest
import torch
from torch.nn.functional import avg_pool2d, relu

from fastmcl.models.backbone import Backbone
from helpers.engines import assert_same_tensors, tiny_config, tiny_engine, tiny_losses

STILL = {"augment.probability": 0.0, "loss.own": 0.7}


def standardised(networks, images):
    (x,), features = Backbone(tiny_config(preset="quick").critic.backbone, (16, 16))(images), networks["features"]
    return (x - features.channel_means[:, None, None]) * features.channel_gains[:, None, None]


def logits(networks, images):
    maps = networks["critic"]([standardised(networks, images)])
    return [head(x).reshape(len(x), head.heads, -1) for head, x in zip(networks["heads"], maps, strict=True)]


def code_term(networks, noise, heads, fakes):
    generator, features = networks["generator"], networks["features"]
    asked = generator.means[heads] + (generator.roots[heads] @ noise[:, :4, None])[..., 0]
    described = torch.cat([standardised(networks, fakes).mean((2, 3)), 3 * avg_pool2d(fakes, 4).flatten(1)], 1)
    return ((described - features.centre) @ features.basis - asked).square().mean()


@pytest.mark.parametrize("name", ["discriminator", "generator"])
def test_each_phase_has_the_gradient_of_its_formula(name):
    with tiny_engine(STILL | {"train.reuse_fakes": False}, "quick") as engine:
        engine.step()
        phase = next(phase for phase in engine.recipe.phases if phase.name == name)
        networks = copy.deepcopy(torch.nn.ModuleDict(engine.state.networks)).requires_grad_()
        noise, *stored, rows = drawn = phase.draw(torch.tensor(1))
        engine.backpropagate(phase, drawn)
    heads, every = networks["assignment"](rows), torch.arange(len(rows))
    fakes = networks["generator"](noise, heads)
    if name == "generator":
        loss = sum(-x[every, heads].mean() for x in logits(networks, fakes)) + 6 * code_term(
            networks, noise, heads, fakes
        )
    else:
        both = logits(networks, torch.cat([stored[0].permute(0, 3, 1, 2) / 127.5 - 1, fakes.detach()]))
        loss = sum(
            relu(1 - real[every, heads]).mean()
            + 0.7 * relu(1 + fake[every, heads]).mean()
            + 0.3 * relu(1 + fake).mean()
            for real, fake in (x.chunk(2) for x in both)
        )
    loss.backward()
    for network in phase.updates:
        found = engine.state.networks[network].parameters()
        for ours, expected in zip(found, networks[network].parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-3, atol=1e-5)


def test_one_pass_of_the_fakes_gives_the_generator_the_gradient_of_a_second(monkeypatch):
    monkeypatch.setattr("fastmcl.tasks.clusters.ClusterGan.draw_noise", lambda self, step: [torch.eye(8)])
    states = []
    for reuses in (True, False):
        with tiny_engine(STILL | {"train.reuse_fakes": reuses}, "quick") as engine:
            engine.step()
            states.append({key: x for key, x in engine.state.snapshot().items() if key.startswith("adam.")})
    assert_same_tensors(*states)


@pytest.mark.slow
def test_the_step_traces_whole(traced_only):
    torch.testing.assert_close(
        tiny_losses(2, STILL | {"engine.compile": True}, "quick"), tiny_losses(2, STILL, "quick")
    )
    assert traced_only.count >= 3
