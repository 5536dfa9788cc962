"""StyleGAN2's layers with an equalised learning rate, and its activation."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, hardtanh, leaky_relu, linear
from torch.nn.utils.parametrize import register_parametrization


def activate(x: Tensor, gain: float = 1.0, clamp: float = 0.0) -> Tensor:
    """Leaky ReLU, scaled to keep the variance, and held within ±`clamp` unless that is 0."""
    x = leaky_relu(x, 0.2) * (math.sqrt(2) * gain)
    return hardtanh(x, -clamp, clamp) if clamp else x


class Linear(nn.Module):
    """Weights are stored at unit scale and multiplied at each use, so that Adam moves every layer equally fast."""

    def __init__(self, inputs: int, outputs: int, lr_multiplier: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / lr_multiplier)
        self.bias = nn.Parameter(torch.full((outputs,), bias / lr_multiplier))
        self.gain, self.lr_multiplier = lr_multiplier / math.sqrt(inputs), lr_multiplier

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight * self.gain, self.bias * self.lr_multiplier)


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.gain, self.stride = 1 / math.sqrt(inputs * kernel**2), stride
        self.padding = kernel // 2 if stride == 1 else 0  # The filter before a strided one has padded already.

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight * self.gain, self.bias, self.stride, self.padding)


class _Gain(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight / math.sqrt(weight.shape[1])


def equalise(layer: Any) -> None:
    """Give a layer shaped like `nn.Linear`, such as the heads, the same treatment."""
    nn.init.normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    register_parametrization(layer, "weight", _Gain())
