"""The condition of a run with cluster heads. A stored value holds a weight for each head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.errors import UserError
from fastmcl.tasks.conditions import Condition, Given, Pick, Trained, class_numbers, listed

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2⁶⁴ over the golden ratio. Its multiples spread evenly, however few are taken."""


class HeadCondition(Condition):
    input_name, label_option = "heads", "head"
    options = ("head", "classes")
    needs_dataset, adds_shapes = False, True

    def __init__(self, heads: int) -> None:
        self._one_hot = np.eye(heads, dtype=np.float32)

    def shapes(self, shapes: Shapes, dataset: Dataset | None) -> Shapes:
        """Each class needs a head at least."""
        has_classes = dataset is not None and dataset.labels is not None and len(dataset.classes) <= len(self._one_hot)
        return replace(shapes, classes=dataset.class_names()) if dataset is not None and has_classes else shapes

    def examples(self, shapes: Shapes, count: int) -> np.ndarray:
        return self._one_hot[np.arange(count) % len(self._one_hot)]

    def example_inputs(self, shapes: Shapes) -> tuple[Tensor, ...]:
        return (torch.zeros(2, dtype=torch.int64),)

    def of_dataset(self, dataset: Dataset) -> None:
        return None

    def choices(self, run: Trained) -> np.ndarray:
        return self._one_hot

    def draw(self, run: Trained, seed: int) -> Pick:
        return self.picker(run.generator.frequencies.numpy(force=True)[None], 1, seed)

    def for_samples(self, values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """One head for each, as often as the value weighs it."""
        quantiles = (numbers.astype(np.uint64) * GOLDEN + GOLDEN) / 2.0**64
        cumulative = values.astype(np.float64).cumsum(1)
        return self._one_hot[(cumulative >= quantiles[:, None] * cumulative[:, -1:]).argmax(1)]

    def spanned(self, values: np.ndarray) -> np.ndarray:
        return self._one_hot[values.any(0)]

    def parse(self, run: Trained, asked: Mapping[str, Any]) -> Given:
        if asked.keys() == {"head", "classes"}:
            raise UserError("each head lies within one class, so give --head or --class, not both")
        if "head" in asked:
            names = listed(asked["head"])
            if wrong := [name for name in names if not name.isdecimal() or int(name) >= len(self._one_hot)]:
                raise UserError(f"--head must be from 0 to {len(self._one_hot) - 1}; got {wrong[0]}")
            return Given(self._one_hot[[*map(int, names)]])
        if not run.shapes.classes:
            raise UserError("--class needs a run whose data had classes, and no more of them than it has heads")
        numbers = class_numbers(run.shapes, listed(asked["classes"]))
        classes, frequencies = (x.numpy(force=True) for x in (run.generator.head_classes, run.generator.frequencies))
        return Given((classes == numbers[:, None]) * frequencies)

    def labels(self, run: Trained, values: np.ndarray) -> list[str]:
        return [*map(str, values.argmax(1))]

    def classes_of(self, run: Trained, values: np.ndarray) -> np.ndarray:
        return run.generator.head_classes.numpy(force=True)[values.argmax(1)]

    def blend(self, first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray:
        return (1 - weight) * first + weight * second
