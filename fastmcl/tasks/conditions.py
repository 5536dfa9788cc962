"""What a generator takes beside its noise: nothing, a class, a caption or an input image.

Conditions are held as stored values, one row for each sample: class numbers, caption embeddings or uint8 NHWC images.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fastmcl.config import Config
from fastmcl.config.local_paths import require_paths
from fastmcl.data import sentences
from fastmcl.data.arrays import release_pages
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.data.normalise import to_network
from fastmcl.errors import UserError, nearest

Pick = Callable[[np.ndarray], np.ndarray]
"""From samples' numbers to their conditions."""


class Trained(Protocol):
    """What a condition may ask of a trained run."""

    config: Config
    shapes: Shapes
    class_counts: list[int]
    generator: Any

    def load_dataset(self) -> Dataset:
        """The data that the run was trained on."""

    def load_images(self, given: Any, shape: tuple[int, ...] = ()) -> Dataset:
        """Other images, fitted as the run's own were, to its size or to this height, width and channels."""


class Given(NamedTuple):
    """The conditions that a user has asked for."""

    values: np.ndarray
    images: Dataset | None = None
    """If they are images, with their files' names and how those were read."""


def picker(values: np.ndarray | None, repeat: int = 1, seed: int | None = None) -> Pick | None:
    """Each value for `repeat` samples running, in order or, given a seed, shuffled."""
    if values is None:
        return None
    order = np.arange(len(values)) if seed is None else np.random.default_rng(seed).permutation(len(values))

    def pick(numbers: np.ndarray) -> np.ndarray:
        picked = values[order[numbers // repeat % len(values)]]
        release_pages(values)
        return picked

    return pick


class Condition(ABC):
    """A subclass gives `examples`. The rest suits values that `Task.load` gives with the dataset."""

    input_name = "conditions"
    """The input's name in an ONNX file."""
    options: tuple[str, ...] = ()
    """The keywords of `Run.sample` that `parse` takes. With "head", a head is asked for and not found by rejection."""
    label_option = ""
    """The option that takes what `labels` gives. With one, file names show the condition and latents keep it."""
    default_count = 64
    """Samples for each condition that the user gives."""
    needs_dataset = True
    """Whether its values come from the run's data. If not, they are few, and `project` searches them."""
    needs_labels = False
    needs_target = False
    """Whether its values are a second dataset, of images."""
    has_pairs = False
    """Whether each of its values is the input of one image in the dataset."""
    factor = 0
    """If its values are images, how many times larger the samples' sides are."""
    is_aligned = True
    """Whether row i of `of_dataset` belongs to the dataset's sample i, and so goes to the discriminator with it."""
    adds_shapes = False
    """Whether the networks cannot be built until `shapes` has seen the data."""

    def shapes(self, shapes: Shapes, dataset: Dataset | None) -> Shapes:
        """`shapes`, with what the networks must know of this condition. With no dataset, the least it could be."""
        return shapes

    @abstractmethod
    def examples(self, shapes: Shapes, count: int) -> np.ndarray:
        """Varied values that are the same at every call and need no data."""

    def encode(self, values: Tensor, channels_last: bool = False) -> Tensor:
        """Stored values as the generator takes them."""
        return to_network(values, channels_last)

    def example_inputs(self, shapes: Shapes) -> tuple[Tensor, ...]:
        """The generator's inputs after its noise, for a batch of two."""
        return (torch.zeros_like(self.encode(torch.tensor(self.examples(shapes, 2)))),)

    def of_dataset(self, dataset: Dataset) -> np.ndarray | None:
        """The values that go with a dataset, each as often as it has them."""
        return dataset.conditions

    def choices(self, run: Trained) -> np.ndarray | None:
        """The values that a seed picks from, that a run's sample grids show and that `project` searches."""
        return self.of_dataset(run.load_dataset())

    def draw(self, run: Trained, seed: int) -> Pick | None:
        """The values for samples that are given none: each as often as the run's data has it."""
        return picker(self.choices(run), seed=seed)

    def draw_like_training(self, run: Trained, seed: int, count: int) -> Pick | None:
        """As `draw`, for `count` samples whose batches must vary as training's did."""
        return self.draw(run, seed)

    def parse(self, run: Trained, asked: Mapping[str, Any]) -> Given:
        """`asked` holds those of `options` that the user gave, and at least one. By default that is the values."""
        return Given(np.asarray(asked[self.options[0]], self.examples(run.shapes, 1).dtype))

    def for_samples(self, values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """A parsed value may stand for several, as a class does for its heads. A sample's number or seed picks one."""
        return values

    def spanned(self, values: np.ndarray) -> np.ndarray:
        """All that these parsed values stand for."""
        return values

    def picker(self, values: np.ndarray, repeat: int, seed: int) -> Pick:
        """Each parsed value for `repeat` samples running."""
        pick, first = picker(values, repeat), np.random.default_rng(seed).integers(2**62)
        assert pick is not None
        return lambda numbers: self.for_samples(pick(numbers), first + numbers)

    def labels(self, run: Trained, values: np.ndarray) -> list[str]:
        """Each value in words, if there is a `label_option`."""
        return [*map(str, values)]

    def classes_of(self, run: Trained, values: np.ndarray) -> np.ndarray:
        """Each value's class number, in a run that has classes."""
        return values

    def blend(self, first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray | None:
        """The value that lies `weight` of the way to `second`. Where there is none, a video fades between images."""
        return None


class NoCondition(Condition):
    """The generator takes noise alone. This is the one condition that is false."""

    needs_dataset = False

    def __bool__(self) -> bool:
        return False

    def examples(self, shapes: Shapes, count: int) -> np.ndarray:
        return np.empty((count, 0))

    def example_inputs(self, shapes: Shapes) -> tuple[Tensor, ...]:
        return ()

    def of_dataset(self, dataset: Dataset) -> None:
        return None

    def choices(self, run: Trained) -> None:
        return None


def listed(given: Any) -> list[str]:
    return [*map(str, given)] if isinstance(given, Iterable) and not isinstance(given, str) else [str(given)]


def class_numbers(shapes: Shapes, names: Iterable[str]) -> np.ndarray:
    known, names = {name: number for number, name in enumerate(shapes.classes)}, list(names)
    for name in names:
        if name not in known:
            raise UserError(
                f"this run has no class {name!r}; the nearest of its {len(known)} is {nearest(name, known)!r}"
            )
    return np.array([known[name] for name in names])


def in_proportion(counts: list[int], seed: int) -> np.ndarray:
    """A cycle of indices into `counts`, any stretch of which has about those proportions."""
    rng, shares = np.random.default_rng(seed), np.array(counts) // np.gcd.reduce(counts)
    order = rng.permutation(len(shares))
    turns = [
        (np.arange(shares[number]) + (rank + 0.5) / len(order)) / shares[number] for rank, number in enumerate(order)
    ]
    cycle = order.repeat(shares[order])[np.concatenate(turns).argsort(kind="stable")]
    # Or every seed would start with the commonest class.
    return cycle if shares.max() == 1 else np.roll(cycle, rng.integers(len(cycle)))


class ClassCondition(Condition):
    input_name = label_option = "classes"
    options = ("classes",)
    needs_dataset, needs_labels, adds_shapes = False, True, True

    def shapes(self, shapes: Shapes, dataset: Dataset | None) -> Shapes:
        return replace(shapes, classes=("",) if dataset is None else dataset.class_names())

    def examples(self, shapes: Shapes, count: int) -> np.ndarray:
        return np.arange(count) % len(shapes.classes)

    def choices(self, run: Trained) -> np.ndarray:
        return np.arange(len(run.shapes.classes))

    def draw(self, run: Trained, seed: int) -> Pick | None:
        return picker(in_proportion(run.class_counts, seed))

    def draw_like_training(self, run: Trained, seed: int, count: int) -> Pick | None:
        frequencies = np.array(run.class_counts) / sum(run.class_counts)
        return picker(np.random.default_rng(seed).choice(len(frequencies), count, p=frequencies), seed=seed)

    def parse(self, run: Trained, asked: Mapping[str, Any]) -> Given:
        return Given(class_numbers(run.shapes, listed(asked["classes"])))

    def labels(self, run: Trained, values: np.ndarray) -> list[str]:
        return [run.shapes.classes[number] for number in values]


class TextCondition(Condition):
    input_name, options = "embeddings", ("texts",)
    is_aligned, adds_shapes = False, True

    def shapes(self, shapes: Shapes, dataset: Dataset | None) -> Shapes:
        embeddings = None if dataset is None else self.of_dataset(dataset)
        return replace(shapes, embedding=1 if embeddings is None else embeddings.shape[1])

    def examples(self, shapes: Shapes, count: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((count, shapes.embedding), np.float32)

    def parse(self, run: Trained, asked: Mapping[str, Any]) -> Given:
        texts = listed(asked["texts"])
        if not all(text.strip() for text in texts):
            raise UserError("--text is empty")
        require_paths(run.config, "text.encoder")
        return Given(sentences.embed(texts, run.config.text.encoder))


class ImageCondition(Condition):
    input_name, options = "sources", ("inputs",)
    default_count, needs_target, is_aligned, factor = 8, True, False, 1
    channels = 0
    """0 is as many as the samples have."""

    def examples(self, shapes: Shapes, count: int) -> np.ndarray:
        shape = *(side // self.factor for side in shapes.sample[1:]), self.channels or shapes.sample[0]
        return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)

    def parse(self, run: Trained, asked: Mapping[str, Any]) -> Given:
        images = run.load_images(asked["inputs"], self.examples(run.shapes, 0).shape[1:])
        return Given(images.array, images)


class PairCondition(ImageCondition):
    default_count, needs_target, is_aligned, has_pairs = 1, False, True, True

    def __init__(self, channels: int, factor: int) -> None:
        self.channels, self.factor = channels, factor

    def of_dataset(self, dataset: Dataset) -> np.ndarray | None:
        return dataset.scored.conditions


BY_NAME = {None: NoCondition(), "class": ClassCondition(), "text": TextCondition(), "image": ImageCondition()}
FLAGS = {"classes": "--class", "texts": "--text", "inputs": "--input", "head": "--head"}
KINDS_OF_RUN = {
    "classes": "class-conditional",
    "texts": "text-to-image",
    "inputs": "translation, paired or upscale",
    "head": "cluster-head",
}


def check_options(condition: Condition, given: Iterable[str]) -> None:
    """Refuse the options that this condition does not take."""
    for option in given:
        if option in FLAGS and option not in condition.options:
            raise UserError(f"{FLAGS[option]} needs a {KINDS_OF_RUN[option]} run")
        if option not in condition.options:
            raise UserError(
                f"there is no option {option!r} here; this run takes {[*condition.options] or 'no condition'}"
            )


def as_condition(given: Condition | str | None) -> Condition:
    """What a task's `condition` stands for."""
    if isinstance(given, Condition):
        return given
    if not isinstance(given, str | None) or given not in BY_NAME:
        raise UserError(f'a task\'s condition is None, "class", "text", "image" or a fastmcl.Condition; got {given!r}')
    return BY_NAME[given]
