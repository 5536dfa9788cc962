"""A data path to the one array that training sees, through a cache of decoded sets."""

import hashlib
import itertools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from fastmcl.config.data import DataSettings, Size
from fastmcl.data.account import Account, some
from fastmcl.data.array_files import read_array
from fastmcl.data.arrays import release_pages, slices
from fastmcl.data.cache import cache_folder as cache_folder
from fastmcl.data.cache import cache_key, made_once
from fastmcl.data.decode import Outcome, Progress, are_still_unreadable, check_skipped, decode_into
from fastmcl.data.digests import array_digest, mapped_digest
from fastmcl.data.frame import Frame, has_stray_hidden_colour
from fastmcl.data.labels import Labels
from fastmcl.data.mirror import Mirrored
from fastmcl.data.point_files import write_points
from fastmcl.data.ranges import BYTES, Ranges
from fastmcl.data.sentences import cached_embeddings
from fastmcl.data.source import Source
from fastmcl.data.sources import AUTOMATIC, find_source
from fastmcl.errors import UserError

DECODER_VERSION = 3
"""Raise it whenever the same files would decode to other pixels."""


@dataclass
class Samples:
    array: np.ndarray
    """uint8 NHWC images or `[N, D]` points (float32 where it keeps their detail), usually a memory map."""
    read_classes: Callable[[], np.ndarray | None] = lambda: None
    """Each sample's class as the files name it, or None unless every sample has one."""
    notes: list[str] = field(default_factory=list)
    """Warnings: what was left out, and readings that may not be the intended ones."""
    names: list[str] = field(default_factory=list)
    """Each sample's file, where it has one."""
    conditions: np.ndarray | None = None
    """What a conditional generator gets: each sample's class number, caption embeddings, or another domain's images."""
    caption_spans: np.ndarray | None = None
    """`[N, 2]`: the row of each sample's first caption in `conditions`, and how many it has."""
    captions_digest: str = ""
    account: list[str] = field(default_factory=list)
    """Lines that say what was taken, its classes, and what was converted."""
    known_digest: Callable[[], str] | None = None
    """Gives `array_digest(array)` without reading the array again."""
    other_domain: "Samples | None" = None
    """For translation: the set whose array is `conditions`."""
    unmirrored: "Samples | None" = None
    """With data.mirror: the first half alone."""

    def with_mirror_images(self) -> "Samples":
        """Twice as many samples. A mirror image has the class and the captions of its original."""
        classes, spans = self.read_classes(), self.caption_spans
        both = None if classes is None else np.tile(classes, 2)
        return replace(
            self,
            array=cast(np.ndarray, Mirrored(self.array)),
            read_classes=lambda: both,
            names=self.names * 2,
            caption_spans=None if spans is None else np.tile(spans, (2, 1)),
            account=[*self.account, f"mirror  added the mirror images of all {len(self.array):,}"],
            known_digest=lambda: hashlib.sha256(f"{self.digest()} mirrored".encode()).hexdigest(),
            unmirrored=self,
        )

    def read_labels(self) -> np.ndarray | None:
        """The classes as int64 from 0, in the order of their names."""
        classes = self.read_classes()
        return None if classes is None else np.unique(classes, return_inverse=True)[1].astype(np.int64)

    def class_names(self) -> tuple[str, ...]:
        classes = self.read_classes()
        return () if classes is None else tuple(map(str, np.unique(classes)))

    def digest(self) -> str:
        """Of every value in `array`."""
        return array_digest(self.array) if self.known_digest is None else self.known_digest()


def spread(array: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows, evenly spaced."""
    rows = []
    for index in np.linspace(0, len(array) - 1, min(count, len(array))).astype(np.int64):
        rows.append(np.array(array[index]))
        release_pages(array)
    return np.stack(rows)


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


def _samples(source: Source, array: np.ndarray, kept: np.ndarray, labels: Labels | None) -> Samples:
    """`kept` marks the source's samples that are in `array`."""
    account, classes = source.account, None
    if labels is not None and (labels := labels.of_rows(kept)).present.any():
        account.add("classes", labels.describe())
        classes = labels.values if labels.present.all() else None
    names = list(itertools.compress(source.names() or [], kept))
    return Samples(array, lambda: classes, account.warnings, names, account=account.lines)


def load_points(
    path: Path, cache: Path | None = None, *, settings: DataSettings = AUTOMATIC, labels_for: str = ""
) -> Samples:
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
    samples.known_digest = lambda: mapped_digest(points, file, cache)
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
) -> Samples:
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

    def images(self, source: Source, labels_for: str = "") -> Samples:
        """`labels_for` names the setting that needs labels, if one does. Images without one are then left out."""
        if not labels_for:
            return self._decoded(source, None, None)[0]
        labels = _labels(source, lambda: len(source), labels_for, self.settings)
        wanted = None if labels is None else _leave_out(source, labels.present, "label", self.settings)
        return self._decoded(source, wanted, labels)[0]

    def captioned(self, source: Source, encoder: str) -> Samples:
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
        samples.conditions = cached_embeddings(texts, encoder, self.cache)
        samples.caption_spans = np.stack([counts.cumsum() - counts, counts], axis=1)
        samples.captions_digest = hashlib.sha256(json.dumps([texts, counts.tolist()]).encode()).hexdigest()
        return samples

    def _decoded(self, source: Source, wanted: np.ndarray | None, labels: Labels | None) -> tuple[Samples, np.ndarray]:
        """The samples, and the mask of the source's images that are among them."""
        packed = _already_packed(source, self._frame, self.settings, self.cache) if wanted is None else None
        if packed is None:
            array, outcome = self._through_cache(source, wanted)
            kept = _kept(outcome, wanted)
        else:
            array, kept = packed, np.ones(len(packed), bool)
        samples = _samples(source, array, kept, labels or _labels(source, lambda: len(kept), "", self.settings))
        if packed is None:
            samples.known_digest = lambda: outcome.digest
        else:
            samples.known_digest = lambda: mapped_digest(array, source.path, self.cache)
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
) -> Samples:
    """`size` is a square's side, or (height, width). `settings` give the fit and the filter."""
    source = find_source(path, settings=settings, cache=cache)
    return ImageLoader(size, channels, cache, progress, settings).images(source)


def load_like(path: Path, data: DataSettings, progress: Progress) -> Samples:
    """Pictures other than a run's own set, brought to its size and channels as that set was."""
    settings = data.for_other_files()
    return load_images(path, data.size, data.channels, cache_folder(data.cache), progress, settings=settings)
