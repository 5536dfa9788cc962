"""BatchNorm with its leaky ReLU: the plain reference, and the Triton kernels as custom ops.

Both take an ordinary `nn.BatchNorm2d`, so its state keys stay PyTorch's. With `first_samples`, that many samples and
the rest are normalised apart, exactly as by two calls.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from fastmcl.device import as_current
from fastmcl.layers.operands import channels_last, refuse_second_derivative


def norm_in_groups(x: Tensor, norm: nn.Module, first_samples: int | None) -> Tensor:
    return norm(x) if first_samples is None else torch.cat([norm(x[:first_samples]), norm(x[first_samples:])])


def reference_batch_norm(
    x: Tensor, norm: nn.BatchNorm2d, negative_slope: float, first_samples: int | None = None
) -> Tensor:
    return leaky_relu(norm_in_groups(x, norm, first_samples), negative_slope)


@torch.library.custom_op("fastmcl::batch_norm", mutates_args=("running_mean", "running_var", "batches_tracked"))
def batch_norm_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches_tracked: Tensor,
    first_samples: int,
    momentum: float,
    eps: float,
    negative_slope: float,
) -> tuple[Tensor, Tensor]:
    from fastmcl_kernels import launch_norm_forward

    buffers = running_mean, running_var, batches_tracked
    with as_current(x.device):
        return launch_norm_forward(
            channels_last(x), weight, bias, *buffers, first_samples, momentum, eps, negative_slope
        )


@batch_norm_op.register_fake
def _output_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    groups = 1 if arguments[5] == x.shape[0] else 2
    statistics = x.new_empty((groups, 2, x.shape[1]), dtype=torch.float32)
    return torch.empty_like(x, memory_format=torch.channels_last), statistics


@torch.library.custom_op("fastmcl::batch_norm_backward", mutates_args=())
def batch_norm_backward_op(
    x: Tensor,
    grad_y: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    first_samples: int,
    negative_slope: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from fastmcl_kernels import launch_norm_backward

    with as_current(x.device):
        return launch_norm_backward(
            channels_last(x), channels_last(grad_y), weight, bias, statistics, first_samples, negative_slope
        )


@batch_norm_backward_op.register_fake
def _gradient_shapes(x: Tensor, grad_y: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x, memory_format=torch.channels_last), torch.empty_like(weight), torch.empty_like(bias)


class _BatchNorm(torch.autograd.Function):
    """An op that writes to its arguments cannot register a derivative of its own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, first_samples: int, negative_slope: float
    ) -> Tensor:
        buffers = norm.running_mean, norm.running_var, norm.num_batches_tracked
        y, statistics = batch_norm_op(x, weight, bias, *buffers, first_samples, norm.momentum, norm.eps, negative_slope)
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.settings = first_samples, negative_slope
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("BatchNorm")
        x, *others = ctx.saved_tensors
        return *batch_norm_backward_op(x, grad_y, *others, *ctx.settings), None, None, None


def triton_batch_norm(
    x: Tensor, norm: nn.BatchNorm2d, negative_slope: float, first_samples: int | None = None
) -> Tensor:
    """`reference_batch_norm` for an affine fp32 `norm` that is training and tracks its statistics."""
    samples, channels, height, width = x.shape
    sizes = [samples] if first_samples is None else [first_samples, samples - first_samples]
    if channels != norm.num_features or min(sizes) * height * width < 2:
        raise ValueError(
            f"BatchNorm needs {norm.num_features} channels, and more than one value of each in a group; "
            f"got groups of {sizes} samples of shape {[channels, height, width]}"
        )
    return _BatchNorm.apply(channels_last(x), norm.weight, norm.bias, norm, sizes[0], negative_slope)
