"""From a path and its settings to a `Dataset`, through a cache of decoded images and parsed points."""

import hashlib
import io
import itertools
import json
import re
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from fastmcl.config import Config
from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import read_npy, slices, write_points
from fastmcl.data.builtin import downloaded, is_ring, ring_points, stacked
from fastmcl.data.cache import array_digest, cache_folder, cache_key, made_once, mapped_digest, remember_digest
from fastmcl.data.dataset import Dataset
from fastmcl.data.images.decode import image_shape
from fastmcl.data.images.resize import ResizeSpec, has_stray_hidden_colour
from fastmcl.data.images.value_range import BYTES
from fastmcl.data.labels import Labels
from fastmcl.data.pack import Outcome, Packer, are_still_unreadable
from fastmcl.data.readers.detect import open_reader
from fastmcl.data.readers.reader import Reader
from fastmcl.data.readers.torch import TorchReader
from fastmcl.data.report import LoadReport, Progress, check_skipped, no_progress, some
from fastmcl.data.sentences import cached_embeddings
from fastmcl.errors import UserError
from fastmcl.files import explaining

DECODER_VERSION = 4
"""Raise it whenever the same files would decode to other pixels, or to another record."""
MEASURED_IMAGES = 64


def load_dataset(
    settings: DataSettings,
    path: str | Path = "",
    *,
    points: bool = False,
    labels_for: str = "",
    encoder: str | None = None,
    spec: ResizeSpec | None = None,
    progress: Progress = no_progress,
) -> Dataset:
    """The images or the `points` at `path`, which by default is the settings' own path or built-in dataset.

    `labels_for` names the setting that needs labels, if one does, and `encoder` asks for captions and embeds them.
    Samples that lack what is asked for are left out.
    """
    cache, path = cache_folder(settings.cache), path or settings.path
    if points and settings.mirror:
        raise UserError("data.mirror flips images, and this run takes points")
    if points and not path and is_ring(settings):
        return Dataset({"points": ring_points()})
    if encoder is not None and _came_from_python(Path(path)):
        raise UserError("captions are read from files, not from a Dataset or an array; give the data as a path")
    reader, spec = reader_of(settings, path, points), spec or ResizeSpec.of(settings)
    if settings.stack_channels and not points:
        dataset = stacked(_read(reader, replace(spec, channels=1), "data.stack_channels", None, progress), cache)
    else:
        dataset = _read(reader, spec, labels_for, encoder, progress)
    return dataset.with_mirror_images() if settings.mirror else dataset


def reader_of(settings: DataSettings, path: str | Path = "", points: bool = False) -> Reader:
    path = _located(path, settings) if path else downloaded(settings.dataset, cache_folder(settings.cache))
    if _came_from_python(path):  # The user's settings applied as it was stored, and must not apply twice.
        settings = DataSettings(cache=settings.cache, legacy=settings.legacy)
    return open_reader(path, settings, points)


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

    def pairs(self, input_channels: int, input_side: str) -> Dataset:
        from fastmcl.data.pairs import load_pairs

        data = self.config.data
        inputs = data.model_copy(update={"channels": input_channels or data.channels})
        return load_pairs(data, inputs, input_side, self.progress)

    def tiles(self, factor: int) -> Dataset:
        from fastmcl.data.pairs import load_tiles

        return load_tiles(self.config.data, factor, self.progress)


def pack_images(settings: DataSettings, path: Path, out: Path, progress: Progress) -> Dataset:
    """Decode the images at `path` into the .npy file `out`, and not into the cache."""
    reader = open_reader(path, settings)
    outcome = Packer(reader, ResizeSpec.of(settings), progress).save(out)
    outcome.add_to(reader.report)
    dataset = Dataset({"images": read_npy(out)}, report=reader.report)
    return _with_labels(dataset, _labels(reader, outcome.count), outcome.kept(None))


def _read(reader: Reader, spec: ResizeSpec, labels_for: str, encoder: str | None, progress: Progress) -> Dataset:
    points = _points(reader) if reader.files.points else None
    labels, captions, wanted = None, [], None
    if labels_for and (labels := _labels(reader, len(reader), labels_for)):
        wanted = _without_lacking(reader, wanted, labels.present, "label")
    if encoder is not None:
        captions = _captions(reader)
        wanted = _without_lacking(reader, wanted, np.array([bool(texts) for texts in captions]), "caption")
    if points is None:
        dataset, kept = _images(reader, spec, wanted, progress)
    elif wanted is None:
        dataset, kept = _whole_file("points", points, reader.cache)
    else:
        dataset, kept = Dataset({"points": points[wanted]}), wanted
    dataset.report, dataset.kept = reader.report, kept
    if names := reader.names():
        dataset.columns["names"] = np.array(names, object)[kept]
    if encoder is not None:
        _add_captions(dataset, list(itertools.compress(captions, kept)), encoder, reader.cache)
    return _with_labels(dataset, labels or _labels(reader, len(kept)), kept)


