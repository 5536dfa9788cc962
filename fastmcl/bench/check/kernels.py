"""Each Triton kernel that a run would use, against its plain reference in float64."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, leaky_relu

from fastmcl.bench.check.finding import Finding, relative_error, worst
from fastmcl.config import Config
from fastmcl.device import is_cuda
from fastmcl.engine.config import DTYPES, EngineConfig
from fastmcl.engine.triton_adam import FlatWeights, TritonAdam
from fastmcl.layers.batch_norm import reference_batch_norm, triton_batch_norm
from fastmcl.layers.low_pass import LowPass
from fastmcl.layers.strided import IMAGE_CHANNELS, triton_doubled, triton_halved
from fastmcl.loss.config import Backend, LossConfig
from fastmcl.loss.functional import discriminator_loss, generator_loss

Results = dict[str, Tensor]
Pair = tuple[Results, Results]
"""What the kernels gave, and what their reference gave."""
FP32_ERROR = 1e-4
NEAR = 1e-4
HOST = torch.device("cpu")
"""Where the references run by default, so that they take none of a small GPU's memory."""
TABLE_13_NORMS = [
    *(((128, 64 << stage, 32 >> stage, 32 >> stage), 128) for stage in range(4)),
    *(((192, 64 << stage, 32 >> stage, 32 >> stage), 64) for stage in range(1, 4)),
]
"""Each BatchNorm input of the `benchmark` step, with the samples in its first group."""
TABLE_13_CONVOLUTIONS = [
    ((128, 64 << stage, 32 >> stage, 32 >> stage), 32 << stage if stage else 3) for stage in range(4)
]
"""The small side of each of its convolutions, with the channels of the large side."""
FILTERS: dict[str, dict[str, Any]] = {
    "blurred": {"padding": 2},
    "blurred and trimmed": {"padding": 1},
    "halved": {"padding": 1, "stride": 2},
    "doubled": {"padding": 1, "stride": 2, "transposed": True, "gain": 4.0},
}
"""The kinds of filter in StyleGAN2. Each one's derivative is another of them."""


def _near_a_branch(logits: Tensor, experts: int) -> Tensor:
    """The rows for which rounding could choose another expert, or the other side of the hinge."""
    ranked = logits.sort(descending=True).values
    gaps = torch.cat([ranked.diff()[:, experts - 1 : experts], logits.abs() - 1], dim=1)
    return (gaps.abs() < NEAR).any(1)


def loss_pair(
    shape: tuple[int, int, int, int], loss: LossConfig, device: torch.device, dtype: torch.dtype, exact_on: torch.device
) -> Pair:
    """`shape` is the real rows, the fake rows, F and M."""
    *rows, width, heads = shape
    loss = dataclasses.replace(loss, gamma=0.01, lcnn_real=0.02, lcnn_fake=0.03)
    real, fake = (torch.randn(count, width, device=device, dtype=dtype) for count in rows)
    weight = (torch.randn(heads, width, device=device) / width**0.5).to(dtype).float()
    bias = torch.randn(heads, device=device)
    for features in (real, fake):
        features[_near_a_branch(features.float() @ weight.T + bias, loss.experts)] = 0
    inputs = real, fake, weight, bias
    exact = tuple(x.to(exact_on).double() for x in inputs)
    return _loss_results(inputs, loss, "triton"), _loss_results(exact, loss, "torch")


def _loss(config: Config, device: torch.device, dtype: torch.dtype) -> Iterator[Pair]:
    # The second shape spreads the terms over many programs.
    for rows, width in [(64, 8192), (8192, 128)] if is_cuda(device) else [(16, 96)]:
        yield loss_pair((rows, 2 * rows, width, config.model.heads), config.loss.to_config(), device, dtype, HOST)


