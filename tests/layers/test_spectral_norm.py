import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastmcl
from fastmcl.layers.spectral_norm import normalised_weights, renormalise
from fastmcl.runs.checkpoint import Checkpoint
from helpers.commands import last_checkpoint

BOTH = pytest.mark.parametrize("normalised", [nn.utils.spectral_norm, parametrizations.spectral_norm])


def norm_of(layer, dim=0):
    return torch.linalg.matrix_norm(layer.weight.detach().movedim(dim, 0).flatten(1), 2).item()


@BOTH
@pytest.mark.parametrize(
    ("make", "shape", "dim"),
    [(lambda: nn.Linear(3, 9), (1, 3), 0), (lambda: nn.ConvTranspose2d(5, 4, 3), (1, 5, 2, 2), 1)],
)
def test_a_layer_has_norm_one_whatever_its_vectors_were(normalised, make, shape, dim):
    layer = normalised(make()).eval()
    (weight,) = normalised_weights(layer)
    weight.u.normal_()
    weight.v.zero_()
    renormalise(layer)
    layer(torch.zeros(shape))
    assert norm_of(layer, dim) == pytest.approx(1, abs=1e-5)


def test_a_weight_that_is_first_parametrised_otherwise():
    layer = parametrizations.spectral_norm(parametrizations.weight_norm(nn.Linear(4, 6))).eval()
    layer.parametrizations.weight.original0.data.mul_(torch.rand(6, 1) * 5)
    renormalise(layer)
    assert norm_of(layer) == pytest.approx(1, abs=1e-5)


@fastmcl.register_model("normalised-twice")
def normalised_twice(spec):
    layers = nn.utils.spectral_norm(nn.Linear(spec.latent, 16)), parametrizations.spectral_norm(nn.Linear(16, 64))
    return nn.Sequential(*layers, nn.Unflatten(1, spec.shape)), nn.Sequential(nn.Flatten(), nn.Linear(64, 4))


def test_the_average_is_normalised_as_saved_and_as_opened(tmp_path):
    settings = {"model.kind": "normalised-twice", "data.size": 8, "train.steps": 20, "optimizer.lr": 0.1}
    images = np.random.default_rng(0).integers(0, 256, (32, 8, 8, 1), np.uint8)
    fastmcl.train("mnist", data=images, out=tmp_path / "run", settings=settings, display=False)
    saved = Checkpoint.load(last_checkpoint(tmp_path / "run"))
    weight, u, v = (saved.tensors[f"average.generator.0.weight_{part}"] for part in ("orig", "u", "v"))
    assert (u @ weight @ v).item() == pytest.approx(torch.linalg.matrix_norm(weight, 2).item(), rel=1e-5)

    for key, tensor in saved.weights("average.").items():  # As earlier releases saved them.
        if key.endswith("_u"):
            tensor.mul_(0.5)
    saved.save(tmp_path / "earlier.safetensors")
    generator = fastmcl.load_generator(tmp_path / "earlier.safetensors")
    generator(torch.randn(2, generator.latent))
    assert [norm_of(layer) for layer in list(generator)[:2]] == pytest.approx([1, 1], abs=1e-5)
