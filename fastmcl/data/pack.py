"""Decoding a whole dataset on every core, into a .npy file, in memory that does not grow with the dataset."""

import itertools
import math
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastmcl.data.arrays import write_npy_header
from fastmcl.data.images.decode import FIRST_FRAME, Decoded, decode_image
from fastmcl.data.images.resize import ResizeSpec, can_resize_together, crop_advice, resize_together
from fastmcl.data.images.value_range import BYTES, SENSOR_WHITES, Extent, Range, Ranges, to_bytes
from fastmcl.data.readers.reader import Item, Reader, stop_at_passing_fault
from fastmcl.data.report import MAX_NAMED, LoadReport, Progress, check_skipped, counted, some, tally
from fastmcl.device import usable_cores
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, require_disk_space

CHUNK = 32
CHUNK_BYTES = 2**22


@dataclass
class Outcome:
    """What became of a dataset's images, as the cache keeps it."""

    count: int
    """In the files, before any were left out."""
    skipped: list[int]
    reasons: list[str]
    """For each of `skipped`, its name and the cause."""
    lines: list[str]
    warnings: list[str]
    ranges: dict[str, Range]
    digest: str = ""
    """Of the decoded array."""

    def add_to(self, report: LoadReport, rest: str = "") -> None:
        report.lines += self.lines
        report.warnings += self.warnings
        report.ranges |= self.ranges
        report.skip(self.reasons, rest)

    def kept(self, wanted: np.ndarray | None) -> np.ndarray:
        kept = np.ones(self.count, bool) if wanted is None else wanted.copy()
        kept[self.skipped] = False
        return kept


def _chunks(items: Iterable[Item], length: int) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    for item in items:
        chunk.append(item)
        if len(chunk) == length or sum(waiting.size for waiting in chunk) > CHUNK_BYTES:
            yield chunk
            chunk = []
    yield chunk


def _attempt(item: Item, spec: ResizeSpec, ranges: Ranges) -> Decoded | str:
    """The pixels, or the reason for their absence."""
    try:
        with item.opened() as source:
            return decode_image(source, spec, ranges)
    except OSError as error:
        stop_at_passing_fault(error, item.name)
        return f"{item.name}: {error.strerror or error}"


def are_still_unreadable(reader: Reader, skipped: list[int], spec: ResizeSpec) -> bool:
    """A permission, a mount or a codec can change without a change to the file."""
    if not skipped or not reader.is_random_access:
        return True
    rows = set(skipped)
    items = (item for row, item in enumerate(reader.items()) if row in rows)
    with warnings.catch_warnings(action="ignore"):
        return all(isinstance(_attempt(item, spec, Ranges()), str) for item in items)


def _note_range(report: LoadReport, extent: Extent, count: int, ranges: Ranges) -> None:
    black, white = ranges.of(extent.kind)
    if extent.kind == "uint8" and (black, white) == BYTES:
        return
    reading = f"{count:,} with {extent}, read with {black:g} as black and {white:g} as white"
    if extent.low < black or extent.high > white:
        report.warnings.append(f"{reading}; values past those are clipped (data.range)")
    elif ranges.given is None and (white in SENSOR_WHITES or extent.high - black < (white - black) / 8):
        report.warnings.append(f"{reading}; set data.range if that is wrong")
    else:
        report.add("range", reading)


