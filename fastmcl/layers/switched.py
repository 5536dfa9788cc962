"""The layers' fast paths."""

from torch import nn


class Switched(nn.Module):
    """A module with a fast path, which the engine switches on while it runs a loss. Each is an `engine` setting."""

    triton_norm = False
    triton_convolution = False
    pad_channels = False
    sub_pixel = False
    triton_filter = False
    batch_styles = False