def _loss_results(inputs: tuple[Tensor, ...], loss: LossConfig, backend: Backend) -> Results:
    real, fake, weight, bias = leaves = [x.detach().requires_grad_() for x in inputs]
    first = discriminator_loss(real, fake, weight, bias, loss, backend=backend)
    second = generator_loss(fake, weight, bias, loss, log_share=first.log_share, backend=backend)
    names = "real gradient", "fake gradient", "weight gradient", "bias gradient"
    scale = 1 if loss.reduction == "sum" else len(fake)  # Or a large batch's gradients would underflow in fp16.
    results = dict(zip(names, torch.autograd.grad(scale * first.loss, leaves), strict=True))
    results |= {"loss": first.loss, "generator's gradient": torch.autograd.grad(scale * second.loss, fake)[0]}
    return {f"{name}, {len(real)} rows": value for name, value in results.items()}


def norm_pair(
    shape: tuple[int, ...], first_samples: int, device: torch.device, dtype: torch.dtype, exact_on: torch.device
) -> Pair:
    x, upstream = torch.randn(2, *shape, device=exact_on).mul_(2).add_(1).to(dtype)
    start, first = nn.BatchNorm2d(shape[1], device=exact_on), first_samples if first_samples < len(x) else None
    nn.init.normal_(start.weight)
    # A value within rounding of the kink may fall on either side, so those near it get no gradient.
    upstream *= reference_batch_norm(x.float(), copy.deepcopy(start), 1.0, first).abs() > NEAR

    def results(function: Callable[..., Tensor], x: Tensor, norm: nn.BatchNorm2d) -> Results:
        x = x.detach().requires_grad_()
        y = function(x, norm, 0.2, first)
        gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], upstream.to(y))
        names = "output", "input gradient", "weight gradient", "bias gradient"
        return dict(zip(names, (y, *gradients), strict=True)) | dict(norm.named_buffers())

    found = results(triton_batch_norm, x.to(device), copy.deepcopy(start).to(device))
    return found, results(reference_batch_norm, x.double(), start.double())


def _batch_norm(config: Config, device: torch.device, dtype: torch.dtype) -> Iterator[Pair]:
    shapes = [((128, 64, 16, 16), 128), ((192, 256, 8, 8), 64)] if is_cuda(device) else [((6, 8, 4, 4), 2)]
    return (norm_pair(*shape, device, dtype, HOST) for shape in shapes)


def convolution_pair(
    shape: tuple[int, ...], channels: int, device: torch.device, dtype: torch.dtype, exact_on: torch.device
) -> Pair:
    """`shape` is the small side's, and `channels` the large side's. What cuDNN does in their place is left out."""
    samples, features, height, width = shape
    shapes = shape, (samples, channels, 2 * height, 2 * width), (features, channels, 4, 4), (features,)
    small, large, weight, bias = (torch.randn(each, device=exact_on).to(dtype) for each in shapes)

    def results(doubled: Callable[..., Tensor], halved: Callable[..., Tensor], *inputs: Tensor) -> Results:
        small, large, weight, bias = (x.detach().requires_grad_() for x in inputs)
        found = {"doubled": doubled(small, weight, None)}
        if channels <= IMAGE_CHANNELS:
            found["halved"] = halved(large, weight, bias, 0.2)
            found["weight gradient"] = torch.autograd.grad(found["doubled"], weight, large)[0]
        return {f"{name}, {channels} channels": value for name, value in found.items()}

    plain = (
        lambda x, weight, bias: conv_transpose2d(x, weight, bias, 2, 1),
        lambda x, weight, bias, slope: leaky_relu(conv2d(x, weight, bias, 2, 1), slope),
    )
    inputs = small, large, weight, bias
    found = results(triton_doubled, triton_halved, *(x.to(device) for x in inputs))
    return found, results(*plain, *(x.double() for x in inputs))


def _convolutions(config: Config, device: torch.device, dtype: torch.dtype) -> Iterator[Pair]:
    shapes = TABLE_13_CONVOLUTIONS if is_cuda(device) else [((2, 8, 3, 4), 3), ((2, 8, 3, 4), 6)]
    return (convolution_pair((5, *shape[1:]), channels, device, dtype, HOST) for shape, channels in shapes)


