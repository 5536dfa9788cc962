"""Heads made from a trained one-output layer."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from fastmcl import MCLHead, MCLLoss

LAYERS = {
    "linear": (lambda: nn.Linear(6, 1), (5, 6)),
    "linear on tokens, no bias": (lambda: nn.Linear(6, 1, bias=False), (5, 6, 6)),
    "dcgan": (lambda: nn.Conv2d(3, 1, 4, bias=False), (5, 3, 4, 4)),
    "pointwise": (lambda: nn.Conv2d(3, 1, 1), (2, 3, 4, 5)),
    "pointwise, strided": (lambda: nn.Conv2d(3, 1, 1, 2), (2, 3, 4, 5)),
    "patches": (lambda: nn.Conv2d(3, 1, 4, padding=1), (2, 3, 6, 5)),
    "uneven": (lambda: nn.Conv2d(3, 1, (2, 3), (2, 1), (1, 2), (3, 2), padding_mode="reflect"), (2, 3, 7, 6)),
    "same": (lambda: nn.Conv2d(3, 1, (4, 2), padding="same", padding_mode="circular"), (2, 3, 5, 6)),
    "valid": (lambda: nn.Conv2d(3, 1, 2, padding="valid"), (2, 3, 3, 4)),
    "vocoder": (lambda: nn.Conv1d(3, 1, 3, padding=1), (2, 3, 7)),
    "1-D, uneven": (lambda: nn.Conv1d(3, 1, 2, 2, 1, 3, padding_mode="reflect"), (2, 3, 9)),
    "1-D, same": (lambda: nn.Conv1d(3, 1, 4, padding="same", padding_mode="replicate"), (2, 3, 6)),
    "1-D, pointwise": (lambda: nn.Conv1d(3, 1, 1), (2, 3, 4)),
    "1-D, whole": (lambda: nn.Conv1d(3, 1, 4, padding="valid"), (2, 3, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_heads_mean_and_its_gradient_are_the_layers(name):
    build, shape = LAYERS[name]
    layer, x = build().double(), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    head = pickle.loads(pickle.dumps(MCLHead.from_layer(layer, 4)))
    assert head.weight.dtype == torch.float64 and (head.bias is None) == (layer.bias is None)
    expected, logits = layer(x).squeeze(-1 if isinstance(layer, nn.Linear) else 1), head(x)
    torch.testing.assert_close(logits.mean(1), expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (logits.mean(1), expected)))
    torch.testing.assert_close(head.score(x), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", ["dcgan", "uneven", pytest.param("1-D, uneven", marks=pytest.mark.slow)])
def test_the_loss_is_that_of_a_wider_convolution(name, backend, device):
    build, shape = LAYERS[name]
    wide = build().to(device)
    head = MCLHead.from_layer(wide, 4, noise=1.0, backend=backend)
    wide.weight, wide.bias = nn.Parameter(head.weight.detach().view(4, *wide.weight.shape[1:])), head.bias
    real, fake = (torch.randn(shape, device=device, requires_grad=True) for _ in range(2))
    expected = MCLLoss(4, backend="torch", device=device).discriminator_loss(wide(real), wide(fake)).loss
    *feature_grads, weight_grad = torch.autograd.grad(expected, (real, fake, wide.weight))
    for loss in (head.discriminator_loss, torch.compile(head.discriminator_loss, fullgraph=True, backend="aot_eager")):
        grads = torch.autograd.grad(loss(real, fake).loss, (real, fake, head.weight))
        torch.testing.assert_close(grads, (*feature_grads, weight_grad.flatten(1)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [1.0, 0.0])
def test_every_head_starts_with_rows_of_its_own(scale, dtype):
    layer = nn.Linear(64, 1, dtype=dtype)
    layer.weight.detach().mul_(scale)
    counts = MCLHead.from_layer(layer, 5).discriminator_loss(torch.randn(500, 64, dtype=dtype), None).counts
    assert counts.min() > 50


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_carries_over_to_each_head(normalise):
    layer, x = normalise(nn.Conv2d(3, 1, 2, bias=False)), torch.randn(5, 3, 2, 2)
    next(layer.parameters()).detach().normal_(std=9)  # As an optimiser would, leaving any cached weight stale.
    before = copy.deepcopy(layer.state_dict())
    head = pickle.loads(pickle.dumps(MCLHead.from_layer(layer, 4)))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(head(x).mean(1, keepdim=True), layer(x), rtol=1e-3, atol=1e-3)
    head.weight.detach().normal_(std=5)
    torch.testing.assert_close(head(torch.eye(12).view(12, 3, 2, 2)).norm(dim=0).flatten(), torch.ones(4))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("dim", [0, None])
@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_weight_norm_carries_over_with_a_gain_for_each_head(normalise, dim):
    layer, x = normalise(nn.Conv1d(3, 1, 3, padding=1).double(), dim=dim), torch.randn(5, 3, 6, dtype=torch.float64)
    for parameter in layer.parameters():
        parameter.detach().normal_(std=3)  # As an optimiser would, leaving any cached weight stale.
    head = pickle.loads(pickle.dumps(MCLHead.from_layer(layer, 4, noise=0.3)))
    torch.testing.assert_close(head(x).mean(1, keepdim=True), layer(x))

    wide = parametrizations.weight_norm(nn.Conv1d(3, 4, 3, padding=1).double())
    with torch.no_grad():
        for source, copied in zip((head.bias, head.gain, head.weight), wide.parameters(), strict=True):
            copied.copy_(source.view_as(copied))
    found = torch.autograd.grad(head.generator_loss(x).loss, (head.bias, head.gain, head.weight))
    expected = torch.autograd.grad(MCLLoss(4).generator_loss(wide(x)).loss, list(wide.parameters()))
    torch.testing.assert_close([grad.flatten() for grad in found], [grad.flatten() for grad in expected])


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(3, 2), "one output"),
        (lambda: nn.Conv3d(3, 1, 1), "nn.Linear or an nn.Conv2d"),
        (lambda: nn.LazyLinear(1), "no weights yet"),
        (lambda: Doubled(3, 1), "forward of its own"),
        (lambda: parametrizations.orthogonal(nn.Linear(3, 1)), "other than spectral norm"),
        (lambda: parametrizations.spectral_norm(parametrizations.weight_norm(nn.Linear(3, 1))), "other than"),
        (lambda: parametrizations.weight_norm(nn.Conv1d(3, 1, 2), dim=2), "one gain"),
        (lambda: parametrizations.spectral_norm(nn.Conv2d(3, 1, 2), dim=1), "other than spectral norm"),
    ],
)
def test_a_layer_that_the_heads_could_not_follow_is_refused(build, message):
    with pytest.raises(ValueError, match=f"^layer.*{message}"):
        MCLHead.from_layer(build(), 4)


def test_bad_noise_and_inputs_are_named():
    layer = nn.Conv2d(3, 1, 4)
    with pytest.raises(ValueError, match=r"^noise"):
        MCLHead.from_layer(layer, 4, noise=0)
    for shape in ((2, 48), (2, 4, 4, 4), (2, 3, 4, 3)):
        with pytest.raises(ValueError, match=r"^features"):
            MCLHead.from_layer(layer, 4).score(torch.ones(shape))
