"""A CSV file of numbers, with or without a header: which columns are values, and which rows are samples."""

import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.account import some
from fastmcl.data.arrays import fits_float32
from fastmcl.data.keys import LABEL_KEYS, choose_key, named_key
from fastmcl.data.tables import as_text, commented_names, csv_table, reading
from fastmcl.errors import UserError

ROW_NUMBERS = ("", "id", "index", "unnamed: 0")
SLICE_VALUES = 2**16
MAX_FOOTER_ROWS = 8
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


def is_text(cell: str) -> bool:
    return bool(cell) and _number(cell.replace(",", ".")) is None


def _is_header(first: list[str], second: list[str]) -> bool:
    """Text beside numbers can also be a first point's label, or a bad cell."""
    if all(is_text(cell) for cell in first if cell):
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
        self.path, self._settings = path, settings
        with reading(path), path.open("rb") as file:
            comment, rows = csv_table(as_text(file))
            start = [row for _, row in itertools.islice(rows, 1000)]
        start[:2] = ([cell.strip() for cell in row] for row in start[:2])
        self._has_header = bool(start) and _is_header(start[0], start[min(1, len(start) - 1)])
        if len(start) == self._has_header:
            raise UserError(f"{path} holds no points")
        self.header = self._names(start[0], "" if settings.legacy else comment)
        self.first_row = start[self._has_header]
        self.columns = self._coordinates()
        # 1,250 alone could be a thousand and more, so another number must show that the comma is a decimal mark.
        cells = (cell.strip() for row in start[self._has_header :] if "," in "".join(row) for cell in self._chosen(row))
        self._decimal_comma = not all(_THOUSANDS.fullmatch(cell) for cell in cells if "," in cell and not is_text(cell))
        self.label_column: int | None = None
        self.label_cells: list[str] = []
        self.totals: list[int] = []
        """The lines that were left out. Like `label_cells`, known once `values` has ended."""

    def _names(self, first: list[str], comment: str) -> list[str]:
        width = max(index + 1 for index, cell in enumerate(first) if cell)
        if self._has_header:
            return first[:width] if self._settings.legacy else [first[0].removeprefix("#").strip(), *first[1:width]]
        names = commented_names(comment, width) if comment else None
        return names if names and any(map(is_text, names)) else [str(index + 1) for index in range(width)]

    def _index(self, name: str, setting: str) -> int:
        """A column of a file with no header row can always be given by its number."""
        if not self._has_header and name.isdecimal() and name not in self.header and 0 < int(name) <= len(self.header):
            return int(name) - 1
        return self.header.index(named_key(self.header, name, setting, self.path))

    def find_labels(self) -> int | None:
        if self._settings.label_key:
            return self._index(self._settings.label_key, "data.label_key")
        name = choose_key(self.header, LABEL_KEYS, "", "data.label_key", self.path)
        return None if name is None else self.header.index(name)

    def _coordinates(self) -> list[int]:
        if self._settings.key:
            return [self._index(name.strip(), "data.key") for name in self._settings.key.split(",")]
        label_key = self._settings.label_key.lower()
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
                if row[0].startswith("#") and (len(row) < width or all(map(is_text, row))):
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
        legacy = self._settings.legacy
        *last, final = list(waiting) if legacy else self._without_totals(list(waiting), self.label_cells)
        if last:
            values = self._parse(last)
            count, sums = count + len(last), sums + values.sum(0)
            yield values
        # Among very few small numbers, one can be the others' sum by chance.
        if not legacy and not self.totals and count >= 3 and self._is_sum(final, sums):
            self.totals = [final[0]]
        else:
            yield self._parse([final])
