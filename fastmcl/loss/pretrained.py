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
    """Turns an `nn.Conv2d`'s `[N, C, H, W]` input into `[N, C·kh·kw, H', W']` features, one row a window (im2col)."""

    channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    """Left, right, top and bottom."""
    padding_mode: str

    @staticmethod
    def of(layer: nn.Conv2d) -> "ConvInput":
        """The windows that `layer` slides over."""
        if layer.padding == "same":
            height, width = (step * (size - 1) for step, size in zip(layer.dilation, layer.kernel_size, strict=True))
        elif isinstance(layer.padding, str):
            height, width = 0, 0
        else:
            height, width = (2 * side for side in layer.padding)
        padding = width // 2, width - width // 2, height // 2, height - height // 2
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        return ConvInput(layer.in_channels, layer.kernel_size, layer.stride, layer.dilation, padding, mode)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != self.channels:
            raise ValueError(f"features must be [N, {self.channels}, H, W], as the Conv2d took; got {list(x.shape)}")
        if any(self.padding):
            x = pad(x, self.padding, self.padding_mode).to(x.dtype)  # Autocast widens some modes.
        height, width = (step * (size - 1) + 1 for step, size in zip(self.dilation, self.kernel_size, strict=True))
        if x.shape[2] < height or x.shape[3] < width:
            raise ValueError(f"features are {list(x.shape)} with padding, smaller than the {height}×{width} kernel")
        # The two common cases are views, whose backward pass launches nothing.
        if self.kernel_size == (1, 1) and self.stride == (1, 1):
            return x
        if (x.shape[2], x.shape[3]) == self.kernel_size:
            return x.flatten(1)[:, :, None, None]
        windows = x.unfold(2, height, self.stride[0]).unfold(3, width, self.stride[1])
        windows = windows[..., :: self.dilation[0], :: self.dilation[1]]
        return windows.permute(0, 1, 4, 5, 2, 3).flatten(1, 3)


class TrainedLayer(NamedTuple):
    """What defines a one-output layer's function."""

    weight: Tensor
    """`[1, F]`, as stored: before any spectral norm."""
    bias: Tensor | None
    spectral_norm: bool
    to_features: LinearInput | ConvInput


def _weight_under_spectral_norm(layer: nn.Module) -> Tensor | None:
    """The stored weight if either of torch's two spectral norms, and nothing else, acts on it."""
    if is_parametrized(layer, "weight"):
        chain = layer.get_submodule("parametrizations.weight")
        first, *others = chain.children()
        if type(first).__name__ == "_SpectralNorm" and first.dim == 0 and not others:
            return chain.get_parameter("original")
    elif hasattr(layer, "weight_u") and len(layer.get_buffer("weight_u")) == 1:
        return layer.get_parameter("weight_orig")
    return None


def read_layer(layer: nn.Module) -> TrainedLayer:
    """Describe `layer` without changing it. Raise a ValueError if heads could not compute what it does."""
    name = type(layer).__name__
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        raise ValueError(f"layer must be an nn.Linear or an nn.Conv2d; got {name}")
    if type(layer).forward not in (nn.Linear.forward, nn.Conv2d.forward):
        raise ValueError(f"layer is a {name} with a forward of its own, which the heads would not follow")
    normalised = _weight_under_spectral_norm(layer)
    stored = dict(layer.named_parameters(recurse=False))
    weight = stored.get("weight") if normalised is None else normalised
    if weight is None or (layer.bias is not None and "bias" not in stored):
        raise ValueError(
            "layer computes its weight or bias by something other than spectral norm, which the heads would lose. "
            "Remove it first, as torch.nn.utils.parametrize.remove_parametrizations does"
        )
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"layer is a {name} that has never been called, so it has no weights yet")
    if len(weight) != 1:
        raise ValueError(f"layer must have one output; got {len(weight)}")
    to_features = ConvInput.of(layer) if isinstance(layer, nn.Conv2d) else LinearInput()
    bias = None if layer.bias is None else layer.bias.detach()
    return TrainedLayer(weight.detach().flatten(1), bias, normalised is not None, to_features)


def perturbed_copies(weight: Tensor, heads: int, noise: float) -> Tensor:
    """`heads` rows whose mean is the `[1, F]` weight, each off by about `noise` times its size.

    Exact copies would tie on every sample, and a tie always goes to head 0.
    """
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    size = weight.square().mean().sqrt()
    size = torch.where(size > 0, size, weight.shape[1] ** -0.5)  # A layer that starts at zero must split too.
    offsets = torch.randn(heads, weight.shape[1], dtype=weight.dtype, device=weight.device)
    return weight + noise * size * (offsets - offsets.mean(dim=0))
