"""Seeded property tests: the kernels against the reference in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from fastmcl import LossConfig, discriminator_loss, generator_loss
from helpers.losses import EVERY_TERM, as_float64, assert_close, error, evaluate, random_inputs

each_side = pytest.mark.parametrize("side", ["discriminator", "generator"])


def restride(tensor, rng):
    """The same values under permuted, padded or stepped strides. The gaps hold NaN, so a stray read shows."""
    if tensor is None:
        return None
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    step, pad = rng.choice([(1, 0), (1, 0), (1, 3), (2, 1)])
    permuted = tensor.permute(order)
    size = permuted.shape[-1]
    storage = tensor.new_full((*permuted.shape[:-1], size * step + pad), torch.nan)
    view = storage[..., pad : pad + size * step : step].copy_(permuted)
    return view.permute([order.index(axis) for axis in range(tensor.ndim)])


def check(side, inputs, config, **options):
    if side == "generator":
        heads = inputs["fake"].shape[1] if inputs["weight"] is None else len(inputs["weight"])
        options = {name: value for name, value in options.items() if name not in ("lcnn_scale", "labels")}
        options["log_share"] = torch.randn(heads).log_softmax(0).to(inputs["fake"].device)
    exact = evaluate(side, as_float64(inputs), config, "torch", **options)
    yardstick = evaluate(side, inputs, config, "torch", **options)
    assert_close(evaluate(side, inputs, config, "triton", **options), exact, yardstick=yardstick)


@each_side
@pytest.mark.parametrize("seed", range(48))
def test_odd_shapes_strides_and_settings(seed, side, device):
    rng = random.Random(seed)
    heads = rng.choice([1, 2, 3, 7, 10, 16, 17, 40, 100, 256])
    spatial = rng.choice([(), (), (), (3,), (2, 3), (1, 1), (2, 1, 2)])
    most = 4 if spatial or heads > 40 else 70
    inputs = random_inputs(
        rng.randint(1, most), rng.randint(1, most), rng.choice([1, 5, 16, 33, 130]), heads, spatial,
        device=device, seed=seed,
    )  # fmt: skip
    if rng.random() < 0.2:
        weight, bias = inputs["weight"], inputs["bias"]
        logits = {name: F.linear(inputs[name].movedim(1, -1), weight, bias).movedim(-1, 1) for name in ("real", "fake")}
        inputs = {**logits, "weight": None, "bias": None}
    config = LossConfig(
        kind=rng.choice(["bce", "lsgan", "hinge"]),
        experts=rng.choice([1, 1, min(heads, 40), rng.randint(1, min(heads, 9))]),
        tau=rng.choice([0.1, 1.0, 3.0]),
        reduction=rng.choice(["mean", "batchmean", "sum"]),
        **EVERY_TERM,
    )
    options = {
        "upstream": rng.choice([1.0, -2.5, 1024.0]),
        "balance_scale": rng.choice([0.25, torch.tensor(0.5, device=device), torch.tensor(2.0, dtype=torch.float64)]),
        "lcnn_scale": rng.choice([3.0, torch.tensor(1.5, device=device)]),
    }
    if config.experts == 1 and rng.random() < 0.3:
        options["labels"] = torch.randint(heads, (2 * len(inputs["real"]),), device=device)[::2]
    check(side, {name: restride(tensor, rng) for name, tensor in inputs.items()}, config, **options)


@each_side
@pytest.mark.parametrize(
    "shape",
    [(64, 128, 8192, 10, ()), (3, 2, 40, 3, (30, 31)), (700, 33, 70, 20, ()), (20, 2100, 17, 70, ())],
    ids=["dcgan", "patches", "more real", "more fake"],
)
def test_sizes_that_split_the_work(shape, side, device):
    check(side, random_inputs(*shape, device=device), LossConfig(experts=2, **EVERY_TERM))


def test_programs_that_take_several_tiles(device, monkeypatch):
    """A small grid gives modest inputs the launch settings of a million rows."""
    from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS

    for name in ("gradients_many_rows", "terms_many_rows"):
        monkeypatch.setitem(LAUNCH_SETTINGS[name], "programs", 4)
    check("discriminator", random_inputs(900, 1300, 20, 10, device=device), LossConfig(tau=0.1, **EVERY_TERM))


@pytest.mark.gpu
@each_side
def test_a_million_patch_rows(side):
    inputs = random_inputs(128, 128, 32, 3, (64, 64), device="cuda")
    check(side, inputs, LossConfig(**EVERY_TERM))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    evaluate(side, inputs, LossConfig(), "triton", wanted=("weight", "bias"))
    assert torch.cuda.max_memory_allocated() - before < 4 * 4 * 3 * 2**20 + 2**22


@pytest.mark.gpu
def test_offsets_past_two_billion_elements():
    inputs = random_inputs(5, 5, 64, 3, dtype=torch.bfloat16, device="cuda")
    spread = torch.empty(5, 2**29 + 64, dtype=torch.bfloat16, device="cuda")[:, :64].copy_(inputs["real"])
    expected = evaluate("discriminator", inputs, LossConfig(), "triton")
    assert_close(evaluate("discriminator", {**inputs, "real": spread}, LossConfig(), "triton"), expected, 1e-6)


def plain_pytorch(function):
    """What a user writes without the op: a linear layer in the features' type, then the loss in fp32."""

    def call(*arguments, **options):
        *features, weight, bias, config = arguments
        logits = [F.linear(x, weight.to(x.dtype)).float() + bias for x in features]
        return function(*logits, None, None, config, **options)

    return call


@each_side
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kind", "shape"), [("bce", (33, 70, 300, 10)), ("lsgan", (600, 9, 40, 40))])
def test_half_precision_is_no_worse_than_plain_pytorch(kind, shape, dtype, backend, side, device):
    inputs = random_inputs(*shape, dtype=dtype, device=device)
    config = LossConfig(kind=kind, **EVERY_TERM)
    exact = evaluate(side, as_float64(inputs), config, "torch")
    plain = evaluate(side, inputs, config, "torch", wrap=plain_pytorch)
    for name, value in evaluate(side, inputs, config, backend).items():
        is_rounded = name in ("grad real", "grad fake")
        assert value.dtype == (dtype if is_rounded else torch.int64 if name == "counts" else torch.float32)
        rounding = torch.finfo(dtype).eps / 2 if is_rounded else 0
        assert error(name, value, exact[name]) <= rounding + 3e-5, name
        assert error(name, value, exact[name]) <= error(name, plain[name], exact[name]) + rounding + 3e-5, name


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("upstream", [1e-7, 65536.0])
def test_fp16_weight_gradients_survive_tiny_and_huge_slopes(upstream, backend, device):
    inputs = random_inputs(2, 3, dtype=torch.float16, device=device)
    options = {"upstream": upstream, "wanted": ("weight", "bias")}
    config = LossConfig(kind="lsgan", reduction="sum")
    exact = evaluate("discriminator", as_float64(inputs), config, "torch", **options)
    assert_close(evaluate("discriminator", inputs, config, backend, **options), exact)


def test_reference_gradients_match_finite_differences():
    real, fake, weight, bias = (x.requires_grad_() for x in as_float64(random_inputs(3, 2, 4, 3)).values())
    config = LossConfig(**EVERY_TERM)

    def both(real, fake, weight, bias):
        return discriminator_loss(real, fake, weight, bias, config).loss + generator_loss(fake, weight, bias).loss

    assert torch.autograd.gradcheck(both, (real, fake, weight, bias))
    assert torch.autograd.gradgradcheck(both, (real, fake, weight, bias))
