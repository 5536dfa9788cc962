"""CSV files of numbers, whose rows are points or the pixels of images. They are parsed once, into the cache."""

import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import Layout, fits_float32, read_npy, slices, write_points
from fastmcl.data.cache import file_version, made_once
from fastmcl.data.labels import LABEL_KEYS, Labels, choose_key, labels_from_array, labels_from_cells, named_key
from fastmcl.data.old_runs import ReadingRules
from fastmcl.data.readers.containers import CSV_SUFFIXES
from fastmcl.data.readers.reader import DataFiles, ImageArray, Reader, register_format
from fastmcl.data.readers.tables import as_text, commented_names, csv_table
from fastmcl.data.report import reading, some
from fastmcl.errors import UserError

PARSER_VERSION = 1
"""Raise it whenever the same files would give other values."""
ROW_NUMBERS = ("", "id", "index", "unnamed: 0")
SLICE_VALUES = 2**16
MAX_FOOTER_ROWS = 8
MIN_SIDE = 8
"""A table of 9, 12 or 16 columns is far likelier to hold points."""
PROBED_ROWS = 64
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TOTAL = re.compile(
    r"((grand|sub)[- ]?)?(totals?|totale|sum|summe|suma|gesamt|mean|average|avg)\b.{0,20}", re.IGNORECASE
)

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def _number(cell: str, decimal_comma: bool = False) -> float | None:
    if decimal_comma and "." in cell:  # It may separate thousands.
        return None
    try:
        return float((cell.replace(",", ".") if decimal_comma else cell).replace("−", "-"))
    except ValueError:
        return None


def _is_text(cell: str) -> bool:
    return bool(cell) and _number(cell.replace(",", ".")) is None


def _is_header(first: list[str], second: list[str]) -> bool:
    """Text beside numbers can also be a first point's label, or a bad cell."""
    if all(_is_text(cell) for cell in first if cell):
        return True
    if any(cell.lower() in (*ROW_NUMBERS, *LABEL_KEYS) for cell in first if cell):
        return True
    # pandas numbers unnamed columns from 0, after an empty name for its index.
    numbered = first[1:] if not first[0] else first
    is_counting = len(first) > 1 and numbered == [str(index) for index in range(len(numbered))]
    could_be_data = len(first) < 64 and all(re.fullmatch(r"-?\d+", cell) for cell in second)
    return is_counting and (not first[0] or not could_be_data)


