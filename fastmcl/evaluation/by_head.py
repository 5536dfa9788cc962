"""The real and the generated samples that each head is the expert of."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from fastmcl.data.arrays import spread
from fastmcl.data.dataset import Dataset
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.write import grid, png, scatter
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.conditions import picker

ASSIGNMENT = "network.assignment.heads"
LARGEST_SIDE = 128
DRAWS_PER_HEAD, MOST_REAL = 100, 2000
ROW = 12


def clusters_of(checkpoint: Checkpoint) -> np.ndarray | None:
    """Each real image's head, in a run with cluster heads."""
    assignment = checkpoint.tensors.get(ASSIGNMENT)
    return None if assignment is None else assignment.numpy()


def _sorted(trained: TrainedRun, judged: Iterable[tuple[Iterable[np.ndarray], np.ndarray]], count: int) -> np.ndarray:
    """`[M, count, H, W, C]`, from batches of images with their heads. Where a head has too few, the rest is grey."""
    channels, height, width = trained.shapes.sample
    stride, found = -(-max(height, width) // LARGEST_SIDE), np.zeros(trained.config.model.heads, int)
    cells = np.full((len(found), count, -(-height // stride), -(-width // stride), channels), 128, np.uint8)
    cells[..., 3:] = 255
    for images, heads in judged:
        for image, head in zip(images, heads, strict=True):
            if found[head] < count:
                cells[head, found[head]] = image[::stride, ::stride]
            found[head] += 1
        if found.min() >= count:
            break
    return cells


def real_by_head(
    trained: TrainedRun, dataset: Dataset, clusters: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The images, and each head's share. Without `clusters`, the discriminator says whose each image is."""
    if clusters is not None:
        rows, heads = np.arange(len(clusters)), clusters
    else:
        dataset = dataset.scored
        rows = spread(np.arange(len(dataset)), MOST_REAL)
        heads = trained.real_experts(dataset, rows)
    own = [rows[heads == head] for head in range(trained.config.model.heads)]
    shown = {head: spread(each, count) for head, each in enumerate(own) if len(each)}
    judged = ((dataset.array[taken], np.full(len(taken), head)) for head, taken in shown.items())
    return _sorted(trained, judged, count), np.array([*map(len, own)]) / len(rows)


def _judged_draws(trained: TrainedRun) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    drawn = trained.batches(DRAWS_PER_HEAD * trained.config.model.heads, 0, trained.condition.draw(trained, 0))
    return ((batch.samples, trained.experts(batch.samples, batch.conditions)) for batch in drawn)


def generated_by_head(trained: TrainedRun, count: int) -> np.ndarray:
    """A generator that takes a head is asked for each. Any other's samples go to the discriminator."""
    if "head" not in trained.condition.options:
        return _sorted(trained, _judged_draws(trained), count)
    heads = trained.config.model.heads
    drawn = trained.generate(count * heads, 0, picker(trained.condition.examples(trained.shapes, heads), count))
    return _sorted(trained, [(chain.from_iterable(drawn), np.arange(heads).repeat(count))], count)


def specialisation_grid(trained: TrainedRun) -> bytes:
    """A row of generated images for each head, from head 0 down. Points are coloured by head instead."""
    if trained.shapes.are_points:
        return scatter(*map(np.concatenate, zip(*_judged_draws(trained), strict=True)))
    return png(grid(np.concatenate(generated_by_head(trained, ROW)), ROW))


def head_names(trained: TrainedRun) -> list[str]:
    """Each head's number, and its class if it lies within one."""
    heads, condition, classes = trained.config.model.heads, trained.condition, trained.shapes.classes
    if not classes or "head" not in condition.options:
        return [*map(str, range(heads))]
    numbers = condition.classes_of(trained, condition.examples(trained.shapes, heads))
    return [f"{head}  {classes[number][:20]}" for head, number in enumerate(numbers)]
