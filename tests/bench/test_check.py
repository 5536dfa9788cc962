import dataclasses
import inspect
import json
import os
from pathlib import Path

import pytest
import torch

from fastmcl.bench.check.dropout import SameDropout
from fastmcl.bench.check.kernels import check_kernels
from fastmcl.bench.check.tapped import tapped_engine
from fastmcl.config.resolve import load_config
from fastmcl.engine import engine
from fastmcl.engine.orthogonal import orthogonalised
from fastmcl.layers import batch_norm, low_pass
from fastmcl.training.assemble import engine_config_for, small_set_recipe
from fastmcl_kernels import adam
from helpers.commands import TINY, settings, small_settings
from helpers.engines import DEFAULT_TERMS, EVERY_KERNEL, EVERYTHING, OTHER_MODELS
from helpers.tape import TapeCapturer

needs_interpreter = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
EVERY_OPTION = {
    "optimizer.orthogonalise": "hidden",
    "optimizer.orthogonal_decay": 0.1,
    "model.width": 6,
    "generator.lr_schedule": "cosine",
    "generator.clip_norm": 0.01,
    "discriminator.weight_decay": 0.1,
    "discriminator.clip_norm": 0.01,
}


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
    measured = [name for name, entry in found.items() if entry["error"] is not None]
    assert measured == [
        "loss kernels",
        "BatchNorm kernels",
        "Adam kernel",
        "discriminator gradients",
        "generator gradients",
        "weight updates",
        "moving average",
        *(["16-bit copies"] if precision == "bf16" else []),
    ]


@pytest.mark.parametrize("preset", ["paired", "upscale"])
def test_a_wrong_gradient_behind_a_last_layer_of_zeros_is_caught(check, preset, monkeypatch):
    chosen = small_settings(preset) | {"engine.precision": "fp32", "engine.triton_convolution": False}
    check(preset, chosen)

    def wrong_when_tuned(config, *arguments):
        recipe = small_set_recipe(config, *arguments)
        if config.loss.backend != "torch":
            recipe.networks["generator"].first.weight.register_hook(lambda gradient: 2 * gradient)
        return recipe

    monkeypatch.setattr("fastmcl.bench.check.tapped.small_set_recipe", wrong_when_tuned)
    assert "generator gradients" in failures(check(preset, chosen, status=1)[1])


def test_clusters_that_rounding_would_move_are_no_mismatch(check):
    _, found = check("quick", small_settings("quick") | {"engine.precision": "bf16", "model.heads": 32})
    assert None not in [found[f"{side} gradients"]["error"] for side in ("discriminator", "generator")]


@needs_interpreter
@pytest.mark.parametrize(("precision", "triton_adam"), [("bf16", True), ("fp16", True), ("fp16", False)])
def test_sound_updates_pass_with_every_option(check, precision, triton_adam):
    overrides = {"engine.precision": precision, "engine.triton_adam": triton_adam, "penalty.r1": 1e4}
    overrides["model.batch_norm"] = False  # PyTorch's second derivative of it overflows in fp16.
    _, found = check("benchmark", TINY | EVERY_OPTION | overrides)
    assert None not in [found[name]["error"] for name in ("weight updates", "moving average", "orthogonalising")]


ADAM_FAULTS = {
    "a rate 2% too high": ("weight updates", lambda a: {"adam": a["adam"]._replace(lr=1.02 * a["adam"].lr)}),
    "no weight decay": ("weight updates", lambda a: {"adam": a["adam"]._replace(weight_decay=0.0)}),
    "no schedule": ("weight updates", lambda a: {"lr_scale": None if a["lr_scale"] is None else torch.tensor(2e-4)}),
    "a late average of the wrong decay": ("moving average", lambda a: {"average_decay": 0.998}),
    "a stale copy": ("16-bit copies", lambda a: {"state": a["state"]._replace(copies=None)}),
}


@needs_interpreter
@pytest.mark.parametrize("fault", ADAM_FAULTS)
def test_a_fault_in_the_adam_kernel_is_caught(check, monkeypatch, fault):
    (name, changes), right = ADAM_FAULTS[fault], adam.launch_adam

    def wrong(*positional, **named):
        arguments = inspect.signature(right).bind(*positional, **named).arguments
        right(**arguments | changes(arguments))

    monkeypatch.setattr(adam, "launch_adam", wrong)
    monkeypatch.setattr("fastmcl.bench.check.run.check_kernels", lambda *_: [])  # The real step must show it.
    options = {key: value for key, value in EVERY_OPTION.items() if "clip" not in key}
    overrides = TINY | options | {"engine.triton_adam": True, "engine.precision": "bf16"}
    assert failures(check("benchmark", overrides, status=1)[1]) == {name: "engine.triton_adam=false"}


@needs_interpreter
@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_the_filter_kernel_is_checked(monkeypatch, factor):
    right = low_pass.low_pass_op
    monkeypatch.setattr(low_pass, "low_pass_op", lambda x, *settings: right(x, *settings) * factor ** settings[-1])
    config = load_config("photos", small_settings("photos") | {"engine.triton_filter": True})
    (finding,) = (
        f for f in check_kernels(config, engine_config_for(config, torch.device("cpu"))) if f.error is not None
    )
    assert (finding.name, finding.failed) == ("filter kernel", factor != 1)


def test_gradients_that_are_not_clipped_are_caught(check, monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)
    _, found = check("benchmark", TINY | EVERY_OPTION, status=1)
    assert failures(found) == {"weight updates": "engine.sub_pixel=false engine.fused_adam=false"}


@pytest.mark.parametrize(
    ("most", "status", "said"),
    [(4, 0, "checked with 4 real and 6 generated"), (1, 0, "in the host's memory"), (0, 2, "not enough memory")],
)
def test_a_reference_that_does_not_fit_is_made_smaller(fastmcl, monkeypatch, most, status, said):
    def within_memory(config, device, offloaded):
        if config.train.batch - offloaded > most:
            raise torch.OutOfMemoryError("out of memory")
        return tapped_engine(config, device, offloaded)

    monkeypatch.setattr("fastmcl.bench.check.step.tapped_engine", within_memory)
    result = fastmcl("check", *settings(TINY | {"penalty.r1": 0.1}), "--device", "cpu", status=status)
    assert said in " ".join((result.out + result.err).split())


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
        return (lambda gradients, *_: gradients) if skipped and function is orthogonalised else function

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
        return dataclasses.replace(engine_config_for(config, device), cuda_graph=config.engine.cuda_graph == "auto")

    monkeypatch.setattr(engine, "Capturer", Capturer)
    for module in ("tapped", "step"):
        monkeypatch.setattr(f"fastmcl.bench.check.{module}.engine_config_for", with_graph)
    _, found = check("benchmark", TINY | EVERY_OPTION, status=int(stale))
    assert found["replay against no replay"]["error"] is not None
    assert failures(found).get("replay against no replay") == ("engine.cuda_graph=false" if stale else None)


def test_two_ranks_agree(check):
    assert check("benchmark", TINY, "--nproc", 2)[1]["ranks in agreement"]["error"] == 0


@pytest.mark.parametrize("in_place", [False, True])
def test_the_fp32_reference_drops_what_the_16_bit_step_dropped(in_place, device):
    same, kept = SameDropout(), []
    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        with same:
            layer = torch.nn.Dropout(0.4, inplace=in_place)
            kept.append(torch.stack([layer(torch.ones(4096, dtype=dtype, device=device)) for _ in range(2)]))
    assert torch.equal(kept[0] != 0, kept[1] != 0) and kept[1].unique().tolist() == pytest.approx([0, 1 / 0.6])
