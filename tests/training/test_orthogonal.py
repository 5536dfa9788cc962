"""Orthogonalised gradients, against the same map applied to the singular values in float64."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastmcl.engine.orthogonal import is_orthogonalised, orthogonalised
from helpers.engines import PLAIN, tiny_engine
from helpers.orthogonal import by_singular_values

SHAPES = [(8, 5, 4, 4), (40, 3, 2, 2), (16, 1, 4, 4), (64, 10), (1, 30), (6, 4, 3)]


def random_pair(shape, device="cpu"):
    """A gradient that a few directions dominate, and a weight."""
    gradient, weight = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    return (gradient.transpose(0, -1) * 0.8 ** torch.arange(shape[0])).transpose(0, -1).to(device), weight.to(device)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 1e-4), ("bf16", 0.1)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_iteration_acts_on_the_singular_values_alone(shape, precision, error, device):
    gradient, weight = random_pair(shape, device)
    (found,) = orthogonalised([gradient], [weight], 0.3, precision)
    expected = by_singular_values(gradient, weight, 0.3)
    assert (found - expected).norm() <= error * expected.norm()


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_batching_changes_no_gradient(precision, error, device):
    gradients, weights = zip(*(random_pair(shape, device) for shape in [*SHAPES, (12, 12)]), strict=True)
    gradients = [gradient * 100.0**place for place, gradient in enumerate(gradients)]
    found = orthogonalised(gradients, weights, 0.3, precision, batched=True)
    for result, gradient, weight in zip(found, gradients, weights, strict=True):
        expected = by_singular_values(gradient, weight, 0.3)
        assert (result - expected).norm() <= error * expected.norm()


def test_batching_shares_the_small_products_and_pads_nothing_to_a_large_one():
    gradients = [torch.empty(shape, device="meta") for shape in [(48, 64), (1024, 8192), (128, 1024), (10, 4096)]]
    with FlopCounterMode(display=False) as flops:
        orthogonalised(gradients, gradients, 0.0, "bf16", batched=True)
    batched = flops.get_flop_counts()["Global"][torch.ops.aten.bmm]
    assert batched == 3 * 3 * 2 * 128 * 128 * (4096 + 128 + 4096)


def test_it_evens_out_the_singular_values_and_keeps_the_norm():
    gradient, weight = random_pair((16, 8, 4, 4))
    (found,) = orthogonalised([gradient], [weight], 0.0, "fp32")
    assert torch.linalg.cond(gradient.flatten(1)) > 25 and torch.linalg.cond(found.flatten(1)) < 2.5
    assert found.norm().item() == pytest.approx(gradient.norm().item(), rel=1e-5)


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**16])
def test_a_loss_scale_passes_through(scale):
    gradient, weight = random_pair(SHAPES[0])
    plain, scaled = orthogonalised([gradient, gradient * scale], [weight, weight], 0.1, "fp16")
    assert torch.equal(scaled, plain * scale)


@pytest.mark.parametrize("scale", [0.0, 1e-38, 1e-24, 1e-20, 1e-16])
def test_a_vanishing_gradient_stays_negligible(scale):
    gradient, weight = random_pair(SHAPES[0])
    (found,) = orthogonalised([gradient * scale], [weight], 0.1, "fp32")
    assert found.abs().max() <= 10 * scale


def test_an_overflow_still_shows():
    gradient, weight = random_pair(SHAPES[0])
    gradient[0, 0, 0, 0] = torch.inf
    assert not orthogonalised([gradient], [weight], 0.1, "fp16")[0].isfinite().all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_result_has_the_gradients_layout_and_type(layout):
    gradient, weight = (x.to(memory_format=layout) for x in random_pair(SHAPES[0]))
    (found,) = orthogonalised([gradient.bfloat16()], [weight], 0.1, "bf16")
    assert found.stride() == gradient.stride() and found.dtype == torch.bfloat16


def test_hidden_leaves_out_just_the_layers_that_touch_the_image():
    with tiny_engine(PLAIN | {"model.width": 8, "model.heads": 10}, "cifar10", prepare=False) as engine:
        weights = dict(torch.nn.ModuleDict(engine.recipe.networks).named_parameters())
    none, hidden, every = (
        {name for name, weight in weights.items() if is_orthogonalised(weight, layers)}
        for layers in ("none", "hidden", "all")
    )
    assert none == set() and every == {name for name, weight in weights.items() if weight.ndim > 1}
    assert sorted(weights[name].shape[1] for name in every - hidden) == [3, 3]
