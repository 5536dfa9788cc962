"""Both backends against nine cases worked out in float64, apart from this code."""

import json
import math
from pathlib import Path

import pytest
import torch

from fastmcl import LossConfig, discriminator_loss
from helpers.losses import assert_close, evaluate

CASES = json.loads((Path(__file__).parents[1] / "loss-cases.json").read_text())
each_case = pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
each_side = pytest.mark.parametrize("side", ["discriminator", "generator"])


def check(case, side, backend, dtype, device, tolerance):
    def tensor(values):
        return None if values is None else torch.tensor(values, dtype=dtype, device=device)

    options = dict(case["scales"])
    if side == "generator":
        options.pop("lcnn_scale", None)
        options["log_share"] = tensor(case["discriminator"]["log_share"])
    inputs = {name: tensor(values) for name, values in case["inputs"].items()}
    results = evaluate(side, inputs, LossConfig(**case["config"]), backend, **options)

    want = case[side]
    expected = {name: want[name] for name in ("loss", "log_share", "counts")} | want["terms"]
    expected |= {f"grad {name}": grad for name, grad in want["grads"].items()}
    expected = {name: torch.tensor(value, dtype=torch.float64) for name, value in expected.items()}
    assert_close(results, {**expected, "counts": expected["counts"].long()}, tolerance)


@each_case
@each_side
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
def test_reference(case, side, dtype, tolerance):
    check(case, side, "torch", dtype, "cpu", tolerance)


@each_case
@each_side
def test_kernels(case, side, device):
    check(case, side, "triton", torch.float32, device, 1e-5)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_batchmean_is_the_printed_sums_over_the_rows(backend, device):
    (case,) = (case for case in CASES if case["config"].get("reduction") == "sum")
    inputs = {name: torch.tensor(values, device=device) for name, values in case["inputs"].items()}
    config = LossConfig(**case["config"] | {"reduction": "batchmean"})
    real, fake = len(inputs["real"]), len(inputs["fake"])
    rows = {
        "discriminator": dict.fromkeys(["expert", "non_expert", "sparsity", "lcnn_real"], real)
        | {"fake": fake, "lcnn_fake": fake, "balance": 1},
        "generator": {"expert": fake, "non_expert": fake},
    }
    for side, divisors in rows.items():
        results = evaluate(side, inputs, config, backend)
        for name, divisor in divisors.items():
            assert results[name].item() == pytest.approx(case[side]["terms"][name] / divisor, rel=1e-5)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("reduction", "logit"), [("batchmean", 0.0), ("mean", math.log(4))])
def test_where_an_expert_rests_when_the_fakes_are_the_data(reduction, logit, backend, device):
    """Each of four heads has a cluster. Summed over the heads, it is an ordinary GAN's discriminator there."""
    s = torch.full((4, 4), -30.0, device=device).fill_diagonal_(logit).requires_grad_()
    config = LossConfig(reduction=reduction, alpha=0.0, beta_d=0.0, beta_load=0.0)
    discriminator_loss(s, s, None, None, config, backend=backend).loss.backward()
    assert s.grad.abs().max() < 1e-6
