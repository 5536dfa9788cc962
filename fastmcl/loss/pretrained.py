"""Reading a trained one-output layer, so that heads can start at its function and take its input."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.parametrize import is_parametrized

SPLIT_NOISE = 0.01
"""How far apart the heads start when a run takes them from one trained output, relative to its size."""


@dataclass(frozen=True)
class LinearInput:
    """Turns an `nn.Linear`'s `[N, *, F]` input into the heads' `[N, F, *]` features."""

    def __call__(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if x.ndim > 2 else x


@dataclass(frozen=True)
class ConvInput:
    """Turns a convolution's `[N, C, *size]` input into `[N, C·kernel, *size']` features, one row a window (im2col)."""

    channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    """Left and right, then for a `Conv2d` top and bottom."""
    padding_mode: str

    @staticmethod
    def of(layer: nn.Conv1d | nn.Conv2d) -> "ConvInput":
        """The windows that `layer` slides over."""
        if layer.padding == "same":
            totals = [step * (size - 1) for step, size in zip(layer.dilation, layer.kernel_size, strict=True)]
        elif isinstance(layer.padding, str):
            totals = [0] * len(layer.kernel_size)
        else:
            totals = [2 * side for side in layer.padding]
        padding = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        return ConvInput(layer.in_channels, layer.kernel_size, layer.stride, layer.dilation, padding, mode)

    def __call__(self, x: Tensor) -> Tensor:
        dims = len(self.kernel_size)
        if x.ndim != 2 + dims or x.shape[1] != self.channels:
            shape = f"[N, {self.channels}, {'L' if dims == 1 else 'H, W'}]"
            raise ValueError(f"features must be {shape}, as the Conv{dims}d took; got {list(x.shape)}")
        if any(self.padding):
            x = pad(x, self.padding, self.padding_mode).to(x.dtype)  # Autocast widens some modes.
        spans = [step * (size - 1) + 1 for step, size in zip(self.dilation, self.kernel_size, strict=True)]
        if any(size < span for size, span in zip(x.shape[2:], spans, strict=True)):
            kernel = "×".join(map(str, spans))
            raise ValueError(f"features are {list(x.shape)} with padding, smaller than the {kernel} kernel")
        # The two common cases are views, whose backward pass launches nothing.
        if self.kernel_size == self.stride == (1,) * dims:
            return x
        if tuple(x.shape[2:]) == self.kernel_size:
            return x.reshape(x.shape[0], -1, *[1] * dims)
        for axis in range(dims):
            x = x.unfold(2 + axis, spans[axis], self.stride[axis])
        windows = x[(slice(None),) * (2 + dims) + tuple(slice(None, None, step) for step in self.dilation)]
        return windows.permute(0, 1, *range(2 + dims, 2 + 2 * dims), *range(2, 2 + dims)).flatten(1, 1 + dims)


class TrainedLayer(NamedTuple):
    """What defines a one-output layer's function."""

    weight: Tensor
    """`[1, F]`, as stored: before any spectral norm or weight norm."""
    bias: Tensor | None
    spectral_norm: bool
    gain: Tensor | None
    """`[1]`: the length that weight norm gives the weight."""
    to_features: LinearInput | ConvInput


def _stored_weight(layer: nn.Module) -> tuple[Tensor | None, bool, Tensor | None]:
    """The stored weight, whether spectral norm acts on it, and weight norm's gain. Torch has two forms of each norm.

    The weight is None if anything else, or more than one thing, acts on it.
    """
    stored = dict(layer.named_parameters(recurse=False))
    if is_parametrized(layer, "weight"):
        chain = layer.get_submodule("parametrizations.weight")
        first, *others = chain.children()
        if type(first).__name__ == "_SpectralNorm" and first.dim == 0 and not others:
            return chain.get_parameter("original"), True, None
        if type(first).__name__ == "_WeightNorm" and not others:
            return chain.get_parameter("original1"), False, chain.get_parameter("original0")
    elif hasattr(layer, "weight_u") and len(layer.get_buffer("weight_u")) == 1:
        return layer.get_parameter("weight_orig"), True, None
    elif "weight_g" in stored:
        return stored.get("weight_v"), False, stored["weight_g"]
    return stored.get("weight"), False, None


def read_layer(layer: nn.Module) -> TrainedLayer:
    """Describe `layer` without changing it. Raise a ValueError if heads could not compute what it does."""
    name = type(layer).__name__
    if not isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
        raise ValueError(f"layer must be an nn.Conv1d, an nn.Linear or an nn.Conv2d; got {name}")
    if type(layer).forward not in (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward):
        raise ValueError(f"layer is a {name} with a forward of its own, which the heads would not follow")
    weight, spectral_norm, gain = _stored_weight(layer)
    if weight is None or (layer.bias is not None and "bias" not in dict(layer.named_parameters(recurse=False))):
        raise ValueError(
            "layer computes its weight or bias by something other than spectral norm or weight norm, which the heads "
            "would lose. Remove it first, as torch.nn.utils.parametrize.remove_parametrizations does"
        )
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"layer is a {name} that has never been called, so it has no weights yet")
    if len(weight) != 1:
        raise ValueError(f"layer must have one output; got {len(weight)}")
    if gain is not None and gain.numel() != 1:
        raise ValueError(f"layer's weight norm must have one gain, as with dim=0; got {gain.numel()}")
    to_features = LinearInput() if isinstance(layer, nn.Linear) else ConvInput.of(layer)
    bias, gain = (None if x is None else x.detach().flatten() for x in (layer.bias, gain))
    return TrainedLayer(weight.detach().flatten(1), bias, spectral_norm, gain, to_features)


def perturbed_copies(weight: Tensor, heads: int, noise: float) -> Tensor:
    """`heads` rows whose mean is the `[1, F]` weight, each off by about `noise` times its size.

    Exact copies would tie on every sample, and a tie always goes to head 0.
    """
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    size = weight.square().mean().sqrt()
    size = torch.where(size > 0, size, weight.shape[1] ** -0.5)  # A layer that starts at zero must split too.
    offsets = torch.randn(heads, weight.shape[1], dtype=weight.dtype, device=weight.device)
    return weight + noise * size * (offsets - offsets.mean(dim=0))
