"""The Triton filter, against the depthwise convolution in float64."""

import pytest
import torch

from fastmcl.layers.low_pass import LowPass, low_pass_op

FORMS = {
    "after a transposed convolution": {"padding": 1, "gain": 4.0},
    "before a strided convolution": {"padding": 2},
    "halving": {"padding": 1, "stride": 2},
    "doubling": {"padding": 1, "gain": 4.0, "stride": 2, "transposed": True},
}


def derivatives(layer, x):
    """The output, the gradient of a function of it, and the gradient of that gradient's norm."""
    x = x.clone().requires_grad_()
    y = layer(x)
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y, first, *torch.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [((2, 3, 10, 6), torch.float32, 1e-6), ((1, 136, 4, 8), torch.bfloat16, 1e-2), ((1, 1, 2, 4), torch.float16, 2e-3)],
    ids=["several strips", "several blocks", "smaller than the filter"],
)
def test_values_and_two_derivatives(form, shape, dtype, error, device):
    layer, x = LowPass(shape[1], **FORMS[form]).to(device), torch.randn(shape, device=device).to(dtype)
    expected = derivatives(layer, x.double())
    layer.triton_filter = True
    for found, exact in zip(derivatives(layer, x), expected, strict=True):
        assert found.dtype == dtype and found.shape == exact.shape
        assert (found - exact).abs().max() <= 2 * error * exact.abs().max()


@pytest.mark.parametrize("doubles", [False, True])
def test_the_op_tells_the_compiler_its_true_output(doubles, device):
    torch.library.opcheck(
        low_pass_op, (torch.randn(1, 2, 4, 6, device=device), 1.0, 2, 1, doubles), test_utils="test_faketensor"
    )
