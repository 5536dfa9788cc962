"""DCGAN's outermost convolutions on a CPU, which is slow to write an image's few channels.

A transposed 4×4 convolution of stride 2 is an ordinary 2×2 one with four times the channels, one set for each pixel of
a 2×2 block (Shi et al., 2016). Those fill the processor's vectors. The same goes for the first layer's input gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from fastmcl.layers.convolution import Geometry, convolve, directly


def _by_sub_pixels(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if not geometry.transposed:
        return directly(x, weight, geometry)
    inputs, channels = weight.shape[:2]
    filters = weight.view(inputs, channels, 2, 2, 2, 2).flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    blocks = conv2d(x, filters, padding=1).permute(0, 2, 3, 1)
    samples, rows, columns, _ = blocks.shape
    pixels = blocks.unflatten(3, (2, -1)).transpose(2, 3).reshape(samples, 2 * rows, 2 * columns, channels)
    return pixels[:, 1:-1, 1:-1].permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)


def sub_pixel_convolution(x: Tensor, layer: Any) -> Tensor:
    """The same values as `layer(x)`, for a 4×4 convolution that halves even sides, or a transposed one that doubles."""
    return convolve(
        x, layer.weight, layer.bias, Geometry([2, 2], [1, 1], [1, 1], layer.transposed, [0, 0], 1), _by_sub_pixels
    )
