"""The real set that a config names: loading it, describing it, and knowing it again on a resume."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Protocol

import numpy as np

from fastmcl.config import Config
from fastmcl.config.data import DataSettings
from fastmcl.data.decode import Progress
from fastmcl.data.digests import array_digest
from fastmcl.data.download import downloaded
from fastmcl.data.load import ImageLoader, Samples, cache_folder, load_points, spread
from fastmcl.data.ring import ring_points
from fastmcl.data.source import Source
from fastmcl.data.sources import find_source
from fastmcl.data.stacked import stacked
from fastmcl.errors import UserError


class SetReader(Protocol):
    """What a task can ask for. `labels_for` names the setting that needs labels, if one does."""

    def points(self, labels_for: str) -> Samples: ...

    def images(self, labels_for: str) -> Samples: ...

    def captioned_images(self) -> Samples:
        """With the captions' embeddings as their conditions."""

    def target_images(self) -> Samples:
        """The second domain."""


class FileReader:
    """Reads the files that the settings name, or downloads their named set."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._data, self._encoder, self._cache = config.data, config.text.encoder, cache_folder(config.data.cache)
        self._progress = progress

    def _path(self) -> Path:
        return located(self._data.path, self._data) if self._data.path else downloaded(self._data.dataset, self._cache)

    def _settings(self, path: Path) -> DataSettings:
        """A set from Python was read by the user's settings as it was stored, and they must not apply twice."""
        data = self._data
        stored = DataSettings(fit=data.fit, resample=data.resample, legacy=data.legacy)
        return stored if came_from_python(path, data) else data

    def _mirrored(self, samples: Samples) -> Samples:
        return samples.with_mirror_images() if self._data.mirror else samples

    def _opened(self, path: Path) -> tuple[ImageLoader, Source]:
        settings = self._settings(path)
        loader = ImageLoader(self._data.size, self._data.channels, self._cache, self._progress, settings)
        return loader, find_source(path, settings=settings, cache=self._cache)

    def points(self, labels_for: str) -> Samples:
        if self._data.mirror:
            raise UserError("data.mirror flips images, and this run takes points")
        if is_ring(self._data):
            return Samples(ring_points())
        path = self._path()
        return load_points(path, self._cache, settings=self._settings(path), labels_for=labels_for)

    def images(self, labels_for: str) -> Samples:
        loader, source = self._opened(self._path())
        if not self._data.stack_channels:
            return self._mirrored(loader.images(source, labels_for))
        grey = dataclasses.replace(loader, channels=1).images(source, "data.stack_channels")
        return self._mirrored(stacked(grey, required_labels(grey, "data.stack_channels"), self._cache))

    def captioned_images(self) -> Samples:
        if came_from_python(path := self._path(), self._data):
            raise UserError("captions are read from files, not from a Dataset or an array; give the data as a path")
        loader, source = self._opened(path)
        return self._mirrored(loader.captioned(source, self._encoder))

    def target_images(self) -> Samples:
        loader, source = self._opened(located(self._data.target, self._data))
        return self._mirrored(loader.images(source))


def stored_sets(data: DataSettings) -> Path:
    """The folder of the sets that were given in Python."""
    return cache_folder(data.cache).resolve() / "datasets"


def came_from_python(path: Path, data: DataSettings) -> bool:
    """By its name alone, since the cache may have moved."""
    return re.fullmatch(r"datasets/[0-9a-f]{32}/(images|points)\.npy", "/".join(path.parts[-3:])) is not None


def located(path: str, data: DataSettings) -> Path:
    """A set from Python is named by its content, so a copy in the present cache is the same set."""
    named = Path(path)
    in_cache = stored_sets(data).joinpath(*named.parts[-2:])
    return in_cache if came_from_python(named, data) and in_cache.exists() else named


def is_ring(data: DataSettings) -> bool:
    return data.dataset == "ring" and not data.path


def check_paths(data: DataSettings) -> None:
    for path in (data.path, data.target):
        if path and not located(path, data).exists():
            advice = "; it came from Python, so give `data=` again" if came_from_python(Path(path), data) else ""
            raise UserError(f"the data path {path} does not exist{advice}")


def required_labels(samples: Samples, setting: str) -> np.ndarray:
    labels = samples.read_labels()
    if labels is None:
        raise UserError(f"{setting} needs labels, from the data file or from sub-folders, and the data has none")
    return labels


def describe_data(samples: Samples, resident: bool) -> list[str]:
    count, *shape = samples.array.shape
    what = f"points in {shape[0]} dimensions" if len(shape) == 1 else f"images of {'×'.join(map(str, shape))}"
    if samples.conditions is not None and samples.conditions.ndim > 1:
        others = len(samples.conditions)
        what += f" with {others:,} captions" if samples.conditions.ndim == 2 else f" as the target of {others:,} others"
    place = "held on the device" if resident else "streamed from a memory map"
    return [*samples.account, f"data    {count:,} {what}, {place}"]


def digest_of_set(samples: Samples, labels_for: str) -> str:
    """What a checkpoint keeps of the data: a digest of every sample, and of whatever else the run learns from."""
    # Captions count as text, because their embeddings differ in the last bits from one machine to the next.
    parts = [samples.digest(), samples.captions_digest]
    if samples.other_domain is not None:
        parts.append(samples.other_domain.digest())
    if labels_for:
        parts.append(array_digest(required_labels(samples, labels_for)))
    return f"{len(samples.array)} samples, {hashlib.sha256(' '.join(parts).encode()).hexdigest()[:32]}"


def _format_1_fingerprint(samples: Samples) -> str:
    digest = hashlib.sha256(spread(samples.array, 1024).tobytes())
    if samples.captions_digest:
        digest.update(samples.captions_digest.encode())
    elif samples.conditions is not None:
        digest.update(spread(samples.conditions, 1024).tobytes())
    return f"{len(samples.array)} samples, {digest.hexdigest()[:16]}"


def is_same_data(saved: str, now: str, samples: Samples) -> bool:
    """Whether `samples`, whose fingerprint is `now`, are the data of a checkpoint that kept `saved`."""
    is_format_1 = re.fullmatch(r"\d+ samples, [0-9a-f]{16}", saved)
    return saved == (_format_1_fingerprint(samples) if is_format_1 else now)
