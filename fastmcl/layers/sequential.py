"""`nn.Sequential` with fast paths that the engine switches on. Its layers and state keys stay PyTorch's own."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, pad

from fastmcl.layers.batch_norm import norm_in_groups, triton_batch_norm
from fastmcl.layers.strided import IMAGE_CHANNELS, is_strided, triton_doubled, triton_halved
from fastmcl.layers.sub_pixel import sub_pixel_convolution
from fastmcl.layers.switched import Switched

PADDED_CHANNELS = 8
"""cuDNN would pad fewer to this itself, in launches of its own."""


def _negative_slope(layer: nn.Module | None) -> float | None:
    if isinstance(layer, nn.LeakyReLU):
        return layer.negative_slope
    return 0.0 if isinstance(layer, nn.ReLU) else None


def _touches_the_image(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.stride == (2, 2) and layer.in_channels < IMAGE_CHANNELS
    return isinstance(layer, nn.ConvTranspose2d) and layer.out_channels < IMAGE_CHANNELS


def _with_zero_channels(x: Tensor) -> Tensor:
    return pad(x, (0, 0, 0, 0, 0, PADDED_CHANNELS - x.shape[1]))


def padded_convolution(x: Tensor, layer: Any) -> Tensor:
    """The same values as `layer(x)`, with zero channels added on the image's side."""
    weight = _with_zero_channels(layer.weight)
    if isinstance(layer, nn.Conv2d):
        return conv2d(_with_zero_channels(x), weight, layer.bias, layer.stride, layer.padding)
    y = conv_transpose2d(x, weight, None, layer.stride, layer.padding)[:, : layer.out_channels]
    return y if layer.bias is None else y + layer.bias.to(y.dtype)[:, None, None]


def _strided(x: Tensor, layer: Any, slope: float | None) -> tuple[Tensor, bool]:
    """The layer's output, and whether that has been through the activation after it."""
    if layer.transposed:
        return triton_doubled(x, layer.weight, layer.bias), False
    return triton_halved(x, layer.weight, layer.bias, 1.0 if slope is None else slope), slope is not None


class FusedSequential(nn.Sequential, Switched):
    """With `triton_norm`, training runs each BatchNorm and the ReLU or leaky ReLU after it as one op."""

    def _outermost(self, x: Tensor, layer: nn.Module) -> Tensor:
        if self.pad_channels:
            return padded_convolution(x, layer)
        return sub_pixel_convolution(x, layer) if self.sub_pixel else layer(x)

    def forward(self, x: Tensor, first_samples: int | None = None) -> Tensor:
        """With `first_samples`, that many samples and the rest each get their own BatchNorm statistics."""
        layers, activated = list(self), False
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            slope = _negative_slope(following)
            if activated:
                activated = False
            elif self.triton_convolution and is_strided(layer, x):
                x, activated = _strided(x, layer, slope)
            elif not isinstance(layer, nn.BatchNorm2d):
                x = self._outermost(x, layer) if _touches_the_image(layer) else layer(x)
            elif self.triton_norm and layer.training and slope is not None:
                x, activated = triton_batch_norm(x, layer, slope, first_samples), True
            else:
                x = norm_in_groups(x, layer, first_samples)
        return x
