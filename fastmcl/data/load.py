"""A data path to the one array that training sees, through a cache of decoded sets."""

import hashlib
import itertools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from fastmcl.config import Config
from fastmcl.config.data import DataSettings, Size
from fastmcl.data.account import Account, some
from fastmcl.data.array_files import read_array
from fastmcl.data.arrays import slices
from fastmcl.data.arrays import spread as spread
from fastmcl.data.builtin import downloaded, is_ring, ring_points, stacked
from fastmcl.data.cache import cache_folder as cache_folder
from fastmcl.data.cache import cache_key, made_once
from fastmcl.data.dataset import Dataset
from fastmcl.data.decode import Outcome, Progress, are_still_unreadable, check_skipped, decode_into
from fastmcl.data.digests import array_digest, mapped_digest
from fastmcl.data.frame import Frame, has_stray_hidden_colour
from fastmcl.data.labels import Labels
from fastmcl.data.point_files import write_points
from fastmcl.data.ranges import BYTES, Ranges
from fastmcl.data.report import no_progress
from fastmcl.data.sentences import cached_embeddings
from fastmcl.data.source import Source
from fastmcl.data.sources import AUTOMATIC, find_source
from fastmcl.errors import UserError

DECODER_VERSION = 3
"""Raise it whenever the same files would decode to other pixels."""


class Samples(Dataset):  # ALIAS
    def __new__(cls, array, read_classes=lambda: None, notes=(), names=(), conditions=None, caption_spans=None):  # type: ignore
        dataset = Dataset({"points" if array.ndim == 2 else "images": array}, conditions=conditions)
        dataset.columns |= {"names": np.array(names, object)} if names else {}
        dataset.columns |= {} if caption_spans is None else {"captions": caption_spans}
        return dataset if read_classes() is None else dataset.with_classes(read_classes())


def _labels(source: Source, count: Callable[[], int], needed_by: str, settings: DataSettings) -> Labels | None:
    """Faulty labels stop only a run that needs them."""
    try:
        labels = source.labels()
        labels = labels if labels is None or settings.legacy else labels.spelt_alike()
        if labels is not None and len(labels.values) != count():
            raise UserError(f"there are {len(labels.values):,} labels in {labels.origin}, for {count():,} samples")
    except UserError as fault:
        if needed_by:
            raise UserError(f"{needed_by} needs labels, but {fault}") from fault
        source.account.warnings.append(f"the labels are not used: {fault}")
        return None
    if needed_by and (labels is None or not labels.present.any()):
        raise UserError(
            f"{needed_by} needs labels, and none were found in {source.path}. They come from sub-folders, a "
            'dataset.json, or a column or array called "label", as in a metadata.csv; data.label_key names another'
        )
    if needed_by and labels and (alike := labels.look_alikes()):
        source.account.warnings.append(f"these are taken as different classes: {some(alike)}")
    return labels


def _leave_out(source: Source, present: np.ndarray, lack: str, settings: DataSettings) -> np.ndarray | None:
    """Account for the samples that lack what the run needs. Return the mask of the others, if any do."""
    if present.all():
        return None
    names = source.names()
    reasons = [f"{names[row] if names else f'row {row}'}: it has no {lack}" for row in np.flatnonzero(~present)]
    check_skipped(len(reasons), len(present), settings.max_skipped, f"have no {lack}", reasons)
    source.account.skip(reasons)
    return present


def _samples(source: Source, array: np.ndarray, kept: np.ndarray, labels: Labels | None) -> Dataset:
    """`kept` marks the source's samples that are in `array`."""
    account, classes = source.account, None
    if labels is not None and (labels := labels.of_rows(kept)).present.any():
        account.add("classes", labels.describe())
        classes = labels.values if labels.present.all() else None
    names = list(itertools.compress(source.names() or [], kept))
    columns = {"points" if array.ndim == 2 else "images": array} | ({"names": np.array(names, object)} if names else {})
    dataset = Dataset(columns, report=account)
    return dataset if classes is None else dataset.with_classes(classes)


def load_points(
    path: Path, cache: Path | None = None, *, settings: DataSettings = AUTOMATIC, labels_for: str = ""
) -> Dataset:
    """`labels_for` names the setting that needs labels, if one does."""
    cache = cache or cache_folder(settings.cache)
    source = find_source(path, settings=settings, cache=cache, points=True)
    stored = source.mapped()
    if stored is not None and stored.dtype == np.float32:
        for _ in source.points():  # Refuses what is not finite points.
            pass
        points, file = stored, Path(str(cast(np.memmap, stored).filename))
    else:
        file = cache / "decoded" / f"{cache_key([DECODER_VERSION, 'points', settings.legacy, *source.version()])}.npy"
        made_once(file, lambda: write_points(source.points, file, settings.legacy))
        points = read_array(file)
    labels = _labels(source, lambda: len(points), labels_for, settings)
    kept = _leave_out(source, labels.present, "label", settings) if labels_for and labels else None
    if kept is not None:
        return _samples(source, points[kept], kept, labels)
    samples = _samples(source, points, np.ones(len(points), bool), labels)
    samples.digests["points"] = lambda: mapped_digest(points, file, cache)
    return samples