class Packer:
    """A first pass takes each type of value at its likeliest range. A second redoes those that had another."""

    def __init__(self, reader: Reader, spec: ResizeSpec, progress: Progress) -> None:
        self._reader, self._spec, self._progress = reader, spec, progress
        self._count, self._ranges = len(reader), reader.ranges()
        self._skipped: dict[int, str] = {}
        self._changes: Counter[str] = Counter()
        self._aspects: Counter[float] = Counter()
        self._animations: list[int] = []
        self._extents: dict[str, Extent] = {}
        self._holders: dict[str, np.ndarray] = {}
        """For each type of value, which images have it."""

    def save(self, path: Path, wanted: np.ndarray | None = None) -> Outcome:
        needed = self._count * math.prod(self._spec.shape)
        require_disk_space(path, needed, "the decoded images", "lower data.size, or use another disk")
        with atomic_file(path) as file:
            return self.write(file, wanted)

    def write(self, file: BinaryIO, wanted: np.ndarray | None = None) -> Outcome:
        """Write the readable images as uint8 NHWC: all of them, or those that the mask `wanted` marks."""
        if self._count == 0:
            raise UserError(f"{self._reader.path} is empty")
        kept = np.ones(self._count, bool) if wanted is None else wanted.copy()
        write_npy_header(file, (0, *self._spec.shape))
        start = file.tell()
        with warnings.catch_warnings(action="ignore"):  # Pillow's remarks on odd metadata name no file.
            if not self._write_blocks(file, kept):
                self._write_each(file, kept)
            kept[list(self._skipped)] = False
            if (again := self._settle_ranges()).any():
                self._rewrite(file, again, start + (kept.cumsum() - 1) * math.prod(self._spec.shape))
        file.seek(0)
        write_npy_header(file, (int(kept.sum()), *self._spec.shape))
        report = self._report()
        skipped, reasons = list(self._skipped), list(self._skipped.values())
        return Outcome(self._count, skipped, reasons, report.lines, report.warnings, self._ranges.chosen)

    def _decoded(self, wanted: np.ndarray) -> Iterator[tuple[int, Decoded | str]]:
        """Each wanted image with its row, in order. Pillow frees the GIL, so threads are enough."""
        workers, rows, done = usable_cores(), np.flatnonzero(wanted), 0
        pending: deque[Future[list[Decoded | str]]] = deque()

        def decode(chunk: list[Item]) -> list[Decoded | str]:
            return [_attempt(item, self._spec, self._ranges) for item in chunk]

        def finished() -> Iterator[tuple[int, Decoded | str]]:
            nonlocal done
            results = pending.popleft().result()
            first, done = done, done + len(results)
            if results:
                self._progress(done, len(rows))
            return zip(rows[first:done].tolist(), results, strict=True)

        with ThreadPoolExecutor(workers) as pool:
            items = itertools.compress(self._reader.items(), wanted)
            for chunk in _chunks(items, max(1, min(CHUNK, len(rows) // (4 * workers)))):
                pending.append(pool.submit(decode, chunk))
                if len(pending) > 2 * workers:
                    yield from finished()
            while pending:
                yield from finished()
        if done < len(rows):
            raise UserError(f"{self._reader.path} gave {done:,} images, where {len(rows):,} were counted")

    def _write_each(self, file: BinaryIO, wanted: np.ndarray) -> None:
        count, limit = int(wanted.sum()), self._reader.settings.max_skipped
        for row, result in self._decoded(wanted):
            if isinstance(result, str):
                self._skipped[row] = result
                if len(self._skipped) > limit * count and len(self._skipped) >= MAX_NAMED:
                    break
                continue
            file.write(result.pixels.tobytes())
            self._changes.update(result.changes)
            self._add_aspect(result.aspect)
            if FIRST_FRAME in result.changes:
                self._animations.append(row)
            if result.extent:
                self._add_extent(result.extent, row)
        reasons = list(self._skipped.values())
        if len(reasons) == count:
            listed = "".join(f"\n  {reason}" for reason in reasons[:MAX_NAMED])
            raise UserError(f"none of the images could be read:{listed}")
        check_skipped(reasons, count, limit, "cannot be read")

    def _write_blocks(self, file: BinaryIO, wanted: np.ndarray) -> bool:
        """Python's work on each small image of an array costs more than its pixels. Return whether it is one."""
        array, extent = self._reader.image_array(), self._reader.extent()
        if array is None or extent is None:
            return False
        self._ranges.choose(extent, str(self._reader.path))
        blocks = array.blocks()
        if not can_resize_together((first := next(blocks)).shape[1:], self._spec):
            return False
        done, length = 0, max(1, CHUNK_BYTES // math.prod(self._spec.shape))
        for block in itertools.chain([first], blocks):
            for part in np.split(block, range(length, len(block), length)):
                rows, done = wanted[done : done + len(part)], done + len(part)
                if rows.any():
                    changes: list[str] = []
                    pixels = to_bytes(part if rows.all() else part[rows], self._ranges.of(extent.kind))
                    file.write(np.ascontiguousarray(resize_together(pixels, self._spec, changes)).data)
                    self._changes.update(dict.fromkeys(changes, len(pixels)))
                self._progress(done, self._count)
        self._add_extent(extent, wanted)
        self._add_aspect(first.shape[2] / first.shape[1])
        return True

    def _add_aspect(self, aspect: float) -> None:
        self._aspects[float(f"{aspect:.3g}")] += 1  # Rounding bounds the number of kinds.

    def _add_extent(self, extent: Extent, rows: int | np.ndarray) -> None:
        if extent.kind not in self._extents:
            self._extents[extent.kind], self._holders[extent.kind] = extent, np.zeros(self._count, bool)
        self._extents[extent.kind] = self._extents[extent.kind].including(extent)
        self._holders[extent.kind][rows] = True

    def _settle_ranges(self) -> np.ndarray:
        """Which images the first pass decoded with the wrong range."""
        again, names = np.zeros(self._count, bool), self._reader.names()
        for kind, extent in self._extents.items():
            assumed, holders = self._ranges.of(kind), self._holders[kind]
            if kind not in self._ranges.chosen:
                first = f" (first in {names[holders.argmax()]})" if names else ""
                self._ranges.choose(extent, f"{self._reader.path}{first}")
            if self._ranges.of(kind) != assumed:
                again |= holders
        return again

    def _rewrite(self, file: BinaryIO, wanted: np.ndarray, offsets: np.ndarray) -> None:
        for row, result in self._decoded(wanted):
            if isinstance(result, str):
                raise UserError(f"{self._reader.path} changed while it was being read: {result}")
            file.seek(int(offsets[row]))
            file.write(result.pixels.tobytes())

    def _report(self) -> LoadReport:
        report = LoadReport()
        for kind, extent in self._extents.items():
            _note_range(report, extent, int(self._holders[kind].sum()), self._ranges)
        if self._changes:
            report.add("changed", tally(self._changes))
        if self._animations:
            names = self._reader.names()
            files = some(names[row] if names else f"row {row}" for row in self._animations)
            count = counted(len(self._animations), "file")
            report.warnings.append(f"left out all but the first frame of {count}: {files}")
        if type(self._spec) is ResizeSpec and (advice := crop_advice(self._spec, self._aspects)):
            report.add("crop", advice)
        return report
