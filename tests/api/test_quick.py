"""`quick` as a user meets it, on a tiny backbone."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors
import torch
from PIL import Image
from torch import nn

from fastmcl import UserError, load_generator, open_run, register_model, train
from fastmcl.config.load import read_settings
from fastmcl.config.resolve import build_config, load_config
from helpers.backbones import save_backbone
from helpers.commands import blobs, finish, last_checkpoint, settings, small_settings, start

pytestmark = pytest.mark.xdist_group("quick")
NAMES = np.array(["daisy", "rose", "tulip"])


def trained(out, data=None, steps=2, **changes):
    changes = {key.replace("_", ".", 1): value for key, value in changes.items()}
    given = small_settings("quick") | {"train.steps": steps, "engine.precision": "fp32"} | changes
    return train(data=blobs(24)[0] if data is None else data, out=out, settings=given, display=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, (images, corners) = tmp_path_factory.mktemp("quick"), blobs(80)
    kept = (corners < 3) | (np.arange(80) < 40)  # The last corner is half as common.
    data = images[kept], NAMES[np.minimum(corners, 2)][kept]
    return trained(folder / "run", data, 4, data_cache=folder / "cache", train_checkpoint_every=2)


def by_head(run, count=None, **options):
    run.sample(count, save_latents="latents.npz", **options)
    return np.load("latents.npz")["head"].astype(int)


def test_clusters_lie_within_classes_and_samples_follow_their_sizes(run):
    assert run.generator.head_classes.tolist() == [0, 1, 2, 2] and run.classes == tuple(NAMES)
    assert sorted(70 * run.generator.frequencies) == pytest.approx([10, 20, 20, 20])
    assert np.bincount(by_head(run, 140)) == pytest.approx(140 * run.generator.frequencies.numpy(), abs=2)
    assert sorted(np.bincount(by_head(run, 60, classes="tulip"))) == pytest.approx([0, 0, 20, 40], abs=2)
    assert set(by_head(run, seeds=range(20), classes="tulip")) == {2, 3}


def test_a_head_is_asked_for_and_a_seed_names_one(run):
    assert by_head(run, 3, head=1).tolist() == [1, 1, 1]
    assert by_head(run, seeds=[6, 1]).tolist() == [2, 1]
    assert (run.sample(latents="latents.npz") == run.sample(seeds=[6, 1])).all()
    assert (run.sample(seeds=[6], head=2) == run.sample(seeds=[6])).all()
    assert (run.sample(seeds=[6], head=0) != run.sample(seeds=[6])).any()
    for options, message in (
        ({"head": 4}, "from 0 to 3"),
        ({"head": -1}, "from 0 to 3"),
        ({"head": 1, "classes": "rose"}, "not both"),
    ):
        with pytest.raises(UserError, match=message):
            run.sample(1, **options)


def test_a_sample_does_not_depend_on_its_batch_and_needs_no_head(run):
    generator, noise, heads = load_generator(run.path), torch.randn(700, run.generator.latent), torch.arange(700) % 4
    torch.testing.assert_close(generator(noise[:1], heads[:1]), generator(noise, heads)[:1])
    drawn = generator(noise)
    is_of = torch.stack([(generator(noise, 0 * heads + head) == drawn).flatten(1).all(1) for head in range(4)])
    assert is_of.float().mean(1) == pytest.approx(generator.frequencies, abs=0.05)


def test_a_walk_passes_smoothly_from_head_to_head(run):
    frames = run.interpolate([5], head=[0, 3], frames=16).astype(float)
    assert (frames[[0, 8]] == run.sample(seeds=[5], head=[0, 3])).all()
    assert np.abs(np.diff(frames, axis=0)).mean((1, 2, 3)).max() < 0.5 * np.abs(frames[8] - frames[0]).mean()


def test_projection_searches_the_heads(run):
    target = run.sample(seeds=[3])
    assert run.project(target, steps=24).latents["head"].tolist() == ["3"]
    assert run.project(target, steps=8, classes="rose").latents["head"].tolist() == ["1"]


def test_an_export_takes_a_head_and_names_its_class(run):
    run.export("generator.pt2")
    extra, inputs = {"classes": ""}, (torch.randn(3, run.generator.latent), torch.tensor([3, 0, 1]))
    exported = torch.export.load("generator.pt2", extra_files=extra).module()
    torch.testing.assert_close(exported(*inputs), run.generator(*inputs))
    run.export("generator.onnx")
    feed = {"noise": inputs[0].numpy(), "heads": inputs[1].numpy()}
    (found,) = onnxruntime.InferenceSession("generator.onnx").run(None, feed)
    torch.testing.assert_close(torch.from_numpy(found), run.generator(*inputs), atol=1e-4, rtol=1e-4)
    assert json.loads(extra["classes"]) == ["daisy", "rose", "tulip", "tulip"]


def test_it_is_scored_by_class_and_reported(run):
    scores = run.evaluate(features="pixels", count=40)
    assert scores["per_class"].keys() == set(NAMES)
    run.report("report.html")
    assert "<img" in Path("report.html").read_text()


def test_the_grid_shows_each_head_s_real_images_beside_its_own(run):
    grid = np.asarray(Image.open(run.path / "samples" / "step-0000000004.png"))
    assert grid.shape[:2] == (4 * 31 - 1, 5 * 16 + 16)
    assert grid[:8, :8].min() >= 180 and grid[31:39, 8:16].min() >= 180  # A daisy's corner, and under it a rose's.


def test_a_checkpoint_holds_a_digest_and_samples_without_timm(run):
    with safetensors.safe_open(last_checkpoint(run.path), "pt") as file:
        header, keys = json.loads(file.metadata()["fastmcl"]), file.keys()
    assert (
        len(header["pretrained"]["critic.backbone"]) == 64 and header["config"]["critic"]["backbone"] == "(local path)"
    )
    assert not any("attn" in key for key in keys)
    script = (
        "import sys; sys.modules['timm'] = None; import fastmcl; print(fastmcl.open_run(sys.argv[1]).sample(2).shape)"
    )
    assert finish(start(sys.executable, "-c", script, last_checkpoint(run.path))).out == "(2, 16, 16, 3)\n"


def test_a_resume_is_exact_does_not_cluster_again_and_refuses_other_weights(run, monkeypatch, tmp_path):
    shutil.copytree(run.path, "copy")
    last_checkpoint(Path("copy")).unlink()
    monkeypatch.setattr("fastmcl.tasks.clusters.cluster", lambda *arguments: pytest.fail("it clustered again"))
    with pytest.raises(UserError, match="other weights"):
        train(resume="copy", settings={"critic.backbone": f"{save_backbone(tmp_path / 'a', seed=1)}@32"}, display=False)
    train(resume="copy", settings={"critic.backbone": f"{save_backbone(tmp_path / 'moved')}@32"}, display=False)
    assert last_checkpoint(Path("copy")).read_bytes() == last_checkpoint(run.path).read_bytes()


def test_fine_tuning_keeps_the_generator_and_clusters_the_new_data(run):
    tuned = trained("tuned", steps=1, model_heads=3, train_init_from=run.path, optimizer_lr=1e-9)
    for ours, theirs in zip(tuned.generator.inner.parameters(), run.generator.inner.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs)
    assert tuned.generator.frequencies.sum() == pytest.approx(1) and len(tuned.generator.frequencies) == 3


@register_model("plain-dense")
def dense(spec):
    flat = nn.Linear(spec.latent, int(np.prod(spec.shape)))
    return nn.Sequential(flat, nn.Tanh(), nn.Unflatten(1, spec.shape)), nn.Flatten()


@pytest.mark.parametrize(
    "changes",
    [
        {"data_size": [32, 48], "data_channels": 1},
        {
            "data_size": 1024,
            "train_batch": 2,
            "train_latent_batch": 2,
            "model_heads": 2,
            "data": blobs(2)[0],
            "steps": 1,
        },
        {"data_channels": 4, "train_accumulate": 2},
        {"model_heads": 1},
        {"model_kind": "stylegan2", "data_size": 32},
        {"model_kind": "plain-dense"},
    ],
    ids=lambda changes: " ".join(changes),
)
def test_any_shape_and_any_generator_trains(changes):
    result = trained("run", **changes)
    channels, *size = result.config.data.image_shape
    assert result.sample(2).shape == (2, *size, channels) and np.isfinite(result.metrics[-1]["generator.loss"])


@pytest.mark.parametrize(("side", "count", "size", "heads"), [(200, 5, 64, 2), (50, 120, 48, 32), (28, 30, 28, 10)])
def test_the_size_and_the_heads_follow_the_data(fastmcl, side, count, size, heads):
    np.save("images.npy", np.random.default_rng(0).integers(0, 255, (count, side, side + 9, 3), np.uint8))
    small = {key: small_settings("quick")[key] for key in ("critic.backbone", "model.width")}
    fastmcl("train", "--data", "images.npy", "--steps", 1, "--device", "cpu", *settings(small))
    config = open_run("runs/quick").config
    assert (config.data.size, config.model.heads, config.schedule.steps) == (size, heads, 1)


@pytest.mark.parametrize(
    ("length", "chosen"),
    [({}, (16, 64)), ({"train.minutes": 10}, (32, 128)), ({"train.minutes": 0, "train.steps": 4000}, (32, 128))],
)
def test_a_long_run_gets_a_wider_generator_and_more_heads(length, chosen):
    model = build_config(read_settings("quick") | length | {"engine.device": "cpu"}, dataset_size=1875).model
    assert (model.width, model.heads) == chosen


def test_one_head_gives_the_generator_no_constant_input():
    generator, given = trained("run", model_heads=1).generator, []
    generator.inner.register_forward_pre_hook(lambda layer, inputs: given.extend(inputs))
    generator(torch.randn(3, generator.latent))
    assert not given[0][:, generator.latent :].any()


def test_a_gpu_gets_larger_images_and_networks(monkeypatch):
    monkeypatch.setattr("fastmcl.config.resolve.choose_device", lambda name: torch.device("cuda"))
    config = load_config("quick")
    assert (config.data.size, config.model.width, config.train.batch) == (256, 64, 32)


@pytest.mark.parametrize(
    ("preset", "setting", "message"),
    [("quick", "penalty.r1=1", "does not use penalty.r1"), ("photos", "critic.backbone=a", "needs train.recipe")],
)
def test_settings_that_cannot_go_together_are_refused(fastmcl, preset, setting, message):
    np.save("images.npy", blobs(4)[0])
    assert message in fastmcl("train", preset, "--data", "images.npy", "--set", setting, status=2).err
