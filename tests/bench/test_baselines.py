"""The baselines must do fastmcl's arithmetic, or the ratios mean nothing."""

import pytest
import torch

from fastmcl.bench import plain_loop
from fastmcl.bench.loss import Shape, forward_and_backward
from fastmcl.bench.step import column_config, flops_per_step, steps_to_repay
from fastmcl.bench.timing import summarise
from fastmcl.bench.workload import build_loop
from fastmcl.config.resolve import load_config
from fastmcl.training.assemble import engine_config_for
from helpers.commands import TINY
from helpers.engines import DEFAULT_TERMS

CPU = torch.device("cpu")
EVERY_TERM = {"loss.gamma": 0.1, "loss.lcnn_real": 0.2, "loss.lcnn_fake": 0.3, "loss.experts": 2, "loss.tau": 0.5}


def small_loop(row, overrides=(), column="mcl", preset="benchmark", device=CPU):
    config = load_config(preset, TINY | DEFAULT_TERMS | {"model.heads": 3, "train.ema": 0.05} | dict(overrides))
    return build_loop(column_config(config, column), row, engine_config_for(config, device))


def weights_after(loop, steps):
    for step in range(steps):
        torch.manual_seed(step)
        loop.step()
    averages = loop.averages if isinstance(loop, plain_loop.PlainLoop) else loop.state.averages
    return torch.cat(
        [p.flatten() for net in (*loop.recipe.networks.values(), *averages.values()) for p in net.parameters()]
    )


@pytest.mark.parametrize(
    ("column", "overrides"),
    [
        ("one-head", {}),
        ("mcl", {}),
        ("gman", {}),
        ("mcl", EVERY_TERM | {"loss.kind": "lsgan"}),
        ("mcl", EVERY_TERM | {"loss.kind": "hinge", "loss.reduction": "sum", "train.accumulate": 2}),
        ("mcl", EVERY_TERM | {"loss.reduction": "batchmean", "train.accumulate": 2}),
        ("mcl", {"train.assign_by_label": True, "model.spectral_norm": True}),
    ],
)
def test_the_plain_loop_reaches_the_engines_weights(column, overrides, monkeypatch):
    plain, engine = (small_loop(row, overrides, column) for row in ("eager fp32", "fastmcl"))
    monkeypatch.setattr("fastmcl.engine.engine.seed_device", lambda *_: None)  # Leaves the noise to this test's seeds.
    start = weights_after(plain, 0)
    moved, expected = weights_after(plain, 4) - start, weights_after(engine, 4) - start
    assert (moved - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("row", ["eager bf16", "reduce-overhead", pytest.param("one graph", marks=pytest.mark.gpu)])
def test_the_tuned_baselines_follow_the_plain_one(row, request):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    if device == CPU:
        request.getfixturevalue("traced_only")
    start = weights_after(small_loop("eager fp32", device=device), 0)
    plain, tuned = (small_loop(name, device=device) for name in ("eager fp32", row))
    torch.manual_seed(9)
    tuned.prepare()
    torch.manual_seed(9)
    for _ in range(1 if row == "eager bf16" else 3):
        plain.prepare()
    assert torch.cosine_similarity(weights_after(tuned, 3) - start, weights_after(plain, 3) - start, 0) > 0.9


def test_the_loss_baseline_has_the_ops_gradients():
    ours, eager = (forward_and_backward(name, Shape(9, 7, 33, 5, "fp32"), CPU)() for name in ("fastmcl", "eager"))
    torch.testing.assert_close(eager, ours, rtol=1e-5, atol=1e-7)


def test_the_papers_step_is_028_tflop():
    two_and_four = load_config("benchmark", {"train.batch": 2, "train.latent_batch": 4})
    assert 32 * flops_per_step(two_and_four, CPU) == pytest.approx(0.28e12, rel=0.03)


def test_summaries():
    rounds = [{"ms": ms, "watts": None} for ms in (4.0, 1.0, 2.0)]
    assert summarise(rounds) == {"ms": 2.0, "watts": None, "spread": 1.5}
    fast, slow = {"ms": 1.0, "first_start_seconds": 31.0}, {"ms": 4.0, "first_start_seconds": 1.0}
    assert steps_to_repay(fast, slow) == 10_000 and steps_to_repay(slow, fast) is None
    assert Shape.parse("64,128,8192,10,bf16").bytes_moved == 192 * 8192 * 2 * 3
