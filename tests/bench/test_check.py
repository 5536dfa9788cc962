import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch

from fastmcl.engine import engine
from fastmcl.layers import batch_norm
from fastmcl.training.tuning import decide_tuning
from helpers.commands import TINY, settings, small_settings
from helpers.engines import DEFAULT_TERMS, EVERY_KERNEL, EVERYTHING, OTHER_MODELS
from helpers.tape import TapeCapturer

needs_interpreter = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")


@pytest.fixture
def check(fastmcl):
    def run(preset, overrides, *arguments, status=0):
        options = [*settings(overrides), "--device", "cpu", "--json", "check.json", *arguments]
        result = fastmcl("check", preset, *options, status=status)
        written = json.loads(Path("check.json").read_bytes())
        assert written["passed"] == (status == 0) and written["machine"]["torch"] in result.out
        return result, {entry["name"]: entry for entry in written["checks"]}

    return run


def failures(found):
    return {name: entry["remedy"] for name, entry in found.items() if entry["failed"]}


@needs_interpreter
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sound_machine_passes(check, precision):
    result, found = check("benchmark", TINY | EVERY_KERNEL | DEFAULT_TERMS | {"engine.precision": precision})
    assert "all checks passed" in result.out
    measured = [name for name, entry in found.items() if entry["error"]]
    assert measured == [
        "loss kernels",
        "BatchNorm kernels",
        "Adam kernel",
        "discriminator gradients",
        "generator gradients",
    ]


@needs_interpreter
@pytest.mark.parametrize("preset", ["fashion-mnist", "stacked-mnist"])
def test_the_kernels_keep_the_gradients_of_a_discriminator_without_batch_norm(check, preset):
    result, found = check(preset, TINY | EVERY_KERNEL | {"penalty.r1_every": 2})
    assert "all checks passed" in result.out and found["discriminator gradients"]["error"] is not None
    assert ("r1 gradients" in found) == (preset == "stacked-mnist")


@pytest.mark.parametrize("preset", [*OTHER_MODELS, "ring"])
def test_every_phase_of_every_family_is_checked(check, preset):
    overrides = {} if preset == "ring" else small_settings(preset) | EVERYTHING
    _, found = check(preset, overrides | {"engine.channels_last": False})
    assert ("r1 gradients" in found) == (preset != "ring") and ("path_length gradients" in found) == (
        preset == "photos"
    )


@needs_interpreter
@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.05), ("bf16", 1.5)])
def test_a_wrong_gradient_in_a_kernel_is_caught_and_its_switch_named(check, monkeypatch, precision, factor):
    right = batch_norm.batch_norm_backward_op

    def wrong(*arguments):
        grad_x, grad_weight, grad_bias = right(*arguments)
        return grad_x, grad_weight * factor, grad_bias

    monkeypatch.setattr(batch_norm, "batch_norm_backward_op", wrong)
    overrides = TINY | {"engine.triton_norm": True, "engine.precision": precision, "model.width": 8}
    result, found = check("benchmark", overrides, status=1)
    names = "BatchNorm kernels", "discriminator gradients", "generator gradients"
    assert failures(found) == dict.fromkeys(names, "engine.triton_norm=false")
    assert "MISMATCH" in result.out and "--set engine.triton_norm=false" in result.err


def test_a_wrong_gradient_from_the_compiler_is_caught(check, monkeypatch):
    def miscompiled(function, **_):
        if function.__name__ != "generator_loss":
            return function

        def wrong(*inputs):
            loss, statistics = function(*inputs)
            return loss + 0.05 * (loss - loss.detach()), statistics

        return wrong

    monkeypatch.setattr(torch, "compile", miscompiled)
    _, found = check("benchmark", TINY | {"engine.compile": True, "engine.joint_batch": True}, status=1)
    assert failures(found) == {"generator gradients": "engine.compile=false"}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("skipped", [False, True])
def test_a_miscompiled_orthogonalisation_is_caught(check, monkeypatch, precision, skipped):
    def compiled(function, **_):
        return (lambda gradients, *_: gradients) if skipped and function.__name__ == "orthogonalised" else function

    monkeypatch.setattr(torch, "compile", compiled)
    overrides = TINY | {"engine.compile": True, "engine.precision": precision}
    _, found = check("cifar10", overrides, status=int(skipped))
    assert found["orthogonalising"]["error"] is not None
    assert failures(found) == ({"orthogonalising": "engine.compile=false"} if skipped else {})


@pytest.mark.parametrize("stale", [False, True])
def test_a_replay_that_reuses_its_noise_is_caught(check, monkeypatch, stale):
    class Capturer(TapeCapturer):
        def capture(self, step):
            replay = super().capture(step)

            def stale_replay():
                if self.replays:  # The first is sound, so only a run of steps shows it.
                    torch.manual_seed(0)
                self.replays += 1
                replay()

            self.replays = 0
            return stale_replay if stale else replay

    def with_graph(config, device):
        return dataclasses.replace(decide_tuning(config, device), cuda_graph=config.engine.cuda_graph == "auto")

    adam = torch.optim.Adam
    monkeypatch.setattr(engine, "Capturer", Capturer)
    monkeypatch.setattr(torch.optim, "Adam", lambda groups, fused, capturable: adam(groups, fused=fused))
    monkeypatch.setattr("fastmcl.bench.check.tapped.decide_tuning", with_graph)
    _, found = check("benchmark", TINY, status=int(stale))
    assert found["replay against no replay"]["error"] is not None
    assert failures(found).get("replay against no replay") == ("engine.cuda_graph=false" if stale else None)


def test_two_ranks_agree(check):
    assert check("benchmark", TINY, "--nproc", 2)[1]["ranks in agreement"]["error"] == 0
