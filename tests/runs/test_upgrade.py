"""A run that an earlier version began keeps its settings, whatever has become of the defaults and the presets."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch

from fastmcl.runs import checkpoint as checkpoint_module
from fastmcl.runs.checkpoint import Checkpoint
from helpers.commands import TINY, last_checkpoint, settings
from helpers.engines import assert_same_tensors

OLD_PRESET = {"loss.beta_load": 0.0, "model.class_code": "learned", "penalty.mode_seeking": 0.2}
OLD_PRESET |= {"model.first_bias": False, "train.reuse_fakes": False, "optimizer.lr": 2e-4, "loss.beta_g": 1.0}
OLD_PRESET |= {"loss.lcnn_real": 0.0, "generator.lr_schedule": "constant", "discriminator.lr_schedule": "constant"}


def as_version_0_1_wrote_it(run):
    path = last_checkpoint(run)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastmcl"])
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    del header["sha256"], header["started_by"], header["class_counts"]
    del header["config"]["loss"]["beta_load"], header["config"]["model"]["class_code"]
    del header["config"]["model"]["first_bias"], header["config"]["train"]["reuse_fakes"]
    header["format_version"] = 1
    header["sha256"] = checkpoint_module._checksum(header, tensors)
    path.write_bytes(safetensors.torch.save(tensors, {"fastmcl": json.dumps(header)}))
    config = run / "config.toml"
    config.write_text(re.sub(r"(?m)^(beta_load|class_code|first_bias|reuse_fakes) = .*\n", "", config.read_text()))


@pytest.mark.parametrize("source", ["mnist-conditional", "mine.toml"])
def test_the_command_that_began_it_continues_it(fastmcl, tiny, source):
    Path("mine.toml").write_text('base = "mnist-conditional"\nmodel.heads = 3\n')
    train = ["train", source, *tiny[1:]]
    fastmcl(*train, *settings(OLD_PRESET), "--out", "whole", "--steps", 6)
    fastmcl(*train, *settings(OLD_PRESET), "--out", "run", "--steps", 2)
    as_version_0_1_wrote_it(Path("run"))
    for steps in (4, 6):
        fastmcl(*train, "--resume", "run", "--steps", steps)
    resumed, whole = (Checkpoint.load(last_checkpoint(Path(run))) for run in ("run", "whole"))
    assert resumed.config == whole.config and resumed.started_by == "0.1.0"
    assert_same_tensors(resumed.tensors, whole.tensors)
    err = fastmcl(*train, "--resume", "run", "--set", "model.class_code=fixed", status=2).err
    assert 'model.class_code: "learned" in the checkpoint, "fixed" now' in err


def test_a_changed_preset_gives_way_only_to_an_earlier_versions_run(fastmcl, tiny):
    fastmcl(
        "train", *tiny, *settings({"optimizer.beta2": 0.25, "model.first_bias": False}), "--out", "run", "--steps", 1
    )
    again = ["train", *tiny, "--resume", "run", "--steps", 2]
    assert "optimizer.beta2: 0.25 in the checkpoint" in fastmcl(*again, status=2).err
    as_version_0_1_wrote_it(Path("run"))
    assert "where the preset differs: optimizer.beta2 = 0.25" in fastmcl(*again).err
    assert Checkpoint.load(last_checkpoint(Path("run"))).config.optimizer.beta2 == 0.25


def test_its_discriminator_starts_a_new_run_that_has_a_first_bias(fastmcl, tiny):
    fastmcl("train", *tiny, "--out", "old", "--steps", 2, *settings({"model.first_bias": False}))
    fastmcl("train", *tiny, "--out", "new", "--steps", 1, "--init-from", "old", "--set", "optimizer.lr=1e-20")
    old, new = (Checkpoint.load(last_checkpoint(Path(run))).weights("network.discriminator.") for run in ("old", "new"))
    assert new.keys() - old.keys() == {"layers.0.bias"} and new["layers.0.bias"].abs().max() < 1e-12
    assert new["layers.0.weight"].equal(old["layers.0.weight"])


@pytest.mark.parametrize("source_has_it", [False, True])
def test_generators_with_and_without_a_last_bias_start_each_others_runs(fastmcl, data_for, source_has_it):
    first, second = ("fashion-mnist", "mnist") if source_has_it else ("mnist", "fashion-mnist")
    options = [*data_for("mnist"), *settings(TINY)]
    fastmcl("train", first, *options, "--out", "old", "--steps", 2)
    command = ["train", second, *options, "--resume", "new", "--init-from", "old", "--set", "optimizer.lr=1e-20"]
    for steps in (1, 2):
        fastmcl(*command, "--steps", steps)
    old, new = (Checkpoint.load(last_checkpoint(Path(run))).weights("network.generator.") for run in ("old", "new"))
    assert ("layers.5.bias" in old) == source_has_it
    assert new["layers.5.bias"].item() == pytest.approx(old["layers.5.bias"].item() if source_has_it else 0, abs=1e-12)


def test_a_dcgan_keeps_its_sources_latent_size_unless_the_user_states_one(fastmcl, data_for):
    tiny = {key: value for key, value in TINY.items() if key != "model.latent"}
    options = [*data_for("mnist"), *settings(tiny)]
    fastmcl("train", "paper-mnist", *options, "--out", "old", "--steps", 1)
    command = ["train", "mnist", *options, "--init-from", "old"]
    for steps in (1, 2):
        fastmcl(*command, "--resume", "new", "--steps", steps)
    assert Checkpoint.load(last_checkpoint(Path("new"))).config.model.latent == 100
    assert "the generator does not fit" in fastmcl(*command, "--out", "other", "--set", "model.latent=32", status=2).err
