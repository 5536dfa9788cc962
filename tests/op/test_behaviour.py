"""The promises that both backends make."""

import itertools
import math
import os
import subprocess
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
from triton.errors import TritonError

from fastmcl import LossConfig, discriminator_loss, generator_loss
from fastmcl.loss import reference
from helpers.losses import EVERY_TERM, NAMES, assert_close, evaluate, random_inputs

CONFIG = LossConfig(**EVERY_TERM)
SUBSETS = [subset for size in range(1, 5) for subset in itertools.combinations(NAMES, size)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy reports each NaN.


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    return request.param


@pytest.mark.parametrize("wanted", SUBSETS, ids="+".join)
def test_any_subset_of_inputs_may_need_gradients(wanted, device):
    inputs = random_inputs(device=device)
    expected = evaluate("discriminator", inputs, CONFIG, "torch", wanted=wanted)
    assert_close(evaluate("discriminator", inputs, CONFIG, "triton", wanted=wanted), expected)


def test_halves_add_up_to_the_joint_loss(backend, device):
    inputs = random_inputs(device=device)
    joint = evaluate("discriminator", inputs, CONFIG, backend)
    real = evaluate("discriminator", {**inputs, "fake": None}, CONFIG, backend)
    fake = evaluate("discriminator", {**inputs, "real": None}, CONFIG, backend)
    total = {name: real.get(name, 0) + fake.get(name, 0) for name in joint}
    assert_close({**total, "log_share": real["log_share"]}, joint)
    torch.testing.assert_close(fake["log_share"].exp().cpu(), torch.full((4,), 0.25))


def test_one_head_is_the_ordinary_gan_loss(backend, device):
    real, fake, weight, bias = random_inputs(heads=1, device=device).values()
    on_real, on_fake = F.linear(real, weight, bias), F.linear(fake, weight, bias)

    def bce(logits, label):
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    loss = discriminator_loss(real, fake, weight, bias, backend=backend).loss
    torch.testing.assert_close(loss, bce(on_real, 1) + bce(on_fake, 0))
    torch.testing.assert_close(generator_loss(fake, weight, bias, backend=backend).loss, bce(on_fake, 1))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_load_term_sees_one_head_win_every_row_while_the_shares_look_even(reduction, backend, device):
    logits = torch.tensor([0.03, 0.0, 0.0], device=device).repeat(6, 1)
    inputs = {"real": logits, "fake": None, "weight": None, "bias": None}
    without, loaded = (
        evaluate("discriminator", inputs, LossConfig(reduction=reduction, beta_load=beta), backend, balance_scale=0.0)
        for beta in (0.0, 2.0)
    )
    q = logits[0].softmax(0)
    assert without["load"] == loaded["load"]
    torch.testing.assert_close(loaded["load"], 3 * q[0] - 1)
    torch.testing.assert_close(loaded["loss"] - without["loss"], 2 * loaded["load"])
    row_grad = 2 * 3 * q[0] * (torch.eye(3, device=device)[0] - q) / 6
    torch.testing.assert_close(loaded["grad real"] - without["grad real"], row_grad.expand(6, 3))


@pytest.mark.parametrize("case", ["labels", "no real rows", "one head"])
def test_the_load_term_is_zero_where_the_heads_make_no_choice(case, backend, device):
    inputs = random_inputs(heads=1 if case == "one head" else 4, device=device)
    options = {"labels": torch.zeros(5, dtype=torch.int64, device=device)} if case == "labels" else {}
    if case == "no real rows":
        inputs["real"] = None
    without, loaded = (
        evaluate("discriminator", inputs, LossConfig(beta_load=beta), backend, **options) for beta in (0.0, 2.0)
    )
    assert loaded["load"] == 0
    torch.testing.assert_close(loaded, without, rtol=0, atol=0)


def test_labels_fix_the_experts_of_every_patch(backend, device):
    inputs = random_inputs(3, 2, spatial=(2, 2), device=device)
    labelled = evaluate("discriminator", inputs, CONFIG, backend, labels=torch.tensor([2, 0, 2], device=device))
    free = evaluate("discriminator", inputs, CONFIG, backend)
    assert labelled["counts"].tolist() == [4, 0, 8, 0]
    logits = F.conv2d(inputs["real"].double(), inputs["weight"][..., None, None].double(), inputs["bias"].double())
    torch.testing.assert_close(labelled["expert"], F.softplus(-logits[[0, 1, 2], [2, 0, 2]]).mean().float())
    torch.testing.assert_close(labelled["balance"], free["balance"])


@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_label_out_of_range_gives_nan(label, backend, device):
    inputs = random_inputs(2, heads=3, device=device)
    labels = torch.tensor([0, label], device=device)
    assert discriminator_loss(*inputs.values(), labels=labels, backend=backend).loss.isnan()


@pytest.mark.parametrize("kind", ["bce", "lsgan", "hinge"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_nan_in_gives_nan_out(name, dtype, kind, backend, device):
    inputs = random_inputs(dtype=dtype, device=device)
    inputs[name].view(-1)[-1] = math.nan
    config = LossConfig(kind=kind, alpha=0, beta_d=0, beta_g=0)
    assert discriminator_loss(*inputs.values(), config, backend=backend).loss.isnan()
    if name != "real":
        assert generator_loss(*list(inputs.values())[1:], config, backend=backend).loss.isnan()


def test_a_target_may_give_a_head_nothing(backend, device):
    logits = torch.zeros(3, 2, device=device)
    target = torch.tensor([1.0, 0.0], device=device).log()
    balance = generator_loss(logits, None, None, log_share=target, backend=backend).terms["balance"]
    assert balance.item() == pytest.approx(math.log(2))


def test_same_bits_twice_and_inputs_untouched(backend, device):
    inputs = random_inputs(600, 70, 40, 10, device=device)
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    first, second = (evaluate("discriminator", inputs, CONFIG, backend) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert all(torch.equal(inputs[name], before[name]) for name in inputs)


def test_only_the_loss_has_a_gradient_and_it_can_be_taken_twice(backend, device):
    real, fake, weight, bias = (x.requires_grad_() for x in random_inputs(device=device).values())
    output = discriminator_loss(real, fake, weight, bias, CONFIG, backend=backend)
    assert not any(x.requires_grad for x in (output.log_share, output.counts, *output.terms.values()))
    (first,) = torch.autograd.grad(output.loss, weight, retain_graph=True)
    (second,) = torch.autograd.grad(output.loss.expand(3).sum(), weight)
    torch.testing.assert_close(second, 3 * first)


def test_scales_and_q_may_be_overwritten_before_backward(backend, device):
    inputs = random_inputs(device=device)
    scale, log_q = torch.tensor(0.5, device=device), torch.randn(4, device=device).log_softmax(0)
    expected = evaluate("generator", inputs, CONFIG, backend, log_share=log_q, balance_scale=scale)["grad fake"]
    fake = inputs["fake"].requires_grad_()
    options = {"log_share": log_q, "balance_scale": scale, "backend": backend}
    loss = generator_loss(fake, inputs["weight"], inputs["bias"], CONFIG, **options).loss
    scale.zero_(), log_q.zero_()
    assert torch.equal(torch.autograd.grad(loss, fake)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(dtype, backend, device):
    inputs = random_inputs(dtype=dtype, device=device)
    expected = evaluate("discriminator", inputs, CONFIG, backend)
    with torch.autocast(device, dtype=torch.bfloat16):
        results = evaluate("discriminator", inputs, CONFIG, backend)
    assert all(torch.equal(results[name], expected[name]) for name in expected)


def test_the_kernels_refuse_a_second_derivative(device):
    real, fake, weight, bias = (x.requires_grad_() for x in random_inputs(device=device).values())
    loss = discriminator_loss(real, fake, weight, bias, backend="triton").loss
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, real, create_graph=True)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ({"real": None, "fake": None}, "real or fake"),
        ({"real": torch.ones(0, 24)}, "real"),
        ({"real": torch.ones(24)}, "real"),
        ({"fake": torch.ones(2, 23)}, "fake"),
        ({"fake": torch.ones(2, 24, dtype=torch.float16)}, "fake"),
        ({"fake": torch.ones(2, 24, dtype=torch.int32)}, "fake"),
        ({"weight": torch.ones(4, 23)}, "weight"),
        ({"weight": torch.ones(257, 24), "bias": None}, "weight"),
        ({"weight": torch.ones(4, 24, device="meta")}, "weight"),
        ({"weight": None}, "bias"),
        ({"bias": torch.ones(5)}, "bias"),
        ({"config": LossConfig(experts=5)}, "experts"),
        ({"config": {"kind": "bce"}}, "config"),
        ({"labels": torch.zeros(4, dtype=torch.int64)}, "labels"),
        ({"labels": torch.zeros(5)}, "labels"),
        ({"labels": torch.zeros(5, dtype=torch.int64), "config": LossConfig(experts=2)}, "labels"),
        ({"fake_labels": torch.zeros(5, dtype=torch.int64)}, "fake_labels"),
        ({"fake_labels": torch.zeros(7, dtype=torch.int64), "fake": None}, "fake_labels"),
        ({"balance_scale": torch.ones(2)}, "balance_scale"),
        ({"lcnn_scale": "1"}, "lcnn_scale"),
        ({"backend": "cuda"}, "backend"),
        ({"weight": torch.ones(4, 24, dtype=torch.float64), "backend": "triton"}, "weight"),
    ],
)
def test_bad_arguments_are_named(change, culprit):
    with pytest.raises(ValueError, match=f"^{culprit}"):
        discriminator_loss(**{**random_inputs(), **change})


@pytest.mark.parametrize(
    "setting",
    [
        {"kind": "wgan"},
        {"reduction": "none"},
        {"experts": 0},
        {"experts": 1.5},
        {"tau": 0},
        {"alpha": math.nan},
        {"beta_load": -1},
        {"own": 1.1},
        {"own": math.nan},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))}"):
        LossConfig(**setting)


def test_an_unlisted_kind_is_never_taken_for_hinge(backend, device):
    config = LossConfig()
    object.__setattr__(config, "kind", "wgan")  # As if it had been added to the config and nowhere else.
    logits = torch.zeros(2, 3, device=device)
    for halves in ((logits, None), (None, logits)):
        with pytest.raises(ValueError, match=r"^kind.*wgan"):
            discriminator_loss(*halves, None, None, config, backend=backend)
    with pytest.raises(ValueError, match=r"^kind.*wgan"):
        generator_loss(logits, None, None, config, backend=backend)


def test_the_soft_loss_and_the_kernel_itself_refuse_an_unlisted_kind(device, monkeypatch):
    with pytest.raises(ValueError, match=r"^kind.*wgan"):
        reference.soft_loss(torch.zeros(2), "wgan")
    monkeypatch.setattr("fastmcl_kernels.terms.KINDS", ("wgan",))
    config = LossConfig()
    object.__setattr__(config, "kind", "wgan")
    with pytest.raises(TritonError) as raised:
        discriminator_loss(None, torch.zeros(2, 3, device=device), None, None, config, backend="triton")
    assert "unknown loss kind" in "".join(traceback.format_exception(raised.value))  # Each caller wraps it again.


def test_import_is_light_and_triton_never_falls_back():
    program = """
import sys, torch, fastmcl.loss.modules
assert not {"torch._dynamo", "triton", "rich", "pydantic", "PIL", "typer", "safetensors"} & set(sys.modules)
fastmcl.generator_loss(torch.ones(2, 3), None, None, backend="triton")
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "RuntimeError: the Triton kernels cannot run on cpu" in result.stderr