def _without_lacking(reader: Reader, wanted: np.ndarray | None, present: np.ndarray, lack: str) -> np.ndarray | None:
    """The mask `wanted`, in which None stands for all, less the samples that lack a label or a caption."""
    if present.all():
        return wanted
    names = reader.names()
    reasons = [f"{names[row] if names else f'row {row}'}: it has no {lack}" for row in np.flatnonzero(~present)]
    check_skipped(reasons, len(present), reader.settings.max_skipped, f"have no {lack}")
    reader.report.skip(reasons)
    return present if wanted is None else wanted & present


def _unless_faulty(read: Callable[[], Labels | None], needed_by: str, report: LoadReport) -> Labels | None:
    """Faulty labels stop only a run that needs them."""
    try:
        return read()
    except UserError as fault:
        if needed_by:
            raise UserError(f"{needed_by} needs labels, but {fault}") from fault
        report.warnings.append(f"the labels are not used: {fault}")
        return None


def _labels(reader: Reader, count: int, needed_by: str = "") -> Labels | None:
    def read() -> Labels | None:
        if (labels := reader.labels()) and len(labels.values) != count:
            raise UserError(f"there are {len(labels.values):,} labels in {labels.origin}, for {count:,} samples")
        return labels.spelt_alike() if labels and reader.rules.names_classes else labels

    labels = _unless_faulty(read, needed_by, reader.report)
    if needed_by and (labels is None or not labels.present.any()):
        raise UserError(
            f"{needed_by} needs labels, and none were found in {reader.path}. They come from sub-folders, a "
            'dataset.json, or a column or array called "label", as in a metadata.csv; data.label_key names another'
        )
    if needed_by and labels and (alike := labels.look_alikes()):
        reader.report.warnings.append(f"these are taken as different classes: {some(alike)}")
    return labels


def _with_labels(dataset: Dataset, labels: Labels | None, kept: np.ndarray) -> Dataset:
    if labels is None or not (labels := labels.of_rows(kept)).present.any():
        return dataset
    dataset.report.add("classes", labels.describe())
    return dataset.with_classes(labels.values) if labels.present.all() else dataset


def _captions(reader: Reader) -> list[list[str]]:
    if not any(captions := reader.captions()):
        raise UserError(
            f"no image in {reader.path} has a caption. Captions come from a .txt beside each image or in a text/ "
            "folder beside images/ (give the folder that holds both), a metadata.csv or metadata.jsonl with "
            'file_name and text, or a column or array called "text"; data.caption_key names another'
        )
    return captions


def _add_captions(dataset: Dataset, captions: list[list[str]], encoder: str, cache: Path) -> None:
    counts = np.array([len(texts) for texts in captions])
    texts = list(itertools.chain.from_iterable(captions))
    dataset.columns["captions"] = np.stack([counts.cumsum() - counts, counts], axis=1)
    dataset.conditions = dataset.embeddings = cached_embeddings(texts, encoder, cache)
    # Of the text, because embeddings differ in the last bits from one machine to the next.
    digest = hashlib.sha256(json.dumps([texts, counts.tolist()]).encode()).hexdigest()
    dataset.digests["captions"] = lambda: digest


def _whole_file(column: str, array: np.ndarray, cache: Path) -> tuple[Dataset, np.ndarray]:
    """A dataset that is all the rows of a mapped .npy file."""
    file = Path(str(cast(np.memmap, array).filename))
    dataset = Dataset({column: array}, digests={column: lambda: mapped_digest(array, file, cache)})
    return dataset, np.ones(len(array), bool)


def _points(reader: Reader) -> np.ndarray:
    if (points := reader.mapped()) is not None and points.dtype == np.float32:
        for _ in reader.points():  # Refuses what is not finite points.
            pass
        return points
    file = reader.cached("decoded", ".npy", DECODER_VERSION, "points")
    made_once(file, lambda: write_points(reader.points, file, reader.rules.allows_float64))
    return read_npy(file)


def _is_packed(array: np.ndarray, reader: Reader, spec: ResizeSpec) -> bool:
    """Whether decoding would only copy it."""
    if (
        array.dtype != np.uint8
        or array.shape[1:] != spec.shape
        or type(spec) is not ResizeSpec
        or not array.flags.c_contiguous
    ):
        return False
    ranges = reader.ranges()
    if extent := reader.extent():
        ranges.choose(extent, str(reader.path))
    if ranges.of("uint8") != BYTES:
        return False
    record = reader.cached("decoded", ".json", DECODER_VERSION, "hidden colours")
    return not (spec.keeps_alpha and made_once(record, lambda: any(map(has_stray_hidden_colour, slices(array)))))


