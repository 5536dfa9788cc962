"""A set that is given in Python: an array, a tensor or a map-style Dataset. It is read once, into the cache.

From then on it is a .npy file like any other, so resuming, scoring and the commands need only its path.
"""

import random
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account, some
from fastmcl.data.array_files import read_array
from fastmcl.data.cache import cache_key
from fastmcl.data.decode import Progress, decode_into
from fastmcl.data.digests import array_digest
from fastmcl.data.frame import Frame
from fastmcl.data.keys import LABEL_KEYS, choose_key
from fastmcl.data.labels import labels_from_list
from fastmcl.data.load import write_points
from fastmcl.data.real_set import stored_sets
from fastmcl.data.source import Item, Source
from fastmcl.errors import UserError
from fastmcl.files import explaining

CHANNEL_COUNTS = (1, 3, 4)
SAMPLE_KEYS = ("image", "img", "images", "pixel_values", "point", "points", "x")


@contextmanager
def _seeded() -> Iterator[None]:
    """Random transforms then give every rank, and every resume, the same pictures."""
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


def _as_hwc(value: Any, name: str) -> np.ndarray:
    """Where both ends could be the channels, a tensor's are first and anything else's last."""
    array = _as_array(value)
    if array.dtype.kind in "buif" and array.size and array.ndim in (2, 3):
        if array.ndim == 2:
            return array[..., None]
        first, last = array.shape[0] in CHANNEL_COUNTS, array.shape[2] in CHANNEL_COUNTS
        if first and (isinstance(value, torch.Tensor) or not last):
            return array.transpose(1, 2, 0)
        if last:
            return array
    found = f"has shape {list(array.shape)}" if array.dtype.kind in "buif" else f"is a {type(value).__name__}"
    raise UserError(
        f"{name} {found}, but an image is a PIL image, an HW or HWC array, or a CHW tensor, with 1, 3 or 4 channels. "
        'Points need model.kind = "mlp"'
    )


def _has_parts(item: Any) -> bool:
    """Whether an item is a sample with more beside it, and not a point or a picture that is written as a list."""
    if not isinstance(item, tuple | list) or not item or np.isscalar(item[0]) or getattr(item[0], "ndim", 1) == 0:
        return False
    return isinstance(item, tuple) or not all(isinstance(part, list) for part in item)


def _normalised_means(dataset: Any) -> list[float]:
    """The channel means of a torchvision Normalize in the Dataset's transform, if it has one."""
    transform = getattr(dataset, "transform", None)
    steps = getattr(transform, "transforms", [transform])
    found = (step.mean for step in steps if type(step).__name__ == "Normalize" and hasattr(step, "mean"))
    return _as_array(next(found, [])).ravel().tolist()


class DatasetSource(Source):
    def __init__(self, dataset: Any, settings: DataSettings) -> None:
        super().__init__(Path(f"the {type(dataset).__name__}"), Account())
        if _is_samples_and_labels(dataset):
            if len(dataset[0]) != len(dataset[1]):
                raise UserError(f"there are {len(dataset[1]):,} labels for {len(dataset[0]):,} samples")
            dataset = list(zip(*dataset, strict=True))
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
        self._dataset, self._settings = dataset, settings
        self.seen_labels: list[Any] = []

    def __len__(self) -> int:
        return len(self._dataset)

    def version(self) -> list[object]:
        raise NotImplementedError("only reading a Dataset can tell whether it has changed")

    def _sample_and_label(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            keys, settings = list(map(str, item)), self._settings
            key = choose_key(keys, SAMPLE_KEYS, settings.key, "data.key", self.path)
            if key is None:
                raise UserError(f"the items of {self.path} have {some(keys)}; data.key names the one with the samples")
            label_key = choose_key(keys, LABEL_KEYS, settings.label_key, "data.label_key", self.path)
            return item[key], None if label_key is None else item[label_key]
        if _has_parts(item):
            if len(item) > 2:
                raise UserError(f"the items of {self.path} have {len(item)} parts; give a sample, or (sample, label)")
            return item[0], item[1] if len(item) == 2 else None
        return item, None

    def _samples(self) -> Iterator[tuple[str, Any]]:
        self.seen_labels = []
        with _seeded():
            for index in range(len(self)):
                sample, label = self._sample_and_label(self._dataset[index])
                self.seen_labels.append(label.tolist() if hasattr(label, "tolist") else label)
                yield f"item {index} of {self.path}", sample

    def items(self) -> Iterator[Item]:
        for name, sample in self._samples():
            pixels = _as_hwc(sample, name).copy()  # A Dataset may reuse its buffer while this waits to be decoded.
            yield Item(name, partial(np.asarray, pixels), pixels.nbytes)

    def points(self) -> Iterator[np.ndarray]:
        shape = None
        for name, sample in self._samples():
            point = _as_array(sample)
            shape = shape or point.shape
            if point.ndim != 1 or point.shape != shape or point.dtype.kind not in "iuf":
                raise UserError(f"{name} is {point.dtype} {list(point.shape)}, but points are numbers of one shape [D]")
            if not np.isfinite(point).all():
                raise UserError(f"{name} is not finite")
            yield point[None].astype(np.float32)


def _labels(source: DatasetSource, skipped: list[int], needed_by: str, account: Account) -> np.ndarray | None:
    left_out = set(skipped)
    given = [label for index, label in enumerate(source.seen_labels) if index not in left_out]
    try:
        if all(label is None for label in given):
            if not needed_by:
                return None
            raise UserError(f'the items of {source.path} have none. Give (image, label) pairs, or dicts with "label"')
        labels = labels_from_list(given, str(source.path))
        if not labels.present.all():
            raise UserError(f"{(~labels.present).sum():,} items of {source.path} have none")
    except UserError as fault:
        if needed_by:
            raise UserError(f"{needed_by} needs labels, but {fault}") from fault
        account.warnings.append(f"the labels are not used: {fault}")
        return None
    return labels.values


def store_dataset(
    dataset: Any, settings: DataSettings, points: bool, labels_for: str, progress: Progress
) -> tuple[Path, Account]:
    """Return the .npy file, whose folder is named by its content, and what reading converted or left out."""
    source, account, skipped = DatasetSource(dataset, settings), Account(), []
    stored = stored_sets(settings)
    with explaining("write", stored):
        stored.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=stored, prefix=".reading-")
    account.add("given", f"{len(source):,} items of {source.path}, read once into the cache")
    with scratch:
        samples = Path(scratch.name, "points.npy" if points else "images.npy")
        if points:
            write_points(source, samples)
        else:
            frame = Frame.of(settings.size, settings.channels, settings)
            outcome = decode_into(samples, source, frame, settings, progress)
            account.lines += outcome.lines
            account.warnings, skipped = outcome.warnings, outcome.skipped
            account.skip(outcome.reasons)
        labels = _labels(source, skipped, labels_for, account)
        folder = stored / cache_key([array_digest(read_array(samples)), None if labels is None else labels.tolist()])
        with explaining("write", folder):
            if not (folder / samples.name).exists():
                folder.mkdir(exist_ok=True)
                if labels is not None:
                    np.save(samples.with_name("labels.npy"), labels)
                    samples.with_name("labels.npy").replace(folder / "labels.npy")
                samples.replace(folder / samples.name)  # Last, since it marks the folder as whole.
    return folder / samples.name, account
