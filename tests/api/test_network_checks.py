"""What a new run refuses in its networks, where it would otherwise train to a wrong result."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastmcl
from fastmcl.config.resolve import load_config
from fastmcl.data.dataset import Dataset
from fastmcl.errors import UserError
from fastmcl.tasks.real_data import shapes_of
from fastmcl.training.network_checks import check_new_networks

IMAGES = np.resize(np.arange(256, dtype=np.uint8), (8, 16, 16, 1))
POINTS = np.random.default_rng(0).normal(5, 3, (200, 2)).astype(np.float32)
PARTS = {}


@fastmcl.register_model("from-parts")
@fastmcl.register_model("points-from-parts", points=True)
def from_parts(spec):
    PARTS.get("read", id)(spec)
    size = int(np.prod(spec.shape))
    layers = [nn.Linear(spec.latent, 8), nn.ReLU(), nn.Linear(8, size), PARTS.get("ending", nn.Tanh)()]
    nn.init.constant_(layers[2].bias, PARTS.get("bias", 0.0))
    body = PARTS.get("body", lambda: nn.Sequential(nn.Flatten(), nn.Linear(size, 4)))()
    return nn.Sequential(*layers, nn.Unflatten(1, spec.shape)), body


def check(given=(), preset="mnist", array=IMAGES, **parts):
    PARTS.clear()
    PARTS.update(parts)
    given = {"model.kind": "from-parts", "data.size": 16} | dict(given)
    config, samples = load_config(preset, given), Dataset({"samples": array})
    check_new_networks(config, shapes_of(config, samples), samples, given)


@pytest.mark.parametrize(
    ("ending", "limit"),
    [
        (nn.Sigmoid, "below 0.00"),
        (nn.ReLU, "below 0.00"),
        (nn.Softplus, "below 0.00"),
        (nn.GELU, "below -0.17"),
        (nn.SiLU, "below -0.28"),
        (nn.LogSigmoid, "above 0.00"),
        (lambda: nn.Hardtanh(-1, 0.5), "above 0.50"),
    ],
)
def test_a_generator_that_cannot_reach_black_or_white_is_refused(ending, limit):
    with pytest.raises(UserError, match=f"cannot go {limit}.*nn.Tanh"):
        check(ending=ending)


@pytest.mark.parametrize("ending", [nn.Tanh, nn.Identity, nn.Hardtanh, nn.Softsign, nn.LeakyReLU])
def test_one_that_only_starts_out_bright_is_not(ending):
    state = torch.get_rng_state()
    check(ending=ending, bias=3.0)
    assert torch.equal(torch.get_rng_state(), state)


def test_points_need_their_own_range():
    points = {"given": {"model.kind": "points-from-parts"}, "preset": "ring", "array": POINTS}
    check(**points, ending=nn.Identity)
    with pytest.raises(UserError, match=r"cannot go below -1.00.*linear layer"):
        check(**points)


def test_training_refuses_it_before_there_is_a_run(tmp_path):
    PARTS.clear()
    PARTS["ending"] = nn.Sigmoid
    settings = {"model.kind": "from-parts", "train.steps": 1}
    with pytest.raises(UserError, match="sigmoid"):
        fastmcl.train("mnist", data=IMAGES, out=tmp_path / "run", settings=settings, display=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("dcgan", "model.depth", 5),
        ("dcgan", "stylegan2.mixing", 0.5),
        ("image-mlp", "model.last_bias", True),
        ("stylegan2", "model.batch_norm", False),
        ("from-parts", "model.first_bias", False),
        ("from-parts", "model.options.widht", 3),
    ],
)
def test_a_setting_that_the_networks_ignore_is_refused_by_name(kind, key, value):
    with pytest.raises(UserError, match=f"the model {kind} does not read {key}"):
        check({"model.kind": kind, "data.size": 32, key: value}, array=np.zeros((8, 32, 32, 1), np.uint8))


@pytest.mark.parametrize(
    "read",
    [
        lambda spec: spec.options["width"],
        lambda spec: spec.options.get("width", 1),
        lambda spec: (lambda **options: options)(**spec.options),
        lambda spec: dict(spec.options.items()),
        lambda spec: spec.config.model.options["width"],
        lambda spec: spec.config.flat(),
    ],
)
def test_every_way_of_reading_an_option_counts(read):
    check({"model.options.width": 3}, read=read)


def test_the_refusal_of_an_option_lists_those_that_are_read():
    with pytest.raises(UserError, match=r"It reads model.options.width$"):
        check({"model.options.widht": 3}, read=lambda spec: spec.options.get("width"))


def test_a_presets_setting_and_one_that_is_read_are_allowed():
    assert load_config("fashion-mnist").model.last_bias
    check({"model.width": 3, "model.depth": 7}, "fashion-mnist", read=lambda spec: spec.config.model.depth)


def test_spectral_norm_is_refused_where_it_would_miss_a_layer():
    def body(wrap):
        return nn.Sequential(nn.Flatten(1, 2), wrap(nn.Conv1d(16, 2, 3)), nn.Flatten(), nn.Linear(28, 4))

    check({"model.spectral_norm": True}, body=lambda: body(parametrizations.spectral_norm))
    with pytest.raises(UserError, match=r"model.spectral_norm.* has 1 \(Conv1d\)"):
        check({"model.spectral_norm": True}, body=lambda: body(lambda layer: layer))
