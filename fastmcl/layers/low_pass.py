"""StyleGAN2's resampling filter: a depthwise convolution, and the Triton kernel as a custom op."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d

from fastmcl.device import as_current
from fastmcl.layers.switched import Switched

TAPS = (1.0, 3.0, 3.0, 1.0)


def _empty_output(x: Tensor, gain: float, stride: int, padding: int, doubles: bool) -> Tensor:
    sides = [2 * side if doubles else (side + 2 * padding - len(TAPS)) // stride + 1 for side in x.shape[2:]]
    return torch.empty((*x.shape[:2], *sides), dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


@torch.library.custom_op("fastmcl::low_pass", mutates_args=())
def low_pass_op(x: Tensor, gain: float, stride: int, padding: int, doubles: bool) -> Tensor:
    from fastmcl_kernels.low_pass import launch_low_pass

    y = _empty_output(x, gain, stride, padding, doubles)
    with as_current(x.device):
        launch_low_pass(x.contiguous(memory_format=torch.channels_last), y, gain, stride, padding, doubles)
    return y


low_pass_op.register_fake(_empty_output)


class _Filtering(torch.autograd.Function):
    """Its own adjoint is its derivative. PyTorch's second derivative of a depthwise convolution loops over channels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: Tensor | None, gain: float, stride: int, padding: int, transposed: bool
    ) -> Tensor:
        """Without the convolution's `kernel`, Triton does it."""
        ctx.save_for_backward(kernel)
        ctx.adjoint = gain, stride, padding, not transposed
        if stride == 1 and transposed:  # The kernel is symmetric, and the plain convolution is faster.
            transposed, padding = False, len(TAPS) - 1 - padding
        if kernel is None:
            return low_pass_op(x, gain, stride, padding, transposed)
        convolve = conv_transpose2d if transposed else conv2d
        with torch.autocast(x.device.type, enabled=False):
            return convolve(x, kernel.to(x.dtype), None, stride, padding, groups=len(kernel))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Filtering.apply(grad, *ctx.saved_tensors, *ctx.adjoint), None, None, None, None, None


class LowPass(Switched):
    """The [1, 3, 3, 1] filter on each channel.

    With a stride of 2 and a padding of 1 it halves an even side, or transposed doubles it.
    """

    kernel: Tensor

    def __init__(
        self, channels: int, padding: int, gain: float = 1.0, stride: int = 1, transposed: bool = False
    ) -> None:
        super().__init__()
        assert stride == 1 or (stride, padding) == (2, 1)
        taps = torch.tensor(TAPS) / sum(TAPS)
        self.register_buffer("kernel", (gain * taps.outer(taps)).repeat(channels, 1, 1, 1), persistent=False)
        self.settings = gain, stride, padding, transposed

    def forward(self, x: Tensor) -> Tensor:
        return _Filtering.apply(x, None if self.triton_filter else self.kernel, *self.settings)
