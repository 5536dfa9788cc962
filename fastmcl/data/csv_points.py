"""Points in a CSV file: a row for each, with or without a header."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account, some
from fastmcl.data.cache import file_version
from fastmcl.data.keys import LABEL_KEYS, choose_key, named_key
from fastmcl.data.labels import Labels, labels_from_cells
from fastmcl.data.source import Item, Source
from fastmcl.data.tables import as_text, csv_rows, reading
from fastmcl.errors import UserError

ROW_NUMBERS = ("", "id", "index", "unnamed: 0")
SLICE_VALUES = 2**16
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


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
    return is_counting and (not first[0] or not all(re.fullmatch(r"-?\d+", cell) for cell in second))


class CsvPoints(Source):
    def __init__(self, path: Path, settings: DataSettings, account: Account) -> None:
        super().__init__(path, account)
        self._settings = settings
        with reading(path), path.open("rb") as file:
            rows = csv_rows(as_text(file))
            start = [[cell.strip() for cell in row] for _, row in itertools.islice(rows, 1000)]
        self._has_header = bool(start) and _is_header(start[0], start[min(1, len(start) - 1)])
        if len(start) == self._has_header:
            raise UserError(f"{path} holds no points")
        width = max(index + 1 for index, cell in enumerate(start[0]) if cell)
        self._header = start[0][:width] if self._has_header else [str(index + 1) for index in range(width)]
        self._columns = self._coordinates()
        # 1,250 alone could be a thousand and more, so another number must show that the comma is a decimal mark.
        cells = (row[column] for row in start[self._has_header :] for column in self._columns if column < len(row))
        commas = [cell for cell in cells if "," in cell]
        self._decimal_comma = not all(map(_THOUSANDS.fullmatch, commas))
        account.taken(f"the columns {some((self._header[index] for index in self._columns), 10)} of {path.name}")
        if others := [name or "(unnamed)" for index, name in enumerate(self._header) if index not in self._columns]:
            account.add("ignored", f"as coordinates, the columns {some(others, 10)}")

    def _coordinates(self) -> list[int]:
        if self._settings.key:
            names = (name.strip() for name in self._settings.key.split(","))
            return [self._header.index(named_key(self._header, name, "data.key", self.path)) for name in names]
        others = (*ROW_NUMBERS, *LABEL_KEYS, self._settings.label_key.lower())
        columns = [index for index, name in enumerate(self._header) if name.lower() not in others]
        if not columns:
            raise UserError(f"{self.path} has no column of coordinates among {some(self._header)}")
        return columns

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        with reading(self.path), self.path.open("rb") as file:
            for number, row in itertools.islice(csv_rows(as_text(file)), self._has_header, None):
                if any(map(str.strip, row[len(self._header) :])):
                    raise ValueError(f"line {number} has {len(row)} fields, but the first row has {len(self._header)}")
                yield number, row + [""] * (len(self._header) - len(row))

    def _value(self, number: int, row: list[str], column: int) -> float:
        value = _number(row[column], self._decimal_comma)
        if value is None or not abs(value) <= _FLOAT32_MAX:
            raise UserError(
                f"line {number} of {self.path} has {row[column][:40]!r} in the column {self._header[column]}, which is "
                "not a plain, finite number. data.key lists the columns to take, and data.label_key names the labels"
            )
        return value

    def points(self) -> Iterator[np.ndarray]:
        points = ([self._value(number, row, column) for column in self._columns] for number, row in self._rows())
        while rows := list(itertools.islice(points, math.ceil(SLICE_VALUES / len(self._columns)))):
            yield np.array(rows, np.float32)

    def labels(self) -> Labels | None:
        name = choose_key(self._header, LABEL_KEYS, self._settings.label_key, "data.label_key", self.path)
        if name is None:
            return None
        column = self._header.index(name)
        return labels_from_cells([row[column] for _, row in self._rows()], f"the column {name}")

    def _not_images(self) -> UserError:
        return UserError(
            f'{self.path} is read as points, which need model.kind = "mlp". For pictures, give their folder'
        )

    def __len__(self) -> int:
        raise self._not_images()

    def items(self) -> Iterator[Item]:
        raise self._not_images()

    def version(self) -> list[object]:
        return [*file_version(self.path), self._columns]

    def files(self) -> list[Path]:
        return [self.path]

    def sample_shape(self) -> tuple[int, ...]:
        return (len(self._columns),)
