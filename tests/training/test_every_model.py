"""StyleGAN2 and the conditional recipes get all that the engine and the commands give DCGAN."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fastmcl import load_generator
from fastmcl.bench.workload import build_loop
from fastmcl.config.load import presets
from fastmcl.config.resolve import load_config
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.training.assemble import engine_config_for
from helpers.commands import last_checkpoint, settings, small_settings
from helpers.engines import EVERYTHING, OTHER_MODELS, losses, tiny_config, tiny_engine, tiny_losses

pytestmark = pytest.mark.usefixtures("hashed_words")


@pytest.mark.slow
@pytest.mark.parametrize("preset", OTHER_MODELS)
def test_the_kernels_and_whole_graph_tracing_follow_eager(preset, device, traced_only):
    overrides = EVERYTHING | {"engine.precision": "fp32", "engine.cuda_graph": False, "optimizer.lr": 1e-5}
    eager = tiny_losses(3, overrides | {"engine.compile": False, "loss.backend": "torch"}, preset, device)
    with tiny_engine(overrides | {"engine.compile": True, "loss.backend": "triton"}, preset, device) as engine:
        # One graph for each loss, one that closes the step, one for each orthogonalised side and one for a schedule.
        orthogonalised_sides = 2 if preset == "mnist-conditional" else 0
        schedules = 1 if preset in ("mnist-conditional", "translation") else 0
        phases = len({phase.loss for phase in engine.recipe.phases})
        assert traced_only.count == phases + 1 + orthogonalised_sides + schedules
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(losses(engine, 3), eager, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("preset", OTHER_MODELS)
def test_bf16_and_the_plain_layout_follow_the_default(preset):
    expected = tiny_losses(1, EVERYTHING, preset)
    for overrides in ({"engine.precision": "bf16"}, {"engine.channels_last": False}):
        torch.testing.assert_close(tiny_losses(1, EVERYTHING | overrides, preset), expected, rtol=0.1, atol=0)


@pytest.mark.parametrize("preset", [*OTHER_MODELS, "quick", "paired", "upscale"])
def test_the_benchmarks_plain_loop_does_the_same_arithmetic(preset, monkeypatch):
    overrides = {"model.heads": 3} if load_config(preset).critic.backbone else EVERYTHING
    config = tiny_config(overrides | {"engine.channels_last": False, "generator.clip_norm": 0.5}, preset)
    tuned = engine_config_for(config, torch.device("cpu"))
    plain = build_loop(config, "eager fp32", replace(tuned, precision="bf16"))  # The row decides the precision.
    engine = build_loop(config, "fastmcl", tuned)
    monkeypatch.setattr("fastmcl.engine.engine.seed_device", lambda *_: None)  # Leaves the noise to this test's seeds.

    def weights(loop):
        return [torch.cat([p.detach().flatten() for p in loop.recipe.networks[name].parameters()]) for name in trained]

    trained = list(engine.recipe.optimizers)
    start = weights(plain)
    for loop in (plain, engine):
        for step in range(3):
            torch.manual_seed(step)
            loop.step()
    for name, first, found, expected in zip(trained, start, weights(plain), weights(engine), strict=True):
        assert (found - expected).norm() < 0.02 * (expected - first).norm(), name


@pytest.mark.parametrize("preset", [*OTHER_MODELS, "mnist-gman", "mnist-labels", "ring"])
def test_r1_reaches_every_discriminator_and_head(preset):
    with tiny_engine({"penalty.r1": 1.0, "gman.split_batch": False}, preset) as engine:
        (r1,) = (phase for phase in engine.recipe.phases if phase.name == "r1")
        engine.backpropagate(r1, r1.draw(torch.tensor(0)))
    for name in r1.updates:
        for key, parameter in engine.recipe.networks[name].named_parameters():
            assert parameter.grad.isfinite().all() and (
                parameter.ndim == 1 or "compress" in key or "shift" in key or parameter.grad.any()
            ), key


@pytest.mark.parametrize("preset", OTHER_MODELS)
def test_resume_sample_eval_report_and_export(fastmcl, preset, data_for):
    scored = {"eval.every": 6, "eval.count": 24, "eval.features": "pixels", "data.channels": 1}
    train = [
        "train",
        preset,
        *data_for(preset),
        *settings(small_settings(preset) | EVERYTHING | scored),
        "--device",
        "cpu",
    ]
    fastmcl(*train, "--out", "whole", "--steps", 6)
    fastmcl(*train, "--out", "run", "--steps", 3)
    fastmcl(*train, "--resume", "run", "--steps", 6)
    assert last_checkpoint(Path("whole")).read_bytes() == last_checkpoint(Path("run")).read_bytes()

    fastmcl("sample", "run", "--count", 5, "--out", "a.npy")
    assert len(np.load("a.npy")) == 5
    assert ("feature diversity" in fastmcl("eval", "run").out) == (preset != "photos")
    assert fastmcl("report", "run").err == "" and "real images on the left" in Path("run/report.html").read_text()
    fastmcl("export", "run", "--out", "g.pt2")
    inputs = [
        x[[0, 1, 1]] + (x.is_floating_point() and torch.rand(3, *x.shape[1:]))
        for x in TrainedRun.open("run").example_inputs()
    ]
    torch.testing.assert_close(torch.export.load("g.pt2").module()(*inputs), load_generator("run")(*inputs))


@pytest.mark.parametrize("preset", [name for name in presets() if load_config(name).model.kind != "mlp"])
def test_every_preset_trains_every_weight(fastmcl, preset, data_for):
    batch = {"train.batch": 20, "train.latent_batch": 20}
    fastmcl(
        "train",
        preset,
        *data_for(preset.removeprefix("paper-")),
        *settings(small_settings(preset) | batch),
        "--steps",
        2,
        "--device",
        "cpu",
    )
    tensors = Checkpoint.load(last_checkpoint(Path("runs", preset))).tensors
    assert [key for key, tensor in tensors.items() if key.endswith("exp_avg_sq") and not tensor.any()] == []