def _images(
    reader: Reader, spec: ResizeSpec, wanted: np.ndarray | None, progress: Progress
) -> tuple[Dataset, np.ndarray]:
    """The dataset, and the mask of the reader's samples that are in it."""
    if wanted is None and (stored := reader.mapped()) is not None and _is_packed(stored, reader, spec):
        return _whole_file("images", stored, reader.cache)
    left_out = [] if wanted is None else np.flatnonzero(~wanted).tolist()
    file = reader.cached("decoded", ".npy", DECODER_VERSION, spec, reader.settings.range, left_out)

    def decode() -> dict[str, Any]:
        outcome = Packer(reader, spec, progress).save(file, wanted)
        return asdict(replace(outcome, digest=array_digest(read_npy(file))))

    outcome = Outcome(**made_once(file, decode, lambda record: are_still_unreadable(reader, record["skipped"], spec)))
    check_skipped(outcome.reasons, outcome.count - len(left_out), reader.settings.max_skipped, "cannot be read")
    outcome.add_to(reader.report, f"; {file.with_suffix('.json')} lists them")
    return Dataset({"images": read_npy(file)}, digests={"images": lambda: outcome.digest}), outcome.kept(wanted)


def decode_in_memory(images: Any, settings: DataSettings, progress: Progress) -> tuple[np.ndarray, list[str]]:
    """Images other than a run's own, as uint8 NHWC that is fitted as its data was; and the warnings."""
    reader, file = TorchReader(images, settings.for_other_files()), io.BytesIO()
    Packer(reader, ResizeSpec.of(settings), progress).write(file).add_to(reader.report)
    file.seek(0)
    return np.load(file), reader.report.warnings


def store_dataset(
    given: Any, settings: DataSettings, points: bool, labels_for: str, progress: Progress
) -> tuple[Path, LoadReport]:
    """Read data that was given in Python into a .npy file in the cache, whose folder is named by its content.

    From then on it is a file like any other, so resuming, scoring and the commands need only its path.
    """
    reader, stored, skipped = TorchReader(given, settings), _stored_datasets(settings), []
    with explaining("write", stored):
        stored.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=stored, prefix=".reading-")
    reader.report.add("given", f"{len(reader):,} items of {reader.path}, read once into the cache")
    with scratch:
        samples = Path(scratch.name, "points.npy" if points else "images.npy")
        if points:
            write_points(reader.points, samples, reader.rules.allows_float64)
        else:
            outcome = Packer(reader, ResizeSpec.of(settings), progress).save(samples)
            outcome.add_to(reader.report)
            skipped = outcome.skipped
        labels = _unless_faulty(lambda: reader.all_labels(skipped, bool(labels_for)), labels_for, reader.report)
        digest = array_digest(read_npy(samples))
        folder = stored / cache_key([digest, labels and array_digest(labels.values)])
        with explaining("write", folder):
            if not (folder / samples.name).exists():
                folder.mkdir(exist_ok=True)
                if labels is not None:
                    np.save(samples.with_name("labels.npy"), labels.values)
                    samples.with_name("labels.npy").replace(folder / "labels.npy")
                samples.replace(folder / samples.name)  # Last, since it marks the folder as whole.
    remember_digest(folder / samples.name, reader.cache, digest)
    return folder / samples.name, reader.report


def _stored_datasets(settings: DataSettings) -> Path:
    return cache_folder(settings.cache).resolve() / "datasets"


def _came_from_python(path: Path) -> bool:
    """By its name alone, since the cache may have moved."""
    return re.fullmatch(r"datasets/[0-9a-f]{32}/(images|points)\.npy", "/".join(path.parts[-3:])) is not None


def _located(path: str | Path, settings: DataSettings) -> Path:
    """Data from Python is named by its content, so a copy in the present cache is the same data."""
    named = Path(path)
    in_cache = _stored_datasets(settings).joinpath(*named.parts[-2:])
    return in_cache if _came_from_python(named) and in_cache.exists() else named


def typical_side(given: Any, settings: DataSettings) -> int:
    """The median shorter side of some of the images in a path, or in data that is given in Python."""
    if isinstance(given, str):
        given = _located(given, settings) if given else downloaded(settings.dataset, cache_folder(settings.cache))
    reader = open_reader(given, settings) if isinstance(given, Path) else TorchReader(given, settings)
    sides, step = [], max(1, len(reader) // MEASURED_IMAGES) if reader.is_random_access else 1
    with closing(item for item in reader.items()) as items:
        for item in itertools.islice(items, 0, step * MEASURED_IMAGES, step):
            with suppress(OSError), item.opened() as source:
                sides.append(min(image_shape(source)[:2]))
    return int(np.median(sides or [0]))


def check_paths(settings: DataSettings) -> None:
    for path in (settings.path, settings.target):
        if path and not _located(path, settings).exists():
            advice = "; it came from Python, so give `data=` again" if _came_from_python(Path(path)) else ""
            raise UserError(f"the data path {path} does not exist{advice}")