class CsvFile:
    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path, self.settings = path, settings
        self._reads_notes = ReadingRules.of(settings).reads_csv_comments_and_totals
        with reading(path), path.open("rb") as file:
            comment, rows = csv_table(as_text(file))
            start = [row for _, row in itertools.islice(rows, 1000)]
        start[:2] = ([cell.strip() for cell in row] for row in start[:2])
        self._has_header = bool(start) and _is_header(start[0], start[min(1, len(start) - 1)])
        if len(start) == self._has_header:
            raise UserError(f"{path} holds no points")
        self.header = self._names(start[0], comment if self._reads_notes else "")
        self.first_row = start[self._has_header]
        self.columns = self._coordinates()
        # 1,250 alone could be a thousand and more, so another number must show that the comma is a decimal mark.
        cells = (cell.strip() for row in start[self._has_header :] if "," in "".join(row) for cell in self._chosen(row))
        self._decimal_comma = not all(
            _THOUSANDS.fullmatch(cell) for cell in cells if "," in cell and not _is_text(cell)
        )
        self.label_column: int | None = None
        self.label_cells: list[str] = []
        self.totals: list[int] = []
        """The lines that were left out. Like `label_cells`, known once `values` has ended."""

    def _names(self, first: list[str], comment: str) -> list[str]:
        width = max(index + 1 for index, cell in enumerate(first) if cell)
        if self._has_header:
            return [first[0].removeprefix("#").strip(), *first[1:width]] if self._reads_notes else first[:width]
        names = commented_names(comment, width) if comment else None
        return names if names and any(map(_is_text, names)) else [str(index + 1) for index in range(width)]

    def _index(self, name: str, setting: str) -> int:
        """A column of a file with no header row can always be given by its number."""
        if not self._has_header and name.isdecimal() and name not in self.header and 0 < int(name) <= len(self.header):
            return int(name) - 1
        return self.header.index(named_key(self.header, name, setting, self.path))

    def find_labels(self) -> int | None:
        if self.settings.label_key:
            return self._index(self.settings.label_key, "data.label_key")
        name = choose_key(self.header, LABEL_KEYS, "", "data.label_key", self.path)
        return None if name is None else self.header.index(name)

    def _coordinates(self) -> list[int]:
        if self.settings.key:
            return [self._index(name.strip(), "data.key") for name in self.settings.key.split(",")]
        label_key = self.settings.label_key.lower()
        columns = [
            index
            for index, name in enumerate(self.header)
            if name.lower() not in (*ROW_NUMBERS, *LABEL_KEYS, label_key)
            and (self._has_header or label_key != str(index + 1))
        ]
        if not columns:
            raise UserError(f"{self.path} has no column of coordinates among {some(self.header)}")
        return columns

    def _chosen(self, row: list[str]) -> list[str]:
        return [row[column] for column in self.columns if column < len(row)]

    def _rows(self) -> Iterator[Row]:
        width = len(self.header)
        with reading(self.path), self.path.open("rb") as file:
            for number, row in itertools.islice(csv_table(as_text(file))[1], self._has_header, None):
                if row[0].startswith("#") and (len(row) < width or all(map(_is_text, row))):
                    continue  # np.savetxt's footer.
                if len(row) != width:
                    if any(map(str.strip, row[width:])):
                        raise ValueError(f"line {number} has {len(row)} fields, but the first row has {width}")
                    row = row + [""] * (width - len(row))
                yield number, row

    def _value(self, number: int, row: list[str], column: int) -> float:
        value = _number(row[column], self._decimal_comma)
        if value is None or not abs(value) <= _FLOAT32_MAX:
            raise UserError(
                f"line {number} of {self.path} has {row[column][:40]!r} in the column {self.header[column]}, which is "
                "not a plain, finite number. data.key lists the columns to take, and data.label_key names the labels"
            )
        return value

    def _parse(self, rows: list[Row]) -> np.ndarray:
        if self.label_column is not None:
            self.label_cells += [row[self.label_column] for _, row in rows]
        if not self._decimal_comma:
            cells: Iterable[str] = map(itemgetter(*self.columns), map(itemgetter(1), rows))
            cells = itertools.chain.from_iterable(cells) if len(self.columns) > 1 else cells
            try:
                values = np.fromiter(map(float, cells), np.float64, len(rows) * len(self.columns))
            except ValueError:  # The slow way reads a typographic minus, and names a bad cell.
                pass
            else:
                if fits_float32(values):
                    return values.reshape(len(rows), -1)
        return np.array([[self._value(number, row, column) for column in self.columns] for number, row in rows])

    def _without_totals(self, last: list[Row], before: list[str]) -> list[Row]:
        """Less the rows at the end that are called Total or the like, unless that is a class in the rows `before`."""
        seen = Counter(cell.strip() for cell in [*before, *(cell for _, row in last for cell in row)])
        while len(last) > 1 and any(_TOTAL.fullmatch(cell.strip()) and seen[cell.strip()] == 1 for cell in last[-1][1]):
            self.totals.insert(0, last[-1][0])
            last = last[:-1]
        return last

    def _is_sum(self, row: Row, sums: np.ndarray) -> bool:
        """A row of totals may have no name, and empty cells under the columns that have no total."""
        cells = [_number(cell, self._decimal_comma) if cell.strip() else math.inf for cell in self._chosen(row[1])]
        given = [(cell, total) for cell, total in zip(cells, sums, strict=True) if cell != math.inf]
        has_class = self.label_column is not None and row[1][self.label_column] in self.label_cells
        are_sums = all(cell is not None and math.isclose(cell, total, rel_tol=1e-4) for cell, total in given)
        return are_sums and any(cell for cell, _ in given) and not has_class

    def values(self) -> Iterator[np.ndarray]:
        """float64, a slice at a time."""
        self.label_cells, self.totals = [], []
        rows, count, sums = self._rows(), 0, np.zeros(len(self.columns))
        waiting: deque[Row] = deque()
        length = math.ceil(SLICE_VALUES / len(self.columns))
        while True:
            waiting.extend(itertools.islice(rows, length + MAX_FOOTER_ROWS - len(waiting)))
            if len(waiting) < length + MAX_FOOTER_ROWS:
                break
            values = self._parse([waiting.popleft() for _ in range(length)])
            count, sums = count + length, sums + values.sum(0)
            yield values
        *last, final = self._without_totals(list(waiting), self.label_cells) if self._reads_notes else list(waiting)
        if last:
            values = self._parse(last)
            count, sums = count + len(last), sums + values.sum(0)
            yield values
        # Among very few small numbers, one can be the others' sum by chance.
        if self._reads_notes and not self.totals and count >= 3 and self._is_sum(final, sums):
            self.totals = [final[0]]
        else:
            yield self._parse([final])


