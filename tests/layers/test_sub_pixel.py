import pytest
import torch
from torch import nn

from fastmcl.layers.sub_pixel import sub_pixel_convolution


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_values_and_gradients_are_the_layers_own(transposed, channels, layout):
    layer = nn.ConvTranspose2d(5, channels, 4, 2, 1) if transposed else nn.Conv2d(channels, 5, 4, 2, 1)
    layer.double().to(memory_format=layout)
    x = torch.randn(2, layer.in_channels, 6, 10).double().to(memory_format=layout).requires_grad_()
    found, expected = sub_pixel_convolution(x, layer), layer(x)
    torch.testing.assert_close(found, expected)
    upstream, inputs = torch.randn_like(expected), [x, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (found, expected)))
