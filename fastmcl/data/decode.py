"""Decoding a whole set on every core, into a .npy file, in memory that does not grow with the set."""

import itertools
import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.account import MAX_NAMED, Account, counted, some, tally
from fastmcl.data.array_files import write_npy_header as write_npy_header
from fastmcl.data.crop_loss import CropLoss
from fastmcl.data.frame import Frame, can_frame_together, framed_together
from fastmcl.data.picture_formats import UnreadablePicture
from fastmcl.data.pictures import FIRST_FRAME, Decoded, decode_picture
from fastmcl.data.ranges import BYTES, SENSOR_WHITES, Extent, Ranges, to_bytes
from fastmcl.data.source import Item, Source, stop_at_passing_fault
from fastmcl.devices import usable_cores
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, require_disk_space

Progress = Callable[[int, int], None]
CHUNK = 32
CHUNK_BYTES = 2**22


@dataclass
class Outcome:
    """What became of a set's images."""

    count: int
    """In the source, before any were left out."""
    skipped: list[int]
    reasons: list[str]
    """For each of `skipped`, its name and the cause."""
    lines: list[str]
    warnings: list[str]
    digest: str = ""
    """Of the decoded array."""


def check_skipped(skipped: int, count: int, limit: float, fault: str, examples: list[str]) -> None:
    """Refuse a set of which too much would be left out."""
    listed = "".join(f"\n  {example}" for example in examples[:MAX_NAMED])
    if skipped > limit * count:
        raise UserError(
            f"at least {skipped:,} of the {count:,} images {fault}. data.max_skipped allows a fraction of "
            f"{limit:g}; raise it to train on the rest. The first are:{listed}"
        )


def _chunks(items: Iterable[Item], length: int) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    for item in items:
        chunk.append(item)
        if len(chunk) == length or sum(waiting.size for waiting in chunk) > CHUNK_BYTES:
            yield chunk
            chunk = []
    yield chunk


def _attempt(item: Item, frame: Frame, ranges: Ranges) -> Decoded | str:
    try:
        with item.opened() as picture:
            return decode_picture(picture, frame, ranges)
    except (OSError, UnreadablePicture) as error:
        stop_at_passing_fault(error, item.name)
        return f"{item.name}: {getattr(error, 'strerror', None) or error}"


def are_still_unreadable(source: Source, skipped: list[int], frame: Frame) -> bool:
    """A permission, a mount or a codec can change without a change to the file."""
    if not skipped or not source.is_random_access():
        return True
    rows = set(skipped)
    items = (item for row, item in enumerate(source.items()) if row in rows)
    with warnings.catch_warnings(action="ignore"):
        return all(isinstance(_attempt(item, frame, Ranges()), str) for item in items)


