"""The `[generator]` and `[discriminator]` settings, against Adam written out in float64."""

import dataclasses
import sys
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from fastmcl.config.schema import defaults
from fastmcl.engine.engine import Engine
from fastmcl_kernels import adam as kernel
from helpers.engines import PLAIN, assert_same_tensors, tiny_engine
from helpers.orthogonal import by_singular_values
from helpers.tape import Tape, TapeCapturer

LR, BETAS = 0.01, (0.6, 0.9)
BASE = PLAIN | {"model.kind": "image-mlp", "model.depth": 1, "loss.backend": "torch", "schedule.steps": 4}
BASE |= {"optimizer.lr": LR, "optimizer.beta1": BETAS[0], "optimizer.beta2": BETAS[1]}
ADAMS = {
    "fused": {"engine.triton_adam": False, "engine.fused_adam": True},
    "unfused": {"engine.triton_adam": False, "engine.fused_adam": False},
    "triton": {"engine.triton_adam": True},
}
every_adam = pytest.mark.parametrize("adam", ADAMS)
STEPS = 6


@dataclasses.dataclass
class Side:
    """One side's settings, and the multiple of its rate that each step should use."""

    settings: dict
    multiples: tuple = (1,) * STEPS


OWN_RATE = Side({"lr": 0.003, "lr_ratio": 2.0})
DECAY = Side({"weight_decay": 0.3, "lr_ratio": 0.5})
CLIPPED = Side({"clip_norm": 0.002})
UNDER_ITS_CLIP = Side({"clip_norm": 100.0})
LINEAR = Side({"lr_schedule": "linear", "lr_final": 0.2}, (1, 0.8, 0.6, 0.4, 0.2, 0.2))
COSINE = Side({"lr_schedule": "cosine"}, (1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5, 0, 0))
HELD = Side({"lr_schedule": "linear", "lr_final": 2.0, "lr_hold": 0.5}, (1, 1, 1, 1.5, 2, 2))
WARMED = Side({"lr_warmup": 3}, (1 / 3, 2 / 3, 1, 1, 1, 1))
EVERY_SETTING = Side(
    {"lr": 0.02, "weight_decay": 0.001, "clip_norm": 0.004, "lr_warmup": 4}
    | {"lr_schedule": "cosine", "lr_final": 0.2, "lr_hold": 0.25},
    (0.25, 0.5, 0.75 * 0.8, 0.4, 0.2, 0.2),
)
CLIPPED_LINEAR = Side(CLIPPED.settings | LINEAR.settings, LINEAR.multiples)


def settings_of(adam, **sides):
    return BASE | ADAMS[adam] | {f"{name}.{k}": v for name, side in sides.items() for k, v in side.settings.items()}


