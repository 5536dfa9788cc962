"""StyleGAN2's modulated convolution, and its styles' way to it: a layer at a time, or for many layers at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, pad

from fastmcl.layers.low_pass import LowPass
from fastmcl.models.stylegan2.equalised import Linear


class Modulation(NamedTuple):
    """What each sample's style does to a layer."""

    scales: Tensor
    """`[N, inputs]`."""
    inverse_norms: Tensor | None
    """`[N, outputs]`, if it demodulates."""


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype)[..., None, None]


def _demodulated(scales: Tensor, squares: Tensor) -> Modulation:
    """`squares` is `[outputs, inputs]`: each filter's squared norm. Both may be stacked over layers."""
    scales = scales / scales.detach().abs().amax(-1, keepdim=True)  # It cancels below, and spares fp16.
    return Modulation(scales, (scales.square() @ squares.mT + 1e-8).rsqrt())


class ModulatedConv(nn.Module):
    """Each sample's own weights, computed by scaling its input and output round one shared convolution."""

    def __init__(
        self, latent: int, inputs: int, outputs: int, kernel: int, *, demodulate: bool, up: bool = False
    ) -> None:
        super().__init__()
        self.affine = Linear(latent, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.gain, self.demodulate = 1 / math.sqrt(inputs * kernel**2), demodulate
        self.low_pass = LowPass(outputs, padding=1, gain=4.0) if up else None

    def squares(self) -> Tensor:
        return (self.weight * self.gain).square().sum((2, 3))

    def modulation(self, style: Tensor) -> Modulation:
        with torch.autocast(style.device.type, enabled=False):
            scales = self.affine(style)
            return _demodulated(scales, self.squares()) if self.demodulate else Modulation(scales, None)

    def forward(self, x: Tensor, modulation: Modulation) -> Tensor:
        x, weight = x * per_channel(modulation.scales, x), self.weight * self.gain
        if self.low_pass is None:
            x = conv2d(x, weight, padding=weight.shape[2] // 2)
        else:
            x = self.low_pass(conv_transpose2d(x, weight.transpose(0, 1), stride=2))
        return x if modulation.inverse_norms is None else x * per_channel(modulation.inverse_norms, x)


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Each padded with zeros to the largest."""
    largest = [max(tensor.shape[axis] for tensor in tensors) for axis in range(tensors[0].ndim)]
    padded = []
    for tensor in tensors:
        after = [size - own for size, own in zip(largest, tensor.shape, strict=True)]
        padded.append(pad(tensor, [side for more in reversed(after) for side in (0, more)]) if any(after) else tensor)
    return torch.stack(padded)


def modulations(layers: list[ModulatedConv], styles: Tensor, batched: bool) -> list[Modulation]:
    """From `[N, layers, latent]` styles. For `batched`, all of the layers must demodulate, or none."""
    if not batched:
        return [layer.modulation(style) for layer, style in zip(layers, styles.unbind(1), strict=True)]
    with torch.autocast(styles.device.type, enabled=False):
        weights = _stacked([layer.affine.weight for layer in layers])
        biases = _stacked([layer.affine.bias for layer in layers])
        # With the weights on the left, their gradients come in their own layout and need no copy.
        scales = (weights @ (styles.permute(1, 2, 0) * layers[0].affine.gain)).mT.contiguous() + biases[:, None]
        if not layers[0].demodulate:
            return [
                Modulation(row[:, : layer.weight.shape[1]], None)
                for layer, row in zip(layers, scales.unbind(), strict=True)
            ]
        scales, inverse_norms = _demodulated(scales, _stacked([layer.squares() for layer in layers]))
    assert inverse_norms is not None
    return [
        Modulation(inputs[:, : layer.weight.shape[1]], outputs[:, : layer.weight.shape[0]])
        for layer, inputs, outputs in zip(layers, scales.unbind(), inverse_norms.unbind(), strict=True)
    ]