def _decode_all(
    source: Source, wanted: np.ndarray, frame: Frame, ranges: Ranges, progress: Progress
) -> Iterator[Decoded | str]:
    """Pixels, or the reason for their absence, in order. Pillow frees the GIL, so threads are enough."""

    workers, done, count = usable_cores(), 0, int(wanted.sum())
    pending: deque[Future[list[Decoded | str]]] = deque()

    def finished() -> list[Decoded | str]:
        nonlocal done
        results = pending.popleft().result()
        if results:
            done += len(results)
            progress(done, count)
        return results

    with ThreadPoolExecutor(workers) as pool:
        items = itertools.compress(source.items(), wanted)
        for chunk in _chunks(items, max(1, min(CHUNK, count // (4 * workers)))):
            pending.append(pool.submit(lambda chunk: [_attempt(item, frame, ranges) for item in chunk], chunk))
            if len(pending) > 2 * workers:
                yield from finished()
        while pending:
            yield from finished()


def _note_range(account: Account, extent: Extent, count: int, ranges: Ranges) -> None:
    black, white = ranges.of(extent.kind)
    if extent.kind == "uint8" and (black, white) == BYTES:
        return
    reading = f"{count:,} with {extent}, read with {black:g} as black and {white:g} as white"
    if extent.low < black or extent.high > white:
        account.warnings.append(f"{reading}; values past those are clipped (data.range)")
    elif ranges.given is None and (white in SENSOR_WHITES or extent.high - black < (white - black) / 8):
        account.warnings.append(f"{reading}; set data.range if that is wrong")
    else:
        account.add("range", reading)


class Decoding:
    """A first pass takes each type of value at its likeliest range. A second redoes those that had another."""

    def __init__(self, source: Source, frame: Frame, settings: DataSettings, progress: Progress) -> None:
        self._source, self._frame, self._progress = source, frame, progress
        self._max_skipped = settings.max_skipped
        self._ranges = Ranges(None if settings.range == "auto" else settings.range)
        self.count = len(source)
        self._skipped: dict[int, str] = {}
        self._changes: Counter[str] = Counter()
        self._animations: list[int] = []
        self._crop_loss = CropLoss(frame)
        self._extents: dict[str, Extent] = {}
        self._holders: dict[str, np.ndarray] = {}
        """For each type of value, which images have it."""

    def _decoded(self, wanted: np.ndarray) -> Iterator[tuple[int, Decoded | str]]:
        results = _decode_all(self._source, wanted, self._frame, self._ranges, self._progress)
        return zip(map(int, np.flatnonzero(wanted)), results, strict=True)

    def _first_pass(self, file: BinaryIO, wanted: np.ndarray) -> None:
        count = int(wanted.sum())
        for index, result in self._decoded(wanted):
            if isinstance(result, str):
                self._skipped[index] = result
                if len(self._skipped) > self._max_skipped * count and len(self._skipped) >= MAX_NAMED:
                    break
                continue
            file.write(result.pixels.tobytes())
            self._changes.update(result.changes)
            if FIRST_FRAME in result.changes:
                self._animations.append(index)
            self._crop_loss.add(result.aspect)
            if extent := result.extent:
                if extent.kind not in self._extents:
                    self._extents[extent.kind], self._holders[extent.kind] = extent, np.zeros(self.count, bool)
                self._extents[extent.kind] = self._extents[extent.kind].including(extent)
                self._holders[extent.kind][index] = True
        reasons = list(self._skipped.values())
        if len(reasons) == count:
            listed = "".join(f"\n  {reason}" for reason in reasons[:MAX_NAMED])
            raise UserError(f"none of the images could be read:{listed}")
        check_skipped(len(reasons), count, self._max_skipped, "cannot be read", reasons)

    def _in_blocks(self, file: BinaryIO, kept: np.ndarray, extent: Extent) -> bool:
        """Python's work on each small image of an array costs more than its pixels. Return whether it is one."""
        blocks = self._source.blocks()
        if blocks is None or not can_frame_together((first := next(blocks)).shape[1:], self._frame):
            return False
        done, length = 0, max(1, CHUNK_BYTES // math.prod(self._frame.shape))
        for block in itertools.chain([first], blocks):
            for part in np.split(block, range(length, len(block), length)):
                rows, done = kept[done : done + len(part)], done + len(part)
                if rows.any():
                    changes: list[str] = []
                    pixels = to_bytes(part if rows.all() else part[rows], self._ranges.of(extent.kind))
                    file.write(np.ascontiguousarray(framed_together(pixels, self._frame, changes)).data)
                    self._changes.update(dict.fromkeys(changes, len(pixels)))
                self._progress(done, self.count)
        self._extents[extent.kind], self._holders[extent.kind] = extent, kept
        self._crop_loss.add(first.shape[2] / first.shape[1])
        return True

    def _settle_ranges(self) -> np.ndarray:
        """Which images the first pass decoded with the wrong range."""
        again, names = np.zeros(self.count, bool), self._source.names()
        for kind, extent in self._extents.items():
            assumed, holders = self._ranges.of(kind), self._holders[kind]
            if kind not in self._ranges.chosen:
                first = f" (first in {names[holders.argmax()]})" if names else ""
                self._ranges.choose(extent, f"{self._source.path}{first}")
            if self._ranges.of(kind) != assumed:
                again |= holders
        return again

    def write(self, file: BinaryIO, wanted: np.ndarray | None = None) -> Outcome:
        with warnings.catch_warnings(action="ignore"):  # Pillow's remarks on odd metadata name no file.
            return self._write(file, wanted)

    def _write(self, file: BinaryIO, wanted: np.ndarray | None) -> Outcome:
        if extent := self._source.extent():
            self._ranges.choose(extent, str(self._source.path))
        if self.count == 0:
            raise UserError(f"{self._source.path} is empty")
        kept = np.ones(self.count, bool) if wanted is None else wanted.copy()
        shape = self._frame.shape
        write_npy_header(file, (0, *shape))
        start = file.tell()
        if not (extent and self._in_blocks(file, kept, extent)):
            self._first_pass(file, kept)
        kept[list(self._skipped)] = False
        if (again := self._settle_ranges()).any():
            rows = kept.cumsum() - 1
            for index, result in self._decoded(again):
                if isinstance(result, str):
                    raise UserError(f"{self._source.path} changed while it was being read: {result}")
                file.seek(start + int(rows[index]) * result.pixels.nbytes)
                file.write(result.pixels.tobytes())
        file.seek(0)
        write_npy_header(file, (int(kept.sum()), *shape))
        return Outcome(self.count, list(self._skipped), list(self._skipped.values()), *self._account())

    def _account(self) -> tuple[list[str], list[str]]:
        account = Account()
        for kind, extent in self._extents.items():
            _note_range(account, extent, int(self._holders[kind].sum()), self._ranges)
        if self._changes:
            account.add("changed", tally(self._changes))
        if self._animations:
            names = self._source.names()
            files = some(names[row] if names else f"row {row}" for row in self._animations)
            count = counted(len(self._animations), "file")
            account.warnings.append(f"left out all but the first frame of {count}: {files}")
        self._crop_loss.note(account)
        return account.lines, account.warnings


def decode_into(
    path: Path,
    source: Source,
    frame: Frame,
    settings: DataSettings,
    progress: Progress,
    wanted: np.ndarray | None = None,
) -> Outcome:
    """Write the readable images as uint8 NHWC: all of them, or those that the mask `wanted` marks."""
    decoding = Decoding(source, frame, settings, progress)
    needed = decoding.count * math.prod(frame.shape)
    require_disk_space(path, needed, "the decoded images", "lower data.size, or use another disk")
    with atomic_file(path) as file:
        return decoding.write(file, wanted)
