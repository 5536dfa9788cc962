import copy
import math

import pytest
import torch
from torch import nn

from fastmcl.bench.check.kernels import TABLE_13_NORMS
from fastmcl.config.resolve import load_config
from fastmcl.layers.batch_norm import batch_norm_backward_op, batch_norm_op, reference_batch_norm, triton_batch_norm
from fastmcl.layers.sequential import FusedSequential
from fastmcl.models.dcgan import Discriminator, Generator
from fastmcl_kernels import batch_norm as kernels
from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS

FULL_GRID = 128
"""An H100 has 132 SMs. On the smallest activation, 128 programs were measured quicker than 256."""
KERNELS = [getattr(kernels, f"norm_{part}_kernel") for part in ("moments", "forward", "sums", "backward")]
ROUNDING = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def trained_norm(channels, device):
    norm = nn.BatchNorm2d(channels, momentum=0.3, eps=1e-3)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    return norm.to(device)


def results(function, x, norm, upstream, *settings):
    x = x.detach().requires_grad_()
    y = function(x, norm, *settings)
    gradients = torch.autograd.grad(y, (x, norm.weight, norm.bias), upstream.to(y.dtype))
    return dict(zip(("y", "x", "weight", "bias"), (y, *gradients), strict=True)) | dict(norm.named_buffers())


def assert_matches_float64(x, slope, first_samples, fp32_tolerance=2e-6):
    norm, upstream = trained_norm(x.shape[1], x.device), torch.randn_like(x)
    expected = results(reference_batch_norm, x.double(), copy.deepcopy(norm).double(), upstream, slope, first_samples)
    found = results(triton_batch_norm, x, norm, upstream, slope, first_samples)
    assert found["y"].dtype == found["x"].dtype == x.dtype and found["weight"].dtype == torch.float32
    for name, value in expected.items():
        tolerance = max(ROUNDING[x.dtype] if name in ("y", "x") else 0, fp32_tolerance)
        assert (found[name] - value).abs().max() <= tolerance * value.abs().max(), name


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(
    ("shape", "slope", "first_samples"),
    [((3, 1, 2, 1), 0.2, None), ((5, 37, 7, 9), 0.0, None), ((7, 40, 9, 9), 0.2, 2), ((6, 5, 3, 3), 0.2, 5)],
)
def test_against_float64(shape, slope, first_samples, dtype, device):
    x = torch.randn(shape, device=device) * 3 + 1
    x[:first_samples] += 2
    assert_matches_float64(x.to(dtype), slope, first_samples)


@pytest.mark.parametrize("limit", [{"reducing_programs": 6}, {"partial_cells": 32}])
def test_programs_that_walk_several_tiles(limit, device, monkeypatch):
    for name in ("norm_forward", "norm_backward"):
        monkeypatch.setitem(LAUNCH_SETTINGS, name, LAUNCH_SETTINGS[name] | limit | {"rewriting_programs": 4})
    x = torch.randn(11, 32, 13, 13, device=device) + torch.arange(11, device=device)[:, None, None, None]
    assert_matches_float64(x, 0.2, 4)


@pytest.mark.parametrize(("shape", "first"), [*TABLE_13_NORMS, ((128, 32, 32, 32), 128), ((130, 64, 32, 32), 130)])
def test_every_launch_fills_an_h100(shape, first, monkeypatch):
    grids = []
    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "run", lambda *_, grid, **__: grids.append(grid))
    x, vector = torch.empty(shape, device="meta"), torch.empty(shape[1], device="meta")
    _, statistics = kernels.launch_norm_forward(x, *[vector] * 5, first, 0.1, 1e-5, 0.2)
    kernels.launch_norm_backward(x, x, vector, vector, statistics, first, 0.2)
    assert len(grids) == 4 and min(map(math.prod, grids)) >= FULL_GRID, grids


def test_those_are_the_shapes_of_table_13():
    config, seen = load_config("benchmark"), set()
    size, channels, width = config.data.size, config.data.channels, config.model.width
    reals, fakes = config.train.batch, config.train.latent_batch
    with torch.device("meta"):
        generator, body = Generator(8, size, channels, width), Discriminator(size, channels, width)
        for layer in (*generator.modules(), *body.modules()):
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(lambda _, inputs: seen.add(tuple(inputs[0].shape)))
        body(generator(torch.empty(fakes, 8)))
        body(torch.empty(reals + fakes, channels, size, size))
    assert {(shape, fakes if shape[0] == fakes else reals) for shape in seen} == set(TABLE_13_NORMS)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "first"), TABLE_13_NORMS)
def test_the_shapes_of_table_13(shape, first, device):
    # A slope of 1, since among millions of values one lies within rounding of the kink.
    assert_matches_float64(torch.randn(shape, device=device, dtype=torch.bfloat16), 1.0, first % shape[0] or None, 2e-5)


def test_a_large_mean_costs_the_variance_no_digits(device):
    x, norm = torch.randn(8, 4, 16, 16, device=device) + 3000, nn.BatchNorm2d(4, momentum=1.0, device=device)
    triton_batch_norm(x, norm, 0.2)
    torch.testing.assert_close(norm.running_var.double(), x.double().var((0, 2, 3)), rtol=1e-4, atol=0)


def test_a_nan_reaches_its_own_channel_and_group_only(device):
    x = torch.randn(4, 3, 2, 2, device=device)
    x[3, 1, 0, 0] = torch.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[2:, 1] = True
    assert torch.equal(triton_batch_norm(x, trained_norm(3, device), 0.0, 2).isnan(), expected)


def test_what_it_cannot_do_raises(device):
    x, norm = torch.randn(3, 4, 1, 1, device=device, requires_grad=True), trained_norm(4, device)
    with pytest.raises(ValueError, match="more than one value"):
        triton_batch_norm(x, norm, 0.2, 1)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(triton_batch_norm(x, norm, 0.2).sum(), x, create_graph=True)


def test_opcheck(device):
    x, norm = torch.randn(4, 3, 2, 2, device=device), trained_norm(3, device).requires_grad_(False)
    forward = x, norm.weight, norm.bias, *norm.buffers(), 1, 0.1, 1e-5, 0.2
    torch.library.opcheck(batch_norm_op, forward)
    statistics = batch_norm_op(*forward)[1]
    torch.library.opcheck(batch_norm_backward_op, (x, torch.randn_like(x), norm.weight, norm.bias, statistics, 1, 0.2))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("last_bias", [False, True])
def test_the_fast_paths_of_a_sequence_change_nothing(channels, last_bias, device):
    plain = nn.Sequential(
        *(nn.Conv2d(channels, 6, 4, 2, 1), nn.BatchNorm2d(6), nn.LeakyReLU(0.2), nn.BatchNorm2d(6)),
        *(nn.BatchNorm2d(6), nn.ReLU(), nn.ConvTranspose2d(6, channels, 4, 2, 1, bias=last_bias)),
    ).to(device)
    fused, x = FusedSequential(*copy.deepcopy(plain)), torch.randn(5, channels, 8, 8, device=device)
    fused.triton_norm = fused.pad_channels = True
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = torch.cat([plain(x[:2]), plain(x[2:])]), fused(x, first_samples=2)
        gradients = [
            torch.autograd.grad(y.square().mean(), [*net.parameters()])
            for y, net in zip(outputs, (plain, fused), strict=True)
        ]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*gradients)
        torch.testing.assert_close(fused.state_dict(), plain.state_dict())
        torch.testing.assert_close(fused.eval()(x), plain.eval()(x))
