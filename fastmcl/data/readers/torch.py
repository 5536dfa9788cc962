"""Data that is given in Python: an array, a tensor or a map-style Dataset."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import CHANNEL_COUNTS, fits_float32, slices
from fastmcl.data.images.decode import as_shown
from fastmcl.data.labels import LABEL_KEYS, Labels, choose_key, labels_from_array, labels_from_list
from fastmcl.data.readers.containers import Container
from fastmcl.data.readers.reader import DataFiles, ImageArray, Item, Reader
from fastmcl.data.report import some
from fastmcl.errors import UserError

SAMPLE_KEYS = ("image", "img", "images", "pixel_values", "point", "points", "x")
POINTS_AT_ONCE = 1024


@contextmanager
def _seeded() -> Iterator[None]:
    """Random transforms then give every rank, and every resume, the same images."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, Image.Image) and not value.mode.startswith(("I", "F")):
        is_grey = value.mode in ("1", "L")
        value = value.convert("RGBA" if value.has_transparency_data else "L" if is_grey else "RGB")
    try:
        return np.asarray(value)
    except ValueError:  # Its parts differ in shape, so it is no sample. The caller says so.
        return np.array(None)


def _is_samples_and_labels(data: Any) -> bool:
    """Whether it is a pair such as (images, labels), and not two samples."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    try:
        return _as_array(data[0][0]).ndim > 0 and _as_array(data[1][0]).ndim <= 1
    except (TypeError, LookupError):
        return False


def _whole_arrays(data: Any) -> list[Any] | None:
    """The samples, and the labels if there are any, of data that holds them as arrays or tensors."""
    if type(data) is Subset and (whole := _whole_arrays(data.dataset)) and all(map(torch.is_tensor, whole)):
        return [part[torch.as_tensor(data.indices)] for part in whole]
    if getattr(type(data), "__getitem__", None) is TensorDataset.__getitem__:
        parts = list(data.tensors)
    else:
        parts = list(data) if _is_samples_and_labels(data) else [data]
    is_array = isinstance(parts[0], np.ndarray | torch.Tensor) and parts[0].ndim > 1
    return parts if is_array and len(parts) <= 2 and getattr(parts[0], "dtype", None) != np.dtype(object) else None


def _has_channels_first(shape: tuple[int, ...], is_tensor: bool) -> bool:
    """Where both ends could be the channels, a tensor's are first and anything else's last."""
    return len(shape) == 3 and shape[0] in CHANNEL_COUNTS and (is_tensor or shape[2] not in CHANNEL_COUNTS)


def _as_hwc(value: Any, name: str) -> np.ndarray:
    array = _as_array(value)
    if array.dtype.kind in "buif" and array.size and array.ndim in (2, 3):
        if array.ndim == 2:
            return array[..., None]
        if _has_channels_first(array.shape, isinstance(value, torch.Tensor)):
            return array.transpose(1, 2, 0)
        if array.shape[2] in CHANNEL_COUNTS:
            return array
    found = f"has shape {list(array.shape)}" if array.dtype.kind in "buif" else f"is a {type(value).__name__}"
    raise UserError(
        f"{name} {found}, but an image is a PIL image, an HW or HWC array, or a CHW tensor, with 1, 3 or 4 channels. "
        'Points need model.kind = "mlp"'
    )


def _has_parts(item: Any) -> bool:
    """Whether an item is a sample with more beside it, and not a point or an image that is written as a list."""
    if not isinstance(item, tuple | list) or not item or np.isscalar(item[0]) or getattr(item[0], "ndim", 1) == 0:
        return False
    return isinstance(item, tuple) or not all(isinstance(part, list) for part in item)


def _normalised_means(dataset: Any) -> list[float]:
    """The channel means of a torchvision Normalize in the Dataset's transform, if it has one."""
    transform = getattr(dataset, "transform", None)
    steps = getattr(transform, "transforms", [transform])
    found = (step.mean for step in steps if type(step).__name__ == "Normalize" and hasattr(step, "mean"))
    return _as_array(next(found, [])).ravel().tolist()


