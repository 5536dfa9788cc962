"""A small CNN, trained from a fixed seed on labelled real images, that says which class an image shows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy

from fastmcl.data.cache import array_digest, cache_key, made_once
from fastmcl.errors import UserError
from fastmcl.files import atomic_file

RECIPE_VERSION = 1
"""Raise it whenever the same images would train another classifier."""
SIDE = 32
STEPS, MOST_EPOCHS, BATCH, PEAK_RATE = 2000, 20, 64, 5e-3
HELD_OUT_SHARE = 0.1
JUDGING_BATCH = 256


def _network(channels: int, classes: int) -> nn.Sequential:
    def halving(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, kernel, 2, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        convolutions = [*halving(channels, 16, 5), *halving(16, 32, 3), *halving(32, 64, 3)]
        dense = [nn.Flatten(), nn.Linear(64 * (SIDE // 8) ** 2, 64), nn.ReLU(), nn.Linear(64, classes)]
    return nn.Sequential(*convolutions, *dense)


def _inputs(images: np.ndarray) -> Tensor:
    inputs = torch.tensor(images).permute(0, 3, 1, 2) / 255
    return inputs if inputs.shape[2:] == (SIDE, SIDE) else adaptive_avg_pool2d(inputs, SIDE)


def _in_batches(layers: Callable[[Tensor], Tensor], images: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        starts = range(0, len(images), JUDGING_BATCH)
        return torch.cat([layers(_inputs(images[start : start + JUDGING_BATCH])) for start in starts]).numpy()


@dataclass(frozen=True)
class Classifier:
    """It takes uint8 NHWC images. It runs on the CPU, so that it judges alike whatever drew them."""

    network: nn.Sequential
    classes: int
    accuracy: float
    """On real images that it was not trained on."""

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return _in_batches(self.network, images).argmax(axis=1)

    def features(self, images: np.ndarray) -> np.ndarray:
        """The last hidden layer."""
        return _in_batches(self.network[:-1], images)


def _distinct(images: np.ndarray) -> np.ndarray:
    """One index for each different image, so that none is both learned and held out."""
    rows = np.ascontiguousarray(images).reshape(len(images), -1)
    return np.sort(np.unique(rows.view(f"V{rows.shape[1]}"), return_index=True)[1])


def _train(network: nn.Sequential, images: np.ndarray, labels: np.ndarray) -> float:
    """Return the held-out accuracy."""
    random = np.random.default_rng(0)
    order = random.permutation(_distinct(images))
    if len(order) < 2:
        raise UserError("a classifier cannot be trained on a dataset whose images are all the same")
    held_out, learned = np.split(order, [max(1, int(HELD_OUT_SHARE * len(order)))])
    steps = int(np.clip(MOST_EPOCHS * len(learned) // BATCH, 20, STEPS))
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=steps)
    with torch.enable_grad():
        for batch in np.resize(learned, (steps, BATCH)):
            optimizer.zero_grad()
            logits = network(_inputs(images[batch]))
            cross_entropy(logits, torch.tensor(labels[batch], dtype=torch.int64), label_smoothing=0.05).backward()
            optimizer.step()
            schedule.step()
    return float((_in_batches(network.eval(), images[held_out]).argmax(axis=1) == labels[held_out]).mean())


def train_classifier(images: np.ndarray, labels: np.ndarray, cache: Path) -> Classifier:
    """`labels` are numbers from 0. The weights are kept in `cache`, and the same dataset trains only once."""
    classes = int(labels.max()) + 1
    network = _network(images.shape[3], classes)
    path = cache / "statistics" / f"{cache_key([RECIPE_VERSION, array_digest(images), array_digest(labels)])}.pt"

    def train_and_save() -> float:
        accuracy = _train(network, images, labels)
        with atomic_file(path) as file:
            torch.save(network.state_dict(), file)
        return accuracy

    accuracy = made_once(path, train_and_save)
    network.load_state_dict(torch.load(path, weights_only=True))
    return Classifier(network.eval(), classes, accuracy)
