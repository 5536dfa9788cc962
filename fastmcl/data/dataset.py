"""The samples that a run learns from, as named columns whose rows stay aligned."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastmcl.data.arrays import release_pages
from fastmcl.data.cache import array_digest
from fastmcl.data.report import LoadReport
from fastmcl.errors import UserError


@dataclass(eq=False)
class Dataset:
    columns: dict[str, np.ndarray]
    """Row i of each belongs to sample i. The first holds the samples themselves, and is usually a memory map.

    images: uint8 NHWC.
    points: `[N, D]`, float32 where that keeps their detail.
    labels: int64, numbering `classes`. It is there only if every sample has a class.
    captions: `[N, 2]`, the row of the sample's first caption in `embeddings`, and how many it has.
    sources: uint8 NHWC, the input that each image is to be made from.
    names: each sample's file, where it has one.
    """
    classes: np.ndarray = field(default_factory=lambda: np.empty(0))
    """As the files name them, in order."""
    embeddings: np.ndarray | None = None
    """Of every caption."""
    unpaired: "Dataset | None" = None
    """A second domain, whose rows have nothing to do with these."""
    conditions: np.ndarray | None = None
    """What the task gives a conditional generator: the labels, the embeddings or the second domain's images."""
    report: LoadReport = field(default_factory=LoadReport)
    digests: dict[str, Callable[[], str]] = field(default_factory=dict)
    """For the columns whose digest is known without reading them."""
    unmirrored: "Dataset | None" = None
    """With data.mirror: the first half alone."""
    held_out: "Dataset | None" = None
    """Pairs that training never sees."""
    kept: np.ndarray | None = None
    """Which of the files' samples these are, as a mask. None is all of them."""

    def __len__(self) -> int:
        return len(self.array)

    @property
    def array(self) -> np.ndarray:
        """The images or the points."""
        return next(iter(self.columns.values()))

    @property
    def labels(self) -> np.ndarray | None:
        return self.columns.get("labels")

    @cached_property
    def names(self) -> list[str]:
        """Empty unless the samples are files."""
        return list(self.columns.get("names", []))

    def source_rows(self) -> np.ndarray:
        """Each sample's place in the files, with those that were left out counted too."""
        return np.arange(len(self)) if self.kept is None else np.flatnonzero(self.kept)

    @property
    def scored(self) -> "Dataset":
        """The samples that scores and sample grids go by."""
        return self if self.held_out is None else self.held_out

    def class_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.classes))

    def required_labels(self, setting: str) -> np.ndarray:
        if self.labels is None:
            raise UserError(f"{setting} needs labels, from the data file or from sub-folders, and the data has none")
        return self.labels

    def with_classes(self, values: np.ndarray) -> "Dataset":
        """`values` names each sample's class."""
        classes, labels = np.unique(values, return_inverse=True)
        return replace(self, columns=self.columns | {"labels": labels.astype(np.int64)}, classes=classes)

    def with_mirror_images(self) -> "Dataset":
        """Twice as many samples. A mirror image has the class and the captions of its original."""
        columns: dict[str, Any] = {
            name: Mirrored(rows) if rows.ndim == 4 else np.concatenate([rows, rows])
            for name, rows in self.columns.items()
        }
        report = self.report + LoadReport([f"mirror  added the mirror images of all {len(self):,}"])
        digests = self.digests | {"images": lambda: hashlib.sha256(f"{self.digest()} mirrored".encode()).hexdigest()}
        return replace(self, columns=columns, report=report, digests=digests, unmirrored=self)

    def digest(self, column: str = "") -> str:
        """Of every value in a column: by default, the samples."""
        column = column or next(iter(self.columns))
        return self.digests[column]() if column in self.digests else array_digest(self.columns[column])

    def fingerprint(self, labels_for: str) -> str:
        """What a checkpoint keeps of the data: a digest of every sample, and of whatever else the run learns from."""
        parts = [self.digest(), self.digest("captions") if "captions" in self.columns else ""]
        if self.unpaired is not None:
            parts.append(self.unpaired.digest())
        if labels_for:
            parts.append(array_digest(self.required_labels(labels_for)))
        return f"{len(self)} samples, {hashlib.sha256(' '.join(parts).encode()).hexdigest()[:32]}"

    def describe(self, resident: bool) -> list[str]:
        """The report's lines, and one for the result."""
        count, *shape = self.array.shape
        what = f"points in {shape[0]} dimensions" if len(shape) == 1 else f"images of {'×'.join(map(str, shape))}"
        if self.embeddings is not None:
            what += f" with {len(self.embeddings):,} captions"
        if self.unpaired is not None:
            what += f" as the target of {len(self.unpaired):,} others"
        place = "held on the device" if resident else "streamed from a memory map"
        return [*self.report.lines, f"data    {count:,} {what}, {place}"]


class Mirrored:
    """Row N + i is row i of the NHWC `images`, flipped left to right."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = images
        self.shape = (2 * len(images), *images.shape[1:])
        self.dtype, self.ndim, self.nbytes = images.dtype, images.ndim, 2 * images.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"there are {len(self)} images")
        is_flipped, originals = np.divmod(rows.ravel() % len(self), len(self.images))
        taken = np.asarray(self.images[originals])
        release_pages(self.images)
        taken[is_flipped == 1] = taken[is_flipped == 1, :, ::-1]
        return taken.reshape(*rows.shape, *self.shape[1:])[(*[slice(None)] * rows.ndim, *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclass(frozen=True)
class Shapes:
    sample: tuple[int, ...]
    """`(D,)` for points, and `(C, H, W)` for images."""
    classes: tuple[str, ...] = ()
    """A class-conditional run's class names."""
    embedding: int = 0
    """The size of a caption's embedding."""
    centre: tuple[float, ...] = field(default=(), compare=False)
    scale: tuple[float, ...] = field(default=(), compare=False)
    """The networks see points as (point - centre) / scale. Both are empty where they see them as they are."""
    float64: bool = field(default=False, compare=False)
    """Whether the points lie so far from zero that float32 would lose their detail."""

    @property
    def are_points(self) -> bool:
        return len(self.sample) == 1