def _own_names(dataset: Any, label_key: str | None) -> Sequence[str] | None:
    """torchvision's `classes`, or a Hugging Face ClassLabel's `names`."""
    if getattr(dataset, "target_transform", None) is not None:  # Its labels may be any other numbers.
        return None
    features = getattr(dataset, "features", None)
    names = getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
    numbers = getattr(dataset, "class_to_idx", None)
    if names is None and isinstance(numbers, Mapping) and set(numbers.values()) == set(range(len(numbers))):
        names = sorted(numbers, key=numbers.__getitem__)
    names = getattr(dataset, "classes", None) if names is None else names
    names = names.tolist() if isinstance(names, np.ndarray) else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return None
    if all(name.startswith(f"{number} - ") for number, name in enumerate(names)):  # MNIST's "7 - seven" is 7.
        return None
    return names if len(set(names)) == len(names) else None


def _names_by_item(dataset: Any, label_key: str | None) -> list[Sequence[str] | None]:
    if isinstance(dataset, ConcatDataset):
        return [names for part in dataset.datasets for names in _names_by_item(part, label_key)]
    if isinstance(dataset, Subset):
        whole = _names_by_item(dataset.dataset, label_key)
        return [whole[index] for index in dataset.indices]
    return [_own_names(dataset, label_key)] * len(dataset)


def _has_class_names(dataset: Any) -> bool:
    return _has_class_names(dataset.dataset) if isinstance(dataset, Subset) else _own_names(dataset, None) is not None


def _named_labels(dataset: Any, labels: list[Any], label_key: str | None) -> list[Any]:
    """Each item's label as its own Dataset names it. If one of them has no name, all stay as they are."""
    by_item = _names_by_item(dataset, label_key)
    if len(by_item) != len(labels):
        return labels
    named = []
    for label, names in zip(labels, by_item, strict=True):
        if names is None or type(label) is not int or not -1 <= label < len(names):
            if len({tuple(own) for own in {id(own): own for own in by_item}.values() if own}) > 1:
                raise UserError(f"the parts of the Dataset number their classes differently, and {label!r} has no name")
            return labels
        named.append(None if label == -1 else names[label])
    return named


