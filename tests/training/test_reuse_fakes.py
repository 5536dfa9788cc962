import dataclasses

import pytest
import torch

from fastmcl.bench.plain_loop import STYLES, PlainLoop
from fastmcl.engine.engine import Engine
from fastmcl.errors import UserError
from fastmcl.tasks.task import task_for
from helpers.engines import EVERY_KERNEL, EVERYTHING, PLAIN, tiny_config, tiny_engine, trace_without_inductor

STEPS = 3


def with_the_same_noise_twice(recipe):
    """A recipe with no shared pass whose generator makes the discriminator's fakes again."""
    first, *between, last = recipe.phases
    drawn = []

    def keeping(step):
        drawn[:] = first.draw(step)
        return drawn

    first_again = dataclasses.replace(first, draw=keeping)
    last_again = dataclasses.replace(last, draw=lambda step: [drawn[0], *drawn[2:]])
    return dataclasses.replace(recipe, phases=[first_again, *between, last_again])


def weights_after(loop):
    for step in range(STEPS):
        torch.manual_seed(step)
        loop.step()
    return {f"{name}.{key}": p for name, net in loop.recipe.networks.items() for key, p in net.named_parameters()}


@pytest.mark.parametrize(
    "settings",
    [{}, {"model.conditional": True} | EVERYTHING, EVERY_KERNEL, {"engine.compile": True}],
    ids=["plain", "classes, augmentation and R1", "every kernel", "compiled"],
)
def test_reusing_the_fakes_trains_as_making_them_again_would(settings, monkeypatch):
    trace_without_inductor(monkeypatch.setattr)
    with tiny_engine(PLAIN | settings | {"train.reuse_fakes": True}) as engine:
        found = weights_after(engine)
    fresh = PLAIN | settings | {"train.reuse_fakes": False, "engine.compile": False}
    with tiny_engine(fresh, prepare=False) as plain:
        plain.recipe = with_the_same_noise_twice(plain.recipe)
        expected = weights_after(plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("reuse", "calls"), [(False, 2), (True, 1), ("auto", 1)])
def test_the_generator_runs_once_a_step(reuse, calls):
    with tiny_engine(PLAIN | {"train.reuse_fakes": reuse}, prepare=False) as engine:
        seen = []
        engine.recipe.networks["generator"].register_forward_hook(lambda *_: seen.append(1))
        engine.step()
    assert len(seen) == calls


def test_the_baseline_loop_reuses_them_too():
    found = []
    for reuse in (True, False):
        with tiny_engine(PLAIN | {"train.reuse_fakes": reuse}, prepare=False) as engine:
            recipe = engine.recipe if reuse else with_the_same_noise_twice(engine.recipe)
            found.append(weights_after(PlainLoop(recipe, STYLES["eager fp32"], torch.device("cpu"), 1, False)))
    torch.testing.assert_close(*found, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "setting", [{"train.accumulate": 2}, {"penalty.generator_lcnn": 0.1}, {"penalty.mode_seeking": 0.1}], ids=str
)
def test_a_setting_that_needs_fresh_fakes_gets_them_or_is_refused(setting):
    with tiny_engine(setting | {"train.reuse_fakes": "auto"}, "mnist-conditional") as engine:
        assert engine.recipe.shared is None
    with pytest.raises(UserError, match=next(iter(setting))):
        task_for(tiny_config(setting | {"train.reuse_fakes": True}, "mnist-conditional"))


def test_a_task_that_cannot_reuse_fakes_refuses_to():
    with pytest.raises(UserError, match="reuse_fakes"):
        task_for(tiny_config({"train.reuse_fakes": True, "train.recipe": "gman"}))


def test_the_engine_refuses_to_split_a_shared_pass():
    with tiny_engine({"train.reuse_fakes": True}, prepare=False) as engine, pytest.raises(UserError, match="accumul"):
        Engine(engine.recipe, engine.config, seed=0, accumulate=2)
