"""Labels from a table whose first column names the pictures, such as CelebA's attributes or Kaggle's train.csv."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fastmcl.data.account import some
from fastmcl.data.annotations import comparable
from fastmcl.data.containers import Container, Folder
from fastmcl.data.file_kinds import METADATA_NAMES
from fastmcl.data.labels import Labels, labels_from_cells
from fastmcl.data.tables import as_text, column_name, csv_rows, reading
from fastmcl.errors import UserError

_ATTRIBUTES = re.compile(r"(list_attr_.*|.*attribute-anno)\.(txt|csv)", re.IGNORECASE)
NAME_COLUMNS = ("file_name", "filename", "file", "path", "image", "image_id", "image_name")


def _tables(container: Container) -> Iterator[tuple[Container, str]]:
    """Those in the set, and then CelebA's, which is published beside its pictures' folder or in Anno/."""
    for entry in container.entries:
        base = posixpath.basename(entry.name).lower()
        if _ATTRIBUTES.fullmatch(base) or (base.endswith((".csv", ".tsv")) and base not in METADATA_NAMES):
            yield container, entry.name
    for parent in Path(container.path.absolute()).parents[:2]:
        for path in sorted([*parent.glob("list_attr_celeba.*"), *parent.glob("Anno/list_attr_celeba.*")]):
            if _ATTRIBUTES.fullmatch(path.name):
                yield Folder(path), path.name


def _rows(container: Container, table: str) -> Iterator[tuple[int, list[str]]]:
    """The header first. CelebA's text file starts with a count, and its header has no name for the first column."""
    with container.open(table) as file:
        if not table.lower().endswith(".txt"):
            yield from csv_rows(as_text(file))
            return
        rows = ((number, row) for number, line in enumerate(as_text(file), start=1) if (row := line.split()))
        number, header = next(rows, (0, []))
        if len(header) == 1 and header[0].isdigit():
            number, header = next(rows, (0, []))
        yield number, header if header and column_name(header[0]) in NAME_COLUMNS else ["file_name", *header]
        yield from rows


def _stem(name: str) -> str:
    """CelebA's table says .jpg for its PNGs too, and Kaggle's often leave the suffix out."""
    return re.sub(r"\.[A-Za-z]\w{1,3}$", "", posixpath.basename(name))


def _cells(container: Container, table: str, pictures: list[str], key: str) -> tuple[list[str], list[str | None]]:
    """The table's columns, and each picture's cell in the column `key` if it has that."""
    rows = _rows(container, table)
    header = next(rows, (0, []))[1]
    columns = [column_name(name) for name in header]
    if column_name(key) not in columns:
        return header, []
    wanted = columns.index(column_name(key))
    names = next((columns.index(name) for name in NAME_COLUMNS if name in columns), int(not columns[0]))
    by_path: dict[str, str] = {}
    for number, row in rows:
        is_cut = len(row) <= max(wanted, names) or (table.lower().endswith(".txt") and len(row) < len(header))
        if is_cut or any(row[len(header) :]):
            raise ValueError(f"line {number} has {len(row)} fields, and the header {len(header)}")
        name, cell = comparable(row[names].strip()), row[wanted].strip()
        if by_path.setdefault(name, cell) != cell:
            raise ValueError(f"line {number} gives {name} a second label, {cell}")
    pictures = [comparable(name) for name in pictures]
    by_stem = {_stem(name): cell for name, cell in by_path.items()}
    listed, present = Counter(map(_stem, by_path)), Counter(map(_stem, pictures))

    def cell_of(picture: str) -> str | None:
        stem = _stem(picture)
        in_table_folder = picture.removeprefix(f"{posixpath.dirname(table)}/")
        return by_path.get(in_table_folder, by_stem.get(stem) if listed[stem] == present[stem] == 1 else None)

    return header, [cell_of(picture) for picture in pictures]


def attribute_labels(container: Container, pictures: list[str], key: str) -> Labels:
    others = []
    for holder, table in _tables(container):
        with reading(holder.path / table):
            header, cells = _cells(holder, table, pictures, key)
        if any(cells):
            return labels_from_cells(cells, f"{key} in {posixpath.basename(table)}")
        others.append(
            f"{table} labels none of the pictures" if cells else f"{table} has {some(header, 41) or 'no columns'}"
        )
    raise UserError(
        f"data.label_key is {key!r}, but no metadata table or .json file in {container.path} has it"
        + "".join(f"; {other}" for other in others[:3])
    )