class Follower:
    """Repeats an engine's updates in float64, from the gradients that its backward passes leave."""

    def __init__(self, engine, frozen=(), orthogonal_decay=None, **sides):
        self.engine, self.sides, self.orthogonal_decay = engine, sides, orthogonal_decay
        self.parameters = {
            (name, key): parameter
            for name, network in engine.recipe.networks.items()
            for key, parameter in network.named_parameters()
            if f"{name}.{key}" not in frozen
        }
        self.weights = {key: parameter.detach().double() for key, parameter in self.parameters.items()}
        self.first, self.second, self.count = defaultdict(float), defaultdict(float), defaultdict(int)
        self.gradients = {
            phase.name: {
                key: torch.zeros_like(weight) for key, weight in self.weights.items() if key[0] in phase.updates
            }
            for phase in engine.recipe.phases
        }
        backpropagate = engine.backpropagate

        def keeping_gradients(phase, *arguments):
            backpropagate(phase, *arguments)
            for key, kept in self.gradients[phase.name].items():
                kept.copy_(self.parameters[key].grad)  # In place, so that a replayed step does it too.

        engine.backpropagate = keeping_gradients

    def follow(self, steps=STEPS):
        for _ in range(steps):
            step = self.engine.steps_done
            scales = {name: scaler.get_scale() for name, scaler in self.engine.state.scalers.items()}
            self.engine.step()
            for phase in self.engine.recipe.phases:
                if step % phase.period == 0:
                    self.update(phase.name, step, scales[phase.name])
            self.compare(step)

    def update(self, phase, step, loss_scale):
        side = self.sides["generator" if phase == "generator" else "discriminator"]
        gradients = {key: gradient / loss_scale for key, gradient in self.gradients[phase].items()}
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            return
        for key, gradient in gradients.items():
            if self.orthogonal_decay is not None and gradient.ndim > 1:
                gradients[key] = by_singular_values(gradient, self.weights[key], self.orthogonal_decay)
        norm = sum((gradient**2).sum() for gradient in gradients.values()).sqrt().item()
        shrink = min(1, side.settings.get("clip_norm", torch.inf) / (norm + 1e-6))
        for key, gradient in gradients.items():
            ratio = self.lazy_ratio(key)
            lr = side.settings.get("lr", LR * side.settings.get("lr_ratio", 1)) * side.multiples[step] * ratio
            beta1, beta2 = (beta**ratio for beta in BETAS)
            gradient = shrink * gradient + side.settings.get("weight_decay", 0) * self.weights[key]
            self.count[key] += 1
            self.first[key] = beta1 * self.first[key] + (1 - beta1) * gradient
            self.second[key] = beta2 * self.second[key] + (1 - beta2) * gradient**2
            mean, square = self.first[key] / (1 - beta1 ** self.count[key]), self.second[key]
            self.weights[key] -= lr * mean / ((square / (1 - beta2 ** self.count[key])).sqrt() + 1e-8)

    def lazy_ratio(self, key):
        """n / (n + 1) for a weight that R1 trains on every nth step."""
        periods = [
            phase.period for phase in self.engine.recipe.phases if phase.name == "r1" and key[0] in phase.updates
        ]
        return periods[0] / (periods[0] + 1) if periods else 1

    def compare(self, step):
        state = self.engine.state.snapshot()
        for key, weight in self.weights.items():
            name = ".".join(key)
            assert (state[f"network.{name}"] - weight.cpu()).abs().max() < 2e-6, (step, name)
            # Adam's step hardly depends on the gradient's size, so a wrong clip or loss scale shows only here.
            first = torch.as_tensor(self.first[key]).cpu()
            assert (state[f"adam.{name}.exp_avg"] - first).norm() <= 1e-4 * first.norm(), (step, name)


@every_adam
@pytest.mark.parametrize(
    ("generator", "discriminator"),
    [(OWN_RATE, DECAY), (UNDER_ITS_CLIP, CLIPPED), (LINEAR, COSINE), (HELD, WARMED), (EVERY_SETTING, OWN_RATE)],
    ids=["rate and decay", "clipping", "linear and cosine", "hold and warm-up", "every setting"],
)
def test_each_side_follows_its_own_settings(generator, discriminator, adam, device):
    sides = {"generator": generator, "discriminator": discriminator}
    with tiny_engine(settings_of(adam, **sides), device=device) as engine:
        Follower(engine, **sides).follow()


SIDES = {"generator": CLIPPED_LINEAR, "discriminator": EVERY_SETTING}
LAZY_R1 = {"penalty.r1": 1.0, "penalty.r1_every": 2}


@every_adam
def test_lazy_r1_takes_the_discriminators_settings_and_moments(adam, device):
    with tiny_engine(settings_of(adam, **SIDES) | LAZY_R1, device=device) as engine:
        Follower(engine, **SIDES).follow(4)


ORTHOGONAL = {"optimizer.orthogonalise": "all", "optimizer.orthogonal_decay": 0.1}


@every_adam
def test_gradients_are_orthogonalised_before_they_are_clipped_and_decayed(adam, device):
    with tiny_engine(settings_of(adam, **SIDES) | ORTHOGONAL | LAZY_R1, device=device) as engine:
        Follower(engine, orthogonal_decay=0.1, **SIDES).follow(3)


def test_one_norm_clips_networks_that_r1_gives_different_rates():
    drit = {"model.kind": "drit", "train.batch": 1, "train.latent_batch": 1}
    sides = {"generator": OWN_RATE, "discriminator": CLIPPED}
    plain = {key: value for key, value in defaults().items() if key.split(".")[0] in ("translation", *sides)}
    with tiny_engine(plain | settings_of("fused", **sides) | LAZY_R1 | drit, "translation", prepare=False) as engine:
        Follower(engine, **sides).follow(1)


