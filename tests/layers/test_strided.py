"""The Triton 4×4 convolutions against torch's, in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d, conv_transpose2d, leaky_relu

from fastmcl.layers.sequential import FusedSequential
from fastmcl.layers.strided import double_op, halve_image_op, image_gradient_op, triton_doubled, triton_halved
from fastmcl.models import light

SHAPES = [(1, 1, 1, 1, 1), (3, 5, 3, 5, 3), (2, 70, 4, 2, 4), (9, 16, 5, 4, 1), (3, 7, 2, 3, 5), (2, 80, 3, 3, 136)]
"""Samples, features, the small side's height and width, and channels."""
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


@pytest.fixture(autouse=True)
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def operands(shape, dtype, device):
    samples, features, height, width, channels = shape
    shapes = (samples, features, height, width), (samples, channels, 2 * height, 2 * width), (features, channels, 4, 4)
    return [torch.randn(each, device=device).to(dtype) for each in shapes]


def assert_same(function, reference, inputs, upstream, dtype):
    results = []
    for call, cast in ((function, lambda x: x), (reference, torch.Tensor.double)):
        leaves = [cast(x).detach().requires_grad_() for x in inputs]
        y = call(*leaves)
        results.append([y, *torch.autograd.grad(y, leaves, cast(upstream))])
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape and (found - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", SHAPES)
def test_doubling(shape, dtype, device):
    small, large, weight = operands(shape, dtype, device)
    inputs = small, weight, torch.randn(shape[4], device=device)
    assert_same(triton_doubled, lambda *x: conv_transpose2d(*x, 2, 1), inputs, large, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("slope", [0.0, 0.25, 1.0])
def test_halving(shape, dtype, slope, device):
    small, large, weight = operands(shape, dtype, device)
    bias = torch.randn(shape[1], device=device)
    small *= conv2d(large.double(), weight.double(), bias.double(), 2, 1).abs() > 0.1  # Away from the kink.
    plain = lambda *x: leaky_relu(conv2d(*x, 2, 1), slope)  # noqa: E731
    assert_same(lambda *x: triton_halved(*x, slope), plain, (large, weight, bias), small, dtype)


def test_a_program_adds_up_several_tiles(device, monkeypatch):
    from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS

    monkeypatch.setitem(LAUNCH_SETTINGS, "image_gradient", LAUNCH_SETTINGS["image_gradient"] | {"programs": 2})
    small, large, weight = operands((7, 6, 9, 10, 3), torch.float32, device)
    plain = lambda *x: conv2d(*x, None, 2, 1)  # noqa: E731
    assert_same(lambda *x: triton_halved(*x, None), plain, (large, weight), small, torch.float32)


@pytest.mark.parametrize("channels", [1, 3])
def test_opcheck(channels, device):
    small, large, weight = operands((2, 6, 3, 2, channels), torch.float32, device)
    torch.library.opcheck(double_op, (small, weight))
    torch.library.opcheck(halve_image_op, (large, weight, None, 0.2))
    torch.library.opcheck(image_gradient_op, (large, small))


@pytest.mark.parametrize("side", [8, 10], ids=["even", "an odd side on the way"])
def test_a_sequence_takes_only_the_layers_that_fit(side, device):
    plain = nn.Sequential(
        *(nn.Conv2d(3, 6, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(6, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1)),
        *(nn.ConvTranspose2d(8, 6, 4, 2, 1, 1), nn.ConvTranspose2d(6, 6, 4, 2, 1, groups=2)),
        *(nn.ConvTranspose2d(6, 3, 4, 2, 1), nn.ReLU()),
    ).to(device)
    fused, x = FusedSequential(*copy.deepcopy(plain)), torch.randn(2, 3, side, side, device=device)
    fused.triton_convolution = True
    outputs = [network(x) for network in (plain, fused)]
    pairs = zip(outputs, (plain, fused), strict=True)
    gradients = [torch.autograd.grad(y.square().mean(), [*network.parameters()]) for y, network in pairs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)


def test_a_second_derivative_is_refused(device):
    small, large, weight = (x.requires_grad_() for x in operands((2, 6, 3, 2, 3), torch.float32, device))
    for y in (triton_doubled(small, weight, None), triton_halved(large, weight, None)):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(y.sum(), weight, create_graph=True)


def test_the_light_generator_enlarges_as_by_nearest_neighbours(device):
    generator, noise = light.Generator(6, (3, 20, 16), 1).to(device), torch.randn(3, 6, device=device)
    results = []
    for generator.triton_convolution in (False, True):
        images = generator(noise)
        results.append([images, *torch.autograd.grad(images.square().sum(), [*generator.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
