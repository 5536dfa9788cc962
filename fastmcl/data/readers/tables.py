"""The rows of a CSV, JSON Lines or parquet table, each with its line number."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from fastmcl.data.readers.reader import import_extra
from fastmcl.data.report import some

DELIMITERS = "\t;,"
MAX_TITLE_LINES = 5

Record = dict[str, list[Any]]
"""The values under each lower-case column name, which a CSV file can repeat."""


def as_text(file: BinaryIO) -> TextIO:
    return io.TextIOWrapper(file, encoding="utf-8-sig")


def _is_comment(line: str) -> bool:
    return line.startswith("# ") or line.strip() == "#"


def _delimiter(line: str) -> str:
    # A comma comes last, because beside another delimiter it is a decimal mark or part of a name.
    usual = next((mark for mark in DELIMITERS if mark in re.sub('".*?"', "", line)), None)
    return usual or (" " if re.fullmatch(r" *[-+.\deE]+( +[-+.\deE]+)+\s*", line) else ",")


def _fields(line: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=_delimiter(line)), []) if cell.strip()]


def _title_lines(lines: list[str]) -> int:
    """Spreadsheets put a title, in one cell a line, above a header of several names."""
    for index, line in enumerate(lines):
        if not _is_comment(line) and len(fields := _fields(line)) > 1:
            return index if all(re.search(r"[^-+.,\deE\s]", field) for field in fields) else 0
    return 0


def csv_table(text: TextIO) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """The last comment above the table, where np.savetxt puts its header; and the rows that are not empty."""
    skipped, comment, first = 0, "", text.readline()
    while first and (not first.strip(f" \n{DELIMITERS}") or _is_comment(first) or first.lower().startswith("sep=")):
        comment = first[1:].strip() if _is_comment(first) and first[1:].strip() else comment
        skipped, first = skipped + 1, text.readline()
    start = [first, *itertools.islice(text, MAX_TITLE_LINES)]
    title = _title_lines(start)
    lines = itertools.chain(start[title:], text)
    reader = csv.reader(lines, delimiter=_delimiter(start[title]), skipinitialspace=True, strict=True)
    return comment, ((skipped + title + reader.line_num, row) for row in reader if any(map(str.strip, row)))


def commented_names(comment: str, count: int) -> list[str] | None:
    """The comment as the names of `count` columns, if it is that many."""
    splits = (next(csv.reader([comment], delimiter=mark, skipinitialspace=True), []) for mark in f"{DELIMITERS} ")
    return next(([name.strip() for name in names] for names in splits if len(names) == count), None)


def csv_rows(text: TextIO) -> Iterator[tuple[int, list[str]]]:
    """The rows of a table that names images, the header first."""
    comment, rows = csv_table(text)
    for number, row in itertools.islice(rows, 1):
        names = commented_names(comment, len(row))
        if names and any(re.search(r"\.[A-Za-z]{3,4}$", cell) for cell in row):  # A file's name starts no header.
            yield number - 1, names
        yield number, row
    yield from rows


def column_name(name: str) -> str:
    """Letter case and spaces do not count, so that File Name is file_name."""
    return "_".join(name.lower().split())


def _check_width(number: int, row: list[str], header: list[str]) -> None:
    """A header may end in delimiters, but nothing may stand under them."""
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if any(map(str.strip, row[width:])):
        raise ValueError(
            f"line {number} has more fields than the header ({some(header[:width])}). "
            "The header must come first, and a text that holds the separator needs quotes"
        )


def _csv_records(file: BinaryIO) -> Iterator[tuple[int, Record]]:
    rows = csv_rows(as_text(file))
    header = [column_name(name) for name in next(rows, (0, []))[1]]
    for number, row in rows:
        _check_width(number, row, header)
        record: Record = {}
        for name, cell in itertools.zip_longest(header, row[: len(header)], fillvalue=""):
            if name:
                record.setdefault(name, []).append(cell)
        yield number, record


def _json_lines(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(as_text(file), start=1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except ValueError as error:
                raise ValueError(f"line {number} is not JSON") from error


def records(file: BinaryIO, path: Path) -> Iterator[tuple[int, Record]]:
    suffix = path.suffix.lower()
    if suffix == ".csv":
        yield from _csv_records(file)
        return
    if suffix == ".parquet":
        batches = import_extra("pyarrow.parquet", "parquet", path).ParquetFile(file).iter_batches(1024)
        rows: Iterator[tuple[int, Any]] = enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    else:
        rows = _json_lines(file)
    for number, row in rows:
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object")
        yield number, {column_name(name): [value] for name, value in row.items()}