def filter_pair(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, exact_on: torch.device) -> Pair:
    x = torch.randn(shape, device=exact_on, dtype=dtype)
    found, expected = {}, {}
    for name, options in FILTERS.items():
        layer = LowPass(shape[1], **options).to(exact_on)
        expected[name] = layer(x.double())
        layer.triton_filter = True
        found[name] = layer(x.to(device))
    return found, expected


def _filters(config: Config, device: torch.device, dtype: torch.dtype) -> Iterator[Pair]:
    shapes = [(2, 64, 66, 66), (2, 3, 130, 130)] if is_cuda(device) else [(1, 3, 6, 6)]
    return (filter_pair(shape, device, dtype, HOST) for shape in shapes)


def adam_pair(betas: tuple[float, float], device: torch.device, dtype: torch.dtype) -> Pair:
    layer = nn.Linear(3000 if is_cuda(device) else 30, 101, device=device)
    average, exact, exact_average = copy.deepcopy(layer), copy.deepcopy(layer).double(), layer.weight.detach().double()
    flat = FlatWeights({"layer": layer}, {"layer": average}, None if dtype == torch.float32 else dtype)
    settings: dict[str, Any] = {"lr": 0.01, "betas": betas}
    group = {"params": list(layer.parameters()), "networks": ["layer"] * 2, "average_decay": 0.9, **settings}
    optimizer, reference = TritonAdam([group], flat), torch.optim.Adam(exact.parameters(), **settings)
    flat.keep_gradients_narrow()
    for _ in range(5):
        layer.weight.grad, layer.bias.grad = torch.randn_like(layer.weight, dtype=dtype), torch.randn_like(layer.bias)
        exact.weight.grad, exact.bias.grad = layer.weight.grad.double(), layer.bias.grad.double()
        optimizer.step(torch.tensor(1000, device=device), ["layer"])
        reference.step()
        exact_average.lerp_(exact.weight.detach(), 0.1)
    found = {"weight": layer.weight, "bias": layer.bias, "average": average.weight}
    with flat.copies_in_use():
        found["16-bit copy"] = layer.weight
    return found, {"weight": exact.weight, "bias": exact.bias, "average": exact_average, "16-bit copy": exact.weight}


def _adam(config: Config, device: torch.device, dtype: torch.dtype) -> Iterator[Pair]:
    yield adam_pair((config.optimizer.beta1, config.optimizer.beta2), device, dtype)


def compared(name: str, pairs: Iterable[Pair], remedy: str = "") -> Finding:
    errors = (
        (key, relative_error(value, expected[key]), _allowed(value))
        for found, expected in pairs
        for key, value in found.items()
    )
    return worst(name, errors, remedy)


def check_kernels(config: Config, engine_config: EngineConfig) -> Iterator[Finding]:
    for name, in_use, pairs, remedy in (
        ("loss kernels", engine_config.triton, _loss, "loss.backend=torch"),
        ("BatchNorm kernels", engine_config.triton_norm, _batch_norm, "engine.triton_norm=false"),
        ("convolution kernels", engine_config.triton_convolution, _convolutions, "engine.triton_convolution=false"),
        ("filter kernel", engine_config.triton_filter, _filters, "engine.triton_filter=false"),
        ("Adam kernel", engine_config.triton_adam, _adam, "engine.triton_adam=false"),
    ):
        if not in_use:
            yield Finding(name, remark="not in use")
            continue
        torch.manual_seed(0)
        yield compared(name, pairs(config, engine_config.device, DTYPES[engine_config.precision]), remedy)


def _allowed(value: Tensor) -> float:
    """A 16-bit result may also be off by its rounding."""
    return FP32_ERROR + (torch.finfo(value.dtype).eps if value.dtype.itemsize == 2 else 0)