def _hides_colours(array: np.ndarray, source: Source, cache: Path) -> bool:
    record = cache / "decoded" / f"{cache_key([DECODER_VERSION, 'hidden colours', *source.version()])}.json"
    return bool(made_once(record, lambda: any(map(has_stray_hidden_colour, slices(array)))))


def _already_packed(source: Source, frame: Frame, settings: DataSettings, cache: Path) -> np.ndarray | None:
    array = source.mapped()
    if array is None or array.dtype != np.uint8 or array.shape[1:] != frame.shape:
        return None
    ranges = Ranges(None if settings.range == "auto" else settings.range)
    if extent := source.extent():
        ranges.choose(extent, str(source.path))
    if not array.flags.c_contiguous or ranges.of("uint8") != BYTES:
        return None
    return None if frame.keeps_alpha and _hides_colours(array, source, cache) else array


def _report(account: Account, outcome: Outcome, rest: str = "") -> None:
    account.lines += outcome.lines
    account.warnings += outcome.warnings
    account.skip(outcome.reasons, rest)


def _kept(outcome: Outcome, wanted: np.ndarray | None) -> np.ndarray:
    kept = np.ones(outcome.count, bool) if wanted is None else wanted.copy()
    kept[outcome.skipped] = False
    return kept


def pack_images(
    source: Source, out: Path, size: Size, channels: int, progress: Progress, settings: DataSettings = AUTOMATIC
) -> Dataset:
    """Decode a set into the .npy file `out`."""
    outcome = decode_into(out, source, Frame.of(size, channels, settings), settings, progress)
    _report(source.account, outcome)
    return _samples(source, read_array(out), _kept(outcome, None), _labels(source, lambda: outcome.count, "", settings))


@dataclass
class ImageLoader:
    """Turns any source into samples of one size."""

    size: Size
    channels: int
    cache: Path
    progress: Progress
    settings: DataSettings = AUTOMATIC

    @property
    def _frame(self) -> Frame:
        return Frame.of(self.size, self.channels, self.settings)

    def images(self, source: Source, labels_for: str = "") -> Dataset:
        """`labels_for` names the setting that needs labels, if one does. Images without one are then left out."""
        if not labels_for:
            return self._decoded(source, None, None)[0]
        labels = _labels(source, lambda: len(source), labels_for, self.settings)
        wanted = None if labels is None else _leave_out(source, labels.present, "label", self.settings)
        return self._decoded(source, wanted, labels)[0]

    def captioned(self, source: Source, encoder: str) -> Dataset:
        captions = source.captions() or []
        if not any(captions):
            raise UserError(
                f"no image in {source.path} has a caption. Captions come from a .txt beside each picture or in a text/ "
                "folder beside images/ (give the folder that holds both), a metadata.csv or metadata.jsonl with "
                'file_name and text, or a column or array called "text"; data.caption_key names another'
            )
        wanted = _leave_out(source, np.array([bool(texts) for texts in captions]), "caption", self.settings)
        samples, kept = self._decoded(source, wanted, None)
        captions = list(itertools.compress(captions, kept))
        counts = np.array([len(texts) for texts in captions])
        texts = list(itertools.chain.from_iterable(captions))
        samples.conditions = samples.embeddings = cached_embeddings(texts, encoder, self.cache)
        samples.columns["captions"] = np.stack([counts.cumsum() - counts, counts], axis=1)
        samples.digests["captions"] = lambda: hashlib.sha256(json.dumps([texts, counts.tolist()]).encode()).hexdigest()
        return samples

    def _decoded(self, source: Source, wanted: np.ndarray | None, labels: Labels | None) -> tuple[Dataset, np.ndarray]:
        """The samples, and the mask of the source's images that are among them."""
        packed = _already_packed(source, self._frame, self.settings, self.cache) if wanted is None else None
        if packed is None:
            array, outcome = self._through_cache(source, wanted)
            kept = _kept(outcome, wanted)
        else:
            array, kept = packed, np.ones(len(packed), bool)
        samples = _samples(source, array, kept, labels or _labels(source, lambda: len(kept), "", self.settings))
        if packed is None:
            samples.digests["images"] = lambda: outcome.digest
        else:
            samples.digests["images"] = lambda: mapped_digest(array, source.path, self.cache)
        return samples, kept

    def _through_cache(self, source: Source, wanted: np.ndarray | None) -> tuple[np.ndarray, Outcome]:
        left_out = [] if wanted is None else np.flatnonzero(~wanted).tolist()
        choices = (DECODER_VERSION, self._frame, self.settings.range, self.settings.legacy, left_out)
        pixels = self.cache / "decoded" / f"{cache_key(itertools.chain(choices, source.version()))}.npy"

        def decode() -> dict[str, object]:
            outcome = decode_into(pixels, source, self._frame, self.settings, self.progress, wanted)
            outcome.digest = array_digest(read_array(pixels))
            return asdict(outcome)

        def still_holds(record: dict[str, Any]) -> bool:
            return are_still_unreadable(source, record["skipped"], self._frame)

        outcome = Outcome(**made_once(pixels, decode, still_holds))
        tried = outcome.count - len(left_out)
        check_skipped(len(outcome.skipped), tried, self.settings.max_skipped, "cannot be read", outcome.reasons)
        _report(source.account, outcome, f"; {pixels.with_suffix('.json')} lists them")
        return read_array(pixels), outcome