@every_adam
@pytest.mark.parametrize("orthogonal", [{}, ORTHOGONAL], ids=["plain", "orthogonalised"])
def test_fp16_clips_and_decays_the_unscaled_gradient_and_skips_an_overflow(adam, orthogonal, device):
    sides = {"generator": DECAY, "discriminator": EVERY_SETTING}
    with tiny_engine(settings_of(adam, **sides) | orthogonal | {"engine.precision": "fp16"}, device=device) as engine:
        follower = Follower(engine, orthogonal_decay=orthogonal.get("optimizer.orthogonal_decay"), **sides)
        for step, scale in enumerate([2.0**10, 2.0**40, 2.0**8, 2.0**12]):
            scales = {f"scaler.{name}": torch.tensor([scale, 0]) for name in sides}
            engine.restore(engine.state.snapshot() | scales, step)
            follower.follow(1)
    assert set(follower.count.values()) == {3}


@every_adam
def test_a_resume_changes_nothing(adam, device):
    overrides = settings_of(adam, **SIDES) | {"engine.deterministic": True}
    with tiny_engine(overrides, device=device) as engine:
        for _ in range(2):
            engine.step()
        saved = engine.state.snapshot()
        for _ in range(2):
            engine.step()
        expected = engine.state.snapshot()
    with tiny_engine(overrides, device=device) as engine:
        engine.restore(saved, 2)
        for _ in range(2):
            engine.step()
        assert_same_tensors(engine.state.snapshot(), expected)


def record_on_a_cpu(monkeypatch):
    """A tape stands in for the CUDA graph. Like one, it keeps a kernel's launch with the arguments that it had."""
    tapes, launch = [], kernel.launch_adam

    class KernelCapturer(TapeCapturer):
        def capture(self, step):
            with Tape() as tape:
                tapes.append(tape)
                step()
            return tapes.pop().replay

    def recorded_launch(*args, **kwargs):
        with _disable_current_modes():
            launch(*args, **kwargs)
        for tape in tapes:
            tape.calls.append((launch, args, kwargs, None))

    monkeypatch.setattr("fastmcl.engine.engine.Capturer", KernelCapturer)
    monkeypatch.setattr(kernel, "launch_adam", recorded_launch)
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_get_capturable_supported_devices", lambda **_: ["cpu"])


@every_adam
def test_a_replayed_step_follows_the_schedule(adam, device, monkeypatch):
    if device == "cpu":
        record_on_a_cpu(monkeypatch)
    with tiny_engine(settings_of(adam, **SIDES), device=device, prepare=False) as unused:
        engine = Engine(unused.recipe, dataclasses.replace(unused.config, cuda_graph=True), seed=0)
        follower = Follower(engine, **SIDES)
        engine.prepare()
        monkeypatch.setattr(engine, "_run", None)
        follower.follow()


@every_adam
@pytest.mark.parametrize(
    "frozen", [("generator.layers.0.weight", "head.bias"), ("discriminator.",)], ids=["single tensors", "the body"]
)
def test_parameters_that_come_frozen_stay_frozen(frozen, adam, device):
    sides = {"generator": EVERY_SETTING, "discriminator": DECAY}
    overrides = settings_of(adam, **sides) | {"engine.precision": "fp16"}  # So that the Triton Adam keeps copies.
    with tiny_engine(overrides | {"engine.triton_adam": False}, device=device, prepare=False) as unused:
        networks = torch.nn.ModuleDict(unused.recipe.networks)
        kept = {
            key: p.requires_grad_(False).clone() for key, p in networks.named_parameters() if key.startswith(frozen)
        }
        engine = Engine(unused.recipe, dataclasses.replace(unused.config, triton_adam=adam == "triton"), seed=0)
        follower = Follower(engine, kept, **sides)
        engine.prepare()
        follower.follow(2)
    assert len(kept) == 2 and set(follower.count.values()) == {2}
    for key, before in kept.items():
        parameter = networks.get_parameter(key)
        assert torch.equal(parameter, before) and not parameter.requires_grad and parameter.grad is None
