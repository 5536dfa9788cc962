"""Starting StyleGAN2 from an NVIDIA snapshot, or from a run of another shape."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastmcl.data.dataset import Shapes
from fastmcl.errors import UserError
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import open_checkpoint
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for
from fastmcl.training.transfer import take_weights
from helpers import nvidia
from helpers.commands import blobs, last_checkpoint, settings
from helpers.engines import tiny_config, tiny_engine

FROZEN = ("from_image.", "blocks.0.conv.", "blocks.0.down.")
FREEZE_D = {"stylegan2.freeze_d": 3, "train.init_from": "source"}
IRREGULAR = {"stylegan2.mapping_widths": [5], "stylegan2.class_code_size": 3, "stylegan2.generator_widths": [3, 5]}


def networks_of(overrides=(), classes=0):
    config = tiny_config({"model.conditional": classes > 0, "stylegan2.wide_up_to": 16} | dict(overrides), "photos")
    shapes = Shapes(config.data.image_shape, tuple(map(str, range(classes))))
    return config, shapes, {name: net.eval() for name, net in build_networks(task_for(config), shapes).items()}


def transferred(old=(), new=(), classes=(0, 0)):
    """The source's networks, the new run's, and what the run says."""
    config, shapes, trained = networks_of(old, classes[0])
    tensors, notes = {}, []
    for name, network in trained.items():
        for parameter in network.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter) * parameter.abs().max().clamp(min=1).item()
        tensors |= network.state_dict(prefix=f"network.{name}.")
    source, (config, _, own) = Checkpoint(1, config, shapes, "", {}, tensors), networks_of(new, classes[1])
    take_weights(config, SimpleNamespace(networks=own, averages={}), source, notes.append)
    return trained, own, "\n".join(notes)


def drawn(networks, noise, *classes):
    return networks["generator"].synthesise(networks["generator"].styles(noise, *classes), False)


def judged(networks, images, *classes):
    return networks["head"](networks["discriminator"](images, *classes))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_larger_run_starts_at_the_smaller_ones_picture():
    old, new, notes = transferred(new={"data.size": 64})
    noise, features = torch.randn(2, 8), torch.randn(4, 2, 32, 32)
    assert_close(drawn(new, noise), new["generator"].upsample(drawn(old, noise)))
    assert_close(new["discriminator"].blocks[1:](features), old["discriminator"].blocks(features))
    assert "the generator takes 13 of its 16 layers; fresh: 64 px ToRGB, 64 px up, 64 px conv\n" in notes
    assert "fresh: 64 px FromRGB, 64 px conv, 64 px down, 64 px skip; left out: 32 px FromRGB" in notes


def test_a_smaller_run_takes_the_layers_of_its_resolutions():
    old, new, notes = transferred(old={"data.size": 64})
    features = torch.randn(4, 2, 32, 32)
    assert_close(new["generator"].stages.state_dict(), old["generator"].stages[:4].state_dict())
    assert_close(new["discriminator"].blocks(features), old["discriminator"].blocks[1:](features))
    assert "the generator takes 13 of its 13 layers; left out: 64 px ToRGB" in notes


def test_a_rectangle_takes_a_squares_layers_by_resolution():
    old, new, notes = transferred({"data.size": 64}, {"data.size": [40, 56]})
    ours, theirs = new["generator"].stages, old["generator"].stages
    assert_close(ours[0].layers[0].conv.state_dict(), theirs[1].layers[1].conv.state_dict())
    assert_close([*ours[1:].parameters()], [*theirs[2:].parameters()])
    assert "fresh: 8 px constant;" in notes and "fresh: dense;" in notes


def test_transparency_starts_opaque_and_unseen():
    old, new, notes = transferred(new={"data.channels": 4})
    assert "the generator is converted from 3 channels to 4" in notes
    noise, images = torch.randn(2, 8), torch.randn(4, 4, 32, 32)
    assert_close(drawn(new, noise), torch.cat([drawn(old, noise), torch.ones(2, 1, 32, 32)], 1))
    assert_close(judged(new, images), judged(old, images[:, :3]))


def test_grey_starts_as_the_mean_of_the_colours():
    old, new, _ = transferred(new={"data.channels": 1})
    noise, images = torch.randn(2, 8), torch.randn(4, 1, 32, 32)
    assert_close(drawn(new, noise), drawn(old, noise).mean(1, keepdim=True))
    assert_close(judged(new, images), judged(old, images.expand(-1, 3, -1, -1)))


def test_a_turned_rectangle_starts_with_a_fresh_dense_layer():
    old, new, notes = transferred({"data.size": [16, 32]}, {"data.size": [32, 16]})
    assert_close(new["discriminator"].blocks.state_dict(), old["discriminator"].blocks.state_dict())
    assert not new["discriminator"].dense.bias.any()
    assert "fresh: 4 px constant" in notes and "fresh: dense" in notes


@pytest.mark.parametrize("widths", [{}, IRREGULAR])
def test_new_classes_change_nothing_at_first(widths):
    old, new, notes = transferred(widths, widths, classes=(0, 4))
    noise, images, classes = torch.randn(4, 8), torch.randn(4, 3, 32, 32), torch.arange(4)
    assert_close(drawn(new, noise, classes), drawn(old, noise))
    assert_close(judged(new, images, classes), judged(old, images))
    assert "fresh: class codes" in notes and "fresh: projection" in notes


@pytest.mark.parametrize("widths", [{}, IRREGULAR])
def test_dropping_the_only_class_keeps_the_generator(widths):
    old, new, notes = transferred(widths, widths, classes=(1, 0))
    noise = torch.randn(4, 8)
    assert_close(drawn(new, noise), drawn(old, noise, torch.zeros(4, dtype=torch.int64)))
    assert "left out: class codes" in notes


def test_one_output_becomes_distinct_heads_round_it():
    old, new, _ = transferred(old={"model.heads": 1})
    features = torch.randn(500, 4)
    assert_close(new["head"](features).mean(1, keepdim=True), old["head"](features))
    assert len(new["head"].assign(features).unique()) == 5


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"model.depth": 2}, "does not fit.*The source has model.depth = 1"),
        ({"model.width": 12}, "does not fit.*The source has model.width = 4"),
        (FREEZE_D | {"data.size": 64}, "from_image.weight, which is frozen and would stay random"),
        (FREEZE_D | {"stylegan2.freeze_d": 11}, "at most 10"),
        ({"stylegan2.generator_widths": [4]}, "two widths for each resolution"),
        ({"stylegan2.discriminator_widths": [4, 4]}, "the dense layer's width, and then two"),
        ({"stylegan2.mapping_widths": [4, 4]}, "lists 2 layers, but model.depth is 1"),
        ({"stylegan2.freeze_d": 1}, "needs --init-from"),
    ],
)
def test_refusals(new, message):
    with pytest.raises(UserError, match=message):
        transferred(new=new)


@pytest.mark.parametrize("triton_adam", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_frozen_layers_stay_and_the_others_move(triton_adam, device):
    options = {"engine.triton_adam": triton_adam, "discriminator.weight_decay": 0.1, "penalty.r1": 1.0}
    with tiny_engine(FREEZE_D | options, "photos", device, prepare=False) as engine:
        body = engine.recipe.networks["discriminator"]
        before = {key: tensor.clone() for key, tensor in body.state_dict().items()}
        engine.step()
        for key, tensor in body.state_dict().items():
            assert torch.equal(tensor, before[key]) == key.startswith(FROZEN), key


def test_the_shape_comes_from_the_file_and_the_same_command_resumes_without_it(fastmcl):
    nvidia.write("start.pkl", nvidia.snapshot(architecture="orig", group=8, irregular=True))
    np.save("set.npy", blobs(8, 32, 3)[0])
    source, small = open_checkpoint(Path("start.pkl"), pytest.fail), {"train.batch": 4, "stylegan2.freeze_d": 3}
    train = ["train", "photos", "--data", "set.npy", "--init-from", "start.pkl", "--device", "cpu", *settings(small)]
    assert "\nsize = 32" in fastmcl(*train, "--dry-run").out
    assert "size = 64" in fastmcl(*train[:-2], "--dry-run", "--set", "data.size=64").out
    assert "use the preset photos" in fastmcl("train", "celeba", *train[2:-2], status=2).err

    assert "becomes 5 heads" in fastmcl(*train, "--resume", "run", "--steps", 1).out
    Path("start.pkl").unlink()
    assert "conflict" in fastmcl(*train, "--resume", "run", "--set", "model.depth=2", status=2).err
    fastmcl(*train, "--resume", "run", "--steps", 2)
    run = Checkpoint.load(last_checkpoint(Path("run")))
    assert (run.step, run.shapes, run.config.model.depth, run.config.penalty.r1) == (2, source.shapes, 3, 0.0512)
    for key, tensor in source.weights("network.discriminator.").items():
        assert torch.equal(run.tensors[f"network.discriminator.{key}"], tensor) == key.startswith(FROZEN), key
    torch.testing.assert_close(
        run.weights("network.generator."), source.weights("network.generator."), atol=0.05, rtol=0
    )