def _row_shape(count: int, settings: DataSettings) -> tuple[int, int, int] | None:
    """The height, width and channels that `count` values make: the run's own, or else a square."""
    channels, height, width = settings.image_shape
    if count == height * width * channels:
        return height, width, channels
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        if side >= MIN_SIDE and side * side * channels == count:
            return side, side, channels
    return next(((height, width, channels) for channels in (1, 3) if count == height * width * channels), None)


def _is_label_first(rows: np.ndarray) -> bool:
    """Of the two ends of a row, the label is the one that is less like the pixel next to it."""
    first, last = np.sum([np.abs(part[:, [0, -1]] - part[:, [1, -2]]).sum(0) for part in slices(rows)], axis=0)
    return bool(first >= last)


def _roughness(images: np.ndarray) -> float:
    return sum(float(np.abs(np.diff(images, axis=axis)).mean()) for axis in (1, 2))


def _row_layout(rows: np.ndarray, shape: tuple[int, int, int]) -> tuple[Layout, str]:
    """Colours are stored pixel by pixel, or plane by plane as in CIFAR-10. The right order gives smoother images."""
    height, width, channels = shape
    orders: dict[str, Layout] = {
        "pixel by pixel": lambda part: part.reshape(-1, *shape),
        "plane by plane": lambda part: part.reshape(-1, channels, height, width).transpose(0, 2, 3, 1),
    }
    probed = np.array(rows[:: max(1, len(rows) // PROBED_ROWS)])
    order = min(orders, key=lambda name: _roughness(orders[name](probed)))
    return orders[order], f", their colours {order}" if channels > 1 else ""


class _Table(NamedTuple):
    values: np.ndarray
    label_cells: list[str]


def _sort_numbered_columns(file: CsvFile) -> None:
    """Sorting a table's columns by name puts pixel10 before pixel2."""
    found = {column: re.fullmatch(r"(\D+)(\d+)", file.header[column]) for column in file.columns}
    numbers = {column: int(name[2]) for column, name in found.items() if name}
    if len(numbers) == len(found) and len({name[1] for name in found.values() if name}) == 1:
        file.columns.sort(key=numbers.__getitem__)


@register_format("csv", *CSV_SUFFIXES, has_points=True, is_last_resort=True)
class CsvReader(Reader):
    def __init__(self, files: DataFiles) -> None:
        super().__init__(files)
        self._csvs = [CsvFile(path, self.settings) for path in files.paths]
        self._width = len(self._csvs[0].columns)
        for file in self._csvs:
            with suppress(UserError):  # `labels` reports it, to a run that needs them.
                file.label_column = file.find_labels()
            if not files.points:
                self._set_text_label_aside(file)
                _sort_numbered_columns(file)
        first = self._csvs[0]
        names = [first.header[column] for column in first.columns]
        for file in self._csvs[1:]:
            self._order_like(file, names)
        self.report.taken(f"the columns {some(names, 10)} of {some((path.name for path in files.paths), 2)}")
        if others := [name or "(unnamed)" for index, name in enumerate(first.header) if index not in first.columns]:
            role = "coordinates" if files.points else "pixels"
            self.report.add("ignored", f"as {role}, the columns {some(others, 10)}")

    def _has_spare_column(self, file: CsvFile) -> bool:
        """Whether the rows are an image and one more value, which is then its label."""
        count, settings = len(file.columns), self.settings
        return file.label_column is None and not _row_shape(count, settings) and bool(_row_shape(count - 1, settings))

    def _set_text_label_aside(self, file: CsvFile) -> None:
        ends = [column for column in (file.columns[0], file.columns[-1]) if column < len(file.first_row)]
        if self._has_spare_column(file) and (texts := [end for end in ends if _is_text(file.first_row[end])]):
            file.label_column = texts[0]
            file.columns.remove(texts[0])

    def _order_like(self, file: CsvFile, names: list[str]) -> None:
        own = [file.header[column] for column in file.columns]
        if sorted(own) != sorted(names):
            raise UserError(f"{file.path} has the columns {some(own)}, and {self._csvs[0].path} has {some(names)}")
        if own != names:
            file.columns = [file.header.index(name) for name in names]

    def version(self) -> list[object]:
        files = [(*file_version(file.path), file.columns, file.label_column) for file in self._csvs]
        return [PARSER_VERSION, *files]

    @cached_property
    def _table(self) -> _Table:
        parsed = self.cached("decoded", ".npy", "csv")

        def values() -> Iterator[np.ndarray]:
            return (rows for file in self._csvs for rows in file.values())

        def parse() -> dict[str, Any]:
            write_points(values, parsed, self.rules.allows_float64)
            totals = [f"line {line} of {file.path.name}" for file in self._csvs for line in file.totals]
            return {"labels": [cell for file in self._csvs for cell in file.label_cells], "totals": totals}

        record = made_once(parsed, parse)
        if record["totals"]:
            self.report.warnings.append(f"left out the totals under the table, on {some(record['totals'])}")
        return _Table(read_npy(parsed), record["labels"])

    @cached_property
    def _spare_column(self) -> int | None:
        """0 or -1, for the label of an image in a column that has no usual name."""
        if self.files.points or not self._has_spare_column(self._csvs[0]):
            return None
        return 0 if _is_label_first(self._table.values) else -1

    @cached_property
    def _images(self) -> ImageArray:
        spare, count = self._spare_column, len(self._csvs[0].columns)
        if (shape := _row_shape(count - (spare is not None), self.settings)) is None:
            raise UserError(
                f'{self.path} is read as points, which need model.kind = "mlp": its {count:,} values a row are not the '
                "pixels of a square image, nor of one of data.size. For image files, give their folder"
            )
        rows = self._table.values[:, {None: slice(None), 0: slice(1, None), -1: slice(-1)}[spare]]
        as_nhwc, order = _row_layout(rows, shape)
        self.report.add("rows", f"images of {'×'.join(map(str, shape))}{order}")
        return ImageArray(self.path, rows, as_nhwc)

    def __len__(self) -> int:
        return (self._table.values if self.files.points else self._images.array).shape[0]

    def image_array(self) -> ImageArray:
        return self._images

    def points(self) -> Iterator[np.ndarray]:
        return slices(self._table.values)

    def mapped(self) -> np.ndarray | None:
        return self._table.values if self.files.points else None

    def sample_shape(self) -> tuple[int, ...]:
        return (self._width,)

    def labels(self) -> Labels | None:
        first = self._csvs[0]
        first.find_labels()
        if (spare := self._spare_column) is not None:
            origin = f"the column {first.header[first.columns[spare]]}"
            return labels_from_array(np.array(self._table.values[:, spare]), origin)
        if first.label_column is None:
            return None
        return labels_from_cells(self._table.label_cells, f"the column {first.header[first.label_column]}")
