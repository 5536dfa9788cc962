"""Heads are assigned after training as they are during it."""

from pathlib import Path

import numpy as np
import pytest
import torch

from fastmcl.data.dataset import Dataset
from fastmcl.data.normalise import to_network
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.conditions import picker
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for
from helpers.commands import blobs, last_checkpoint, settings
from helpers.engines import DEFAULT_TERMS

RELEASED = Path(__file__).parents[1] / "runs" / "released"


def as_training_assigns(checkpoint, stored, batch, training=True):
    networks = build_networks(task_for(checkpoint.config), checkpoint.shapes)
    for name, network in networks.items():
        network.load_state_dict(checkpoint.weights(f"network.{name}."))
        network.train(training)
    batches = to_network(torch.tensor(stored)).split(batch)
    return torch.cat([task_for(checkpoint.config).best_heads(networks, images, None) for images in batches]).numpy()


def test_real_and_generated_samples_get_the_heads_that_training_gives_them(fastmcl, tiny):
    coarse = np.random.default_rng(0).integers(0, 256, (512, 4, 4, 1), np.uint8)
    real = coarse.repeat(4, axis=1).repeat(4, axis=2)
    np.save("real.npy", real)
    sizes = settings(DEFAULT_TERMS | {"train.batch": 64, "train.latent_batch": 64, "optimizer.lr": 1e-9})
    fastmcl("train", "paper-mnist", *tiny[1:], "--data", "real.npy", "--out", "run", "--steps", 50, *sizes)
    checkpoint = Checkpoint.load(last_checkpoint(Path("run")))
    trained = TrainedRun(checkpoint)
    generated = np.concatenate([*trained.generate(512, 0)])
    found = trained.real_experts(Dataset({"images": real}), np.arange(512)), trained.experts(generated)
    for samples, experts in zip((real, generated), found, strict=True):
        expected = as_training_assigns(checkpoint, samples, 64)
        by_running_statistics = as_training_assigns(checkpoint, samples, 64, training=False)
        assert (experts == expected).mean() > 0.92 > (by_running_statistics == expected).mean()


@pytest.mark.parametrize("name", ["photos", "mnist-conditional", "cifar10-sngan"])
def test_a_released_run_gives_a_sample_one_head_whatever_is_beside_it(name):
    checkpoint = Checkpoint.load(RELEASED / f"format-1-{name}.safetensors")
    if name == "photos":  # So that the minibatch stddev decides heads, as it comes to in a longer run.
        checkpoint.tensors["network.discriminator.conv.weight"][:, -1] *= 100
    trained = TrainedRun(checkpoint)
    pick = picker(np.arange(len(trained.shapes.classes)) if trained.shapes.classes else None)
    samples, classes = next(trained.generate(24, 0, pick)), pick and pick(np.arange(24))
    together = trained.experts(samples, classes)
    alone = [trained.experts(samples[[row]], pick and classes[[row]])[0] for row in range(24)]
    assert together.tolist() == alone

    if name == "photos":
        truncated = TrainedRun(checkpoint)
        truncated.steer(truncation=0)
        assert np.array_equal(truncated.experts(samples), together)


def test_generated_classes_are_calibrated_at_their_real_frequencies(fastmcl, tiny):
    np.savez("skewed.npz", images=blobs(40)[0], labels=np.arange(40) // 36)
    fastmcl("train", *tiny, "--data", "skewed.npz", "--out", "run", "--steps", 1, "--set", "model.conditional=true")
    assert TrainedRun.open("run")._generated_like_training(500)[1].mean() == pytest.approx(0.1, abs=0.04)
