"""Both backends against nine cases worked out in float64, apart from this code."""

import json
from pathlib import Path

import pytest
import torch

from fastmcl import LossConfig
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