def load_images(
    path: Path, size: Size, channels: int, cache: Path, progress: Progress, *, settings: DataSettings = AUTOMATIC
) -> Dataset:
    """`size` is a square's side, or (height, width). `settings` give the fit and the filter."""
    source = find_source(path, settings=settings, cache=cache)
    return ImageLoader(size, channels, cache, progress, settings).images(source)


def load_like(path: Path, data: DataSettings, progress: Progress) -> Dataset:
    """Pictures other than a run's own set, brought to its size and channels as that set was."""
    settings = data.for_other_files()
    return load_images(path, data.size, data.channels, cache_folder(data.cache), progress, settings=settings)


def load_dataset(
    settings: DataSettings,
    path: str | Path = "",
    *,
    points: bool = False,
    labels_for: str = "",
    encoder: str | None = None,
    progress: Progress = no_progress,
) -> Dataset:
    from fastmcl.data.real_set import came_from_python, located

    cache, path = cache_folder(settings.cache), path or settings.path
    if points and settings.mirror:
        raise UserError("data.mirror flips images, and this run takes points")
    if points and not path and is_ring(settings):
        return Dataset({"points": ring_points()})
    path = located(str(path), settings) if path else downloaded(settings.dataset, cache)
    own = settings
    if came_from_python(path, settings):
        if encoder is not None:
            raise UserError("captions are read from files, not from a Dataset or an array; give the data as a path")
        own = DataSettings(fit=settings.fit, resample=settings.resample, legacy=settings.legacy)
    if points:
        return load_points(path, cache, settings=own, labels_for=labels_for)
    source = find_source(path, settings=own, cache=cache)
    loader = ImageLoader(settings.size, 1 if settings.stack_channels else settings.channels, cache, progress, own)
    if settings.stack_channels:
        dataset = stacked(loader.images(source, "data.stack_channels"), cache)
    else:
        dataset = loader.images(source, labels_for) if encoder is None else loader.captioned(source, encoder)
    return dataset.with_mirror_images() if settings.mirror else dataset


@dataclass
class Loader:
    """`load_dataset` with a run's settings, as a task gets it."""

    config: Config
    progress: Progress = no_progress

    def load(self, path: str = "", *, points: bool = False, labels_for: str = "", captions: bool = False) -> Dataset:
        data, encoder = self.config.data, self.config.text.encoder if captions else None
        return load_dataset(data, path, points=points, labels_for=labels_for, encoder=encoder, progress=self.progress)

    def images(self, labels_for: str = "") -> Dataset:
        return self.load(labels_for=labels_for)

    def points(self, labels_for: str = "") -> Dataset:
        return self.load(points=True, labels_for=labels_for)

    def captioned_images(self) -> Dataset:  # ALIAS
        return self.load(captions=True)

    def target_images(self) -> Dataset:  # ALIAS
        return self.load(self.config.data.target)


def check_paths(settings: DataSettings) -> None:
    from fastmcl.data import real_set

    real_set.check_paths(settings)


def store_dataset(*arguments: Any, **options: Any) -> tuple[Path, Account]:
    from fastmcl.data import datasets

    return datasets.store_dataset(*arguments, **options)


def decode_in_memory(images: Any, settings: DataSettings, progress: Progress) -> tuple[np.ndarray, list[str]]:
    from fastmcl.data import datasets

    return datasets.decode_in_memory(images, settings, progress)
