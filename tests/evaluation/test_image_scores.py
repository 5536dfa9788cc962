import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastmcl.data.dataset import Dataset
from fastmcl.evaluation import classifier as classifier_module
from fastmcl.evaluation import memorising as memorising_module
from fastmcl.evaluation.classifier import train_classifier
from fastmcl.evaluation.features import Features
from fastmcl.evaluation.memorising import memorising
from fastmcl.runs.folder import RunFolder
from helpers.commands import blobs, settings

PIXELS = ("--features", "pixels", "--json", "scores.json")


@pytest.fixture(autouse=True)
def few_features(monkeypatch):
    monkeypatch.setattr("fastmcl.evaluation.pixels.PIXEL_SIDE", 6)


def scores():
    return json.loads(Path("scores.json").read_bytes())


def noise(count, seed, shape=(8, 12, 3)):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def searched(samples, real):
    return memorising(np.array_split(samples, 2), Dataset({"images": real}), Path("cache"), lambda done, total: None)


def test_the_search_agrees_with_brute_force_over_the_whole_set_and_its_mirror_images(monkeypatch):
    monkeypatch.setattr(memorising_module, "BLOCK", 16)
    samples, real = noise(20, 0), noise(50, 1)

    def distances(queries):
        both = np.stack([real, real[:, :, ::-1]]).astype(float)
        return np.sqrt(np.square(queries[:, None, None] - both).mean(axis=(3, 4, 5))).min(axis=1)

    found = searched(samples, real).scores
    assert found["nearest_distance"] == pytest.approx(np.median(distances(samples).min(axis=1)), rel=1e-5)
    assert found["real_nearest_distance"] == pytest.approx(np.median(np.sort(distances(real))[:, 1]), rel=1e-5)
    assert found["near_copies"] == found["real_near_copies"] == 0


def test_noisy_mirrored_and_repeated_images_count_as_copies_and_blurred_ones_do_not():
    real = noise(50, 1)
    real[40:] = real[40]
    samples = np.concatenate([real[:4] ^ noise(4, 2) // 16, real[49:, :, ::-1], 128 + noise(15, 3) // 64])
    found = searched(samples, real).scores
    assert found["near_copies"] == 5 / 20 and found["real_near_copies"] == 10 / 50
    assert found["nearest_distance"] < found["real_nearest_distance"]


def test_a_copy_of_an_image_that_count_leaves_out_heads_the_grid(fastmcl):
    samples, real = noise(20, 0), noise(400, 1)
    samples[7] = real[399, :, ::-1] ^ 1
    np.save("samples.npy", samples), np.save("real.npy", real)
    command = "eval", "--samples", "samples.npy", "--data", "real.npy", *PIXELS, "--count", 20
    assert "wrote pairs.png" in fastmcl(*command, "--pairs", "pairs.png").out
    assert scores()["near_copies"] == 1 / 20 and scores()["method"]["shape"] == [8, 12, 3]
    first_pair = np.asarray(Image.open("pairs.png"))[3:11, 3:28]
    assert (first_pair[:, :12] == samples[7]).all() and (first_pair[:, 13:] == real[399, :, ::-1]).all()
    assert "ends in .png" in fastmcl(*command, "--pairs", "real.npy", status=2).err
    np.save("points.npy", np.zeros((30, 2), np.float32))
    points = "eval", "--samples", "points.npy", "--data", "points.npy"
    assert "needs real images" in fastmcl(*points, "--pairs", "p.png", status=2).err


def test_a_feature_network_sees_nothing_of_what_is_under_a_clear_pixel():
    features = Features("own", network=lambda images: (images.flatten(1), None), device=torch.device("cpu"))
    images = noise(2, 0, (4, 6, 4))
    images[0, ..., 3], images[1, ..., 3] = 0, 255
    clear, opaque = features(images)[0]
    assert (clear == 255).all() and (opaque == images[1, ..., :3].transpose(2, 0, 1).ravel()).all()


def test_a_wide_transparent_run_scores_as_its_samples_do_with_its_own_fit(fastmcl, tiny):
    np.save("sprites.npy", noise(24, 0, (10, 10, 4)))
    frame = {"data.fit": "pad", "data.resample": "nearest"}
    shape = settings(frame | {"data.size": [16, 24], "data.channels": 4})
    fastmcl("train", *tiny, "--data", "sprites.npy", *shape, "--out", "run", "--steps", 1)
    fastmcl("sample", "run", "--count", 24, "--out", "samples.npy")
    fastmcl("eval", "run", *PIXELS, "--count", 24)
    of_run, of_samples = scores(), []
    for fitting in (frame, {}):
        fastmcl("eval", "--samples", "samples.npy", "--data", "sprites.npy", *PIXELS, *settings(fitting))
        of_samples.append(scores())
    for name in ("distance", "kernel_distance", "nearest_distance"):
        assert of_samples[0][name] == pytest.approx(of_run[name], rel=1e-3)
        assert of_samples[1][name] != pytest.approx(of_run[name], rel=1e-2)
    assert of_run["method"]["background"] == "white"
    fastmcl("report", "run")


def test_the_classifier_is_trained_once_from_its_own_seed_and_never_tested_on_what_it_learned(monkeypatch):
    images, labels = blobs(60, 8)
    state = torch.get_rng_state()
    first = train_classifier(images, labels, Path("cache"))
    assert torch.equal(state, torch.get_rng_state())
    assert first.accuracy == 1 and (first(blobs(8, 8, seed=1)[0]) == labels[:8]).all()
    torch.manual_seed(1)
    assert (train_classifier(images, labels, Path("other")).features(images) == first.features(images)).all()
    repeated = np.tile(noise(100, 0, (8, 8, 1)), (10, 1, 1, 1))
    assert train_classifier(repeated, np.arange(1000) % 4, Path("cache")).accuracy < 0.7
    monkeypatch.setattr(classifier_module, "_train", lambda *arguments: pytest.fail("trained again"))
    assert (train_classifier(images, labels, Path("cache")).features(images) == first.features(images)).all()


def test_a_stacked_set_has_its_modes_counted_in_training_and_in_eval(fastmcl, tiny):
    stack = {"data.stack_channels": True, "data.channels": 3, "data.size": 16}
    scored = {"eval.every": 1, "eval.count": 20, "eval.features": "pixels"}
    fastmcl("train", *tiny, *settings(stack | scored), "--out", "run", "--steps", 1)
    logged = RunFolder(Path("run")).metrics()[-1]["scores"]
    assert "KL of the modes" in fastmcl("eval", "run", *PIXELS).out
    assert logged["modes"] == 64 and logged["mode_kl"] == scores()["mode_kl"]

    grey = blobs(4, seed=5)[0][..., 0]
    np.save("two-modes.npy", grey[[[0, 1, 2], [2, 1, 0]] * 10].transpose(0, 2, 3, 1))
    fastmcl("eval", "--samples", "two-modes.npy", "--data", "blobs.npz", *PIXELS, "--set", "data.stack_channels=true")
    assert scores()["modes_covered"] == 2 and scores()["mode_kl"] == pytest.approx(np.log(32))
    assert scores()["classifier_accuracy"] == 1
