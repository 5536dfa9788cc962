"""In fine-tuning a class is its name, and a weight is taken only where it means the same."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot
from torch.nn.utils.parametrizations import spectral_norm

import fastmcl
from fastmcl.data.dataset import Shapes
from fastmcl.errors import UserError
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for
from fastmcl.training.class_transfer import matched_by_name
from fastmcl.training.transfer import take_weights
from helpers.commands import last_checkpoint
from helpers.engines import tiny_config

OLD = ("cat", "dog", "fox")
SWAPPED, ADDED, DROPPED = ("ant", "cat", "fox"), ("ant", "bee", "cat", "dog", "fox"), ("dog", "fox")


class Conditioned(nn.Module):
    """The ways in which people give a network its class."""

    def __init__(self, way, inputs, outputs, classes):
        super().__init__()
        rows, width = {"table": (classes, 5), "fixed table": (10, 5)}.get(way, (classes, classes))
        self.way, self.classes = way, classes
        self.table = nn.Embedding(rows, width) if "table" in way else None
        self.linear = nn.Linear(inputs + width, outputs)
        self.own = nn.ModuleList(nn.Linear(1, 1) for _ in range(classes if way == "a layer each" else 0))

    def forward(self, x, classes):
        parts = [x.flatten(1), one_hot(classes, self.classes) if self.table is None else self.table(classes)]
        return self.linear(torch.cat(parts[::-1] if self.way == "one-hot first" else parts, 1))


class Generator(Conditioned):
    def forward(self, noise, classes):
        return super().forward(noise, classes).view(-1, 1, 16, 16)


@fastmcl.register_model("conditioned")
def conditioned(spec):
    way = spec.options["way"]
    body = Conditioned(way, 256, 6, spec.classes)
    if spec.options.get("normalised"):
        spectral_norm(body.table)
    return Generator(way, spec.latent, 256, spec.classes), body


def own(way, **more):
    return {"model.kind": "conditioned", "model.options.way": way} | {f"model.options.{k}": v for k, v in more.items()}


def new_run(settings, names, preset="mnist"):
    config = tiny_config({"model.conditional": bool(names)} | settings, preset)
    shapes = Shapes(config.data.image_shape, names)
    networks, averages = (build_networks(task_for(config), shapes) for _ in range(2))
    for network in (*networks.values(), *averages.values()):
        network.eval()
    state = SimpleNamespace(networks=networks, averages={"generator": averages["generator"]})
    return Checkpoint(1, config, shapes, "", {}, {}), state


def as_trained(checkpoint, state):
    for part, networks in (("network", state.networks), ("average", state.averages)):
        for name, network in networks.items():
            for parameter in network.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
            checkpoint.tensors |= network.state_dict(prefix=f"{part}.{name}.")
    return checkpoint, state


def tuned(source, run, state):
    notes = []
    take_weights(run.config, state, matched_by_name(source, run, notes.append), notes.append)
    return "\n".join(notes)


def outputs(run, state, name):
    generator = torch.Generator().manual_seed(0)
    noise, images = (torch.randn(4, *shape, generator=generator) for shape in ([8], run.shapes.sample))
    classes, networks = torch.full((4,), run.shapes.classes.index(name)), state.networks
    drawn = [each["generator"](noise, classes) for each in (networks, state.averages)]
    return *drawn, networks["head"](networks["discriminator"](images, classes))


@pytest.mark.parametrize("names", [SWAPPED, ADDED, DROPPED])
@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("mnist", {}),
        ("mnist", {"model.class_code": "learned"}),
        ("photos", {}),
        *(("mnist", own(way)) for way in ("table", "fixed table", "one-hot first", "one-hot last")),
    ],
)
def test_a_class_that_stays_keeps_its_function_and_a_new_one_is_no_other(preset, settings, names):
    (source, old), (run, new) = as_trained(*new_run(settings, OLD, preset)), new_run(settings, names, preset)
    assert "matched by name; kept: " in tuned(source, run, new)
    for name in names:
        found = outputs(run, new, name)
        if name in OLD:
            torch.testing.assert_close(found, outputs(source, old, name))
        else:
            assert not any(torch.allclose(found[0], outputs(source, old, other)[0], atol=1e-6) for other in OLD)


@pytest.mark.parametrize("names", [SWAPPED, ADDED])
def test_a_table_as_wide_as_it_is_long(names):
    (source, old), (run, new) = as_trained(*new_run(own("square table"), OLD)), new_run(own("square table"), names)
    tuned(source, run, new)
    torch.testing.assert_close(outputs(run, new, "cat"), outputs(source, old, "cat"))


def test_a_normalised_table_keeps_its_rows():
    settings = own("table", normalised=True)
    (source, old), (run, new) = as_trained(*new_run(settings, OLD)), new_run(settings, DROPPED)
    tuned(source, run, new)
    before, after = (x.networks["discriminator"].table.parametrizations.weight.original for x in (old, new))
    assert torch.equal(after, before[1:])


@pytest.mark.parametrize(("way", "names"), [("a layer each", SWAPPED), ("square table", DROPPED)])
def test_a_network_whose_classes_cannot_be_told_apart_is_refused(way, names):
    with pytest.raises(UserError, match="cannot tell which of the generator's weights belong to each"):
        tuned(as_trained(*new_run(own(way), OLD))[0], *new_run(own(way), names))


def test_fixed_codes_stay_distinct_over_several_rounds():
    source, state = as_trained(*new_run({}, OLD))
    for names in (SWAPPED, ("ant", "bee", "cat"), ("ape", "ant", "bee", "cat", "cow")):
        run, state = new_run({}, names)
        tuned(source, run, state)
        source, _ = as_trained(run, state)
        assert len(state.networks["generator"].class_codes.weight.unique(dim=0)) == len(names)


@pytest.mark.parametrize(("heads", "normalised"), [(3, False), (6, False), (3, True)])
def test_a_head_follows_its_class(heads, normalised):
    settings = {"train.assign_by_label": True, "model.spectral_norm": normalised}
    source, old = as_trained(*new_run(settings | {"model.heads": 3}, ()))
    run, new = new_run(settings | {"model.heads": heads}, ())
    source.head_classes, run.head_classes = list(OLD), list(SWAPPED)
    tuned(source, run, new)
    for before, after in zip(old.networks["head"].parameters(), new.networks["head"].parameters(), strict=True):
        assert torch.equal(after[[1, 2]], before[[0, 2]]) and not torch.equal(after[0], before[1])


def test_a_run_records_and_matches_its_classes(tmp_path):
    settings = {"data.size": 16, "model.width": 4, "model.heads": 3, "train.assign_by_label": True, "train.steps": 1}

    def train(name, labels, **more):
        pairs = [(np.zeros((16, 16, 1), np.uint8), label) for label in labels * 4]
        fastmcl.train("mnist-conditional", data=pairs, out=tmp_path / name, settings=settings | more, display=False)
        return Checkpoint.load(last_checkpoint(tmp_path / name)).tensors

    old = train("old", [5, 7])
    new = train("new", [2, 3, 5], **{"train.init_from": str(tmp_path / "old"), "optimizer.lr": 1e-12})
    for key in ("average.generator.class_codes", "network.discriminator.class_gains", "network.head"):
        torch.testing.assert_close(new[f"{key}.weight"][2], old[f"{key}.weight"][0])


@pytest.mark.parametrize(
    ("kind", "other"),
    [("dcgan", {"data.size": [32, 16]}), ("image-mlp", {"data.size": [8, 16], "data.channels": 4})],
)
def test_dense_layers_that_would_fit_and_be_scrambled_are_refused(kind, other):
    source, _ = as_trained(*new_run({"model.kind": kind, "data.size": [16, 32]}, ()))
    with pytest.raises(UserError, match=r"images are \[1, 16, 32\] there .* scramble"):
        tuned(source, *new_run({"model.kind": kind} | other, ()))