class TorchReader(Reader):
    """It has no files and no version, since only reading a Dataset can tell whether it has changed."""

    def __init__(self, dataset: Any, settings: DataSettings) -> None:
        name = Path(f"the {type(dataset).__name__}")
        super().__init__(DataFiles(name, Container(name), [], settings))
        self._whole = _whole_arrays(dataset)
        if _is_samples_and_labels(dataset):
            if len(dataset[0]) != len(dataset[1]):
                raise UserError(f"there are {len(dataset[1]):,} labels for {len(dataset[0]):,} samples")
            dataset = dataset[0] if self._whole else list(zip(*dataset, strict=True))
        if isinstance(dataset, Mapping):
            raise UserError(f"the data has the parts {some(map(str, dataset))}; give one of them")
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, IterableDataset):
            raise UserError(
                f"the data must be a path, an array, a tensor or a map-style Dataset; got {type(dataset).__name__}"
                + ("; give its .dataset" if hasattr(dataset, "dataset") else "")
            )
        if len(dataset) == 0:
            raise UserError(f"{self.path} is empty")
        if len(set(_normalised_means(dataset))) > 1:
            raise UserError(
                f"{self.path} normalises each channel differently, so its colours cannot be read. "
                "Leave Normalize out of its transform: fastmcl scales the pixels to [-1, 1] itself"
            )
        self._dataset = dataset
        self._seen_labels: list[Any] = []
        self._label_key: str | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def _sample_and_label(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            keys, settings = list(map(str, item)), self.settings
            key = choose_key(keys, SAMPLE_KEYS, settings.key, "data.key", self.path)
            if key is None:
                raise UserError(f"the items of {self.path} have {some(keys)}; data.key names the one with the samples")
            self._label_key = choose_key(keys, LABEL_KEYS, settings.label_key, "data.label_key", self.path)
            return item[key], None if self._label_key is None else item[self._label_key]
        if _has_parts(item):
            if len(item) > 2:
                raise UserError(f"the items of {self.path} have {len(item)} parts; give a sample, or (sample, label)")
            return item[0], item[1] if len(item) == 2 else None
        return item, None

    def _samples(self) -> Iterator[tuple[str, Any]]:
        self._seen_labels, holder = [], str(self.path)
        with _seeded():
            for index in range(len(self)):
                sample, label = self._sample_and_label(self._dataset[index])
                self._seen_labels.append(label.tolist() if hasattr(label, "tolist") else label)
                yield f"item {index} of {holder}", sample

    def items(self) -> Iterator[Item]:
        return self._each_image() if self._images is None else self._images.items()

    def _each_image(self) -> Iterator[Item]:
        for name, sample in self._samples():
            if isinstance(sample, Image.Image) and self.rules.turns_pil_images:
                sample = as_shown(sample)
            pixels = _as_hwc(sample, name).copy()  # A Dataset may reuse its buffer while this waits to be decoded.
            yield Item(name, partial(np.asarray, pixels), pixels.nbytes)

    @cached_property
    def _images(self) -> ImageArray | None:
        if self._whole is None:
            return None
        samples = self._whole[0]
        _as_hwc(samples[0], f"item 0 of {self.path}")  # Refuses what is no image.
        is_nchw = _has_channels_first(samples.shape[1:], isinstance(samples, torch.Tensor))

        def as_nhwc(rows: np.ndarray) -> np.ndarray:
            return rows.transpose(0, 2, 3, 1) if is_nchw else rows.reshape(*rows.shape[:3], -1)

        return ImageArray(self.path, _as_array(samples), as_nhwc)

    def image_array(self) -> ImageArray | None:
        return self._images

    def _each_point(self) -> Iterator[np.ndarray]:
        shape = None
        for name, sample in self._samples():
            point = _as_array(sample)
            shape = shape or point.shape
            if point.ndim != 1 or not point.size or point.shape != shape or point.dtype.kind not in "iuf":
                raise UserError(f"{name} is {point.dtype} {list(point.shape)}, but points are numbers of one shape [D]")
            yield point.copy()

    def points(self) -> Iterator[np.ndarray]:
        each, done = self._each_point(), 0
        parts = map(np.stack, iter(lambda: list(itertools.islice(each, POINTS_AT_ONCE)), []))
        if self._whole is not None:
            next(self._each_point())  # Refuses what is no point.
        for rows in parts if self._whole is None else slices(_as_array(self._whole[0])):
            if not fits_float32(rows):
                row = done + [fits_float32(point) for point in rows].index(False)
                raise UserError(f"item {row} of {self.path} is not finite")
            done += len(rows)
            yield rows

    def labels(self) -> Labels | None:
        """Known once the samples have been read."""
        origin, given = str(self.path), self._seen_labels
        if self._whole is not None:
            if len(self._whole) == 1:
                return None
            stored = self._whole[1]
            if isinstance(stored, torch.Tensor) or getattr(stored, "dtype", np.dtype(object)).kind in "biuf":
                labels = labels_from_array(_as_array(stored), origin)
                if len(labels.values) == len(self) and not _has_class_names(self._dataset):
                    return labels
            given = [label.tolist() if hasattr(label, "tolist") else label for label in stored]
        if all(label is None for label in given):
            return None
        if self.rules.names_classes:
            given = _named_labels(self._dataset, given, self._label_key)
        return labels_from_list(given, origin)

    def all_labels(self, skipped: list[int], are_needed: bool) -> Labels | None:
        """Those of the items that were not skipped, each of which must have one."""
        if (labels := self.labels()) is None:
            if are_needed:
                raise UserError(f'the items of {self.path} have none. Give (image, label) pairs, or dicts with "label"')
            return None
        labels = labels.of_rows(np.delete(np.arange(len(labels.values)), skipped))
        if missing := (~labels.present).sum():
            raise UserError(f"{missing:,} items of {self.path} have none")
        return labels
