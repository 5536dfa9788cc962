"""The labels and captions of image files: from tables, from a file beside each, or from their folders."""

import ast
import json
import posixpath
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fastmcl.data.labels import (
    CAPTION_KEYS,
    LABEL_KEYS,
    Labels,
    as_captions,
    choose_key,
    labels_from_cells,
    labels_from_list,
)
from fastmcl.data.readers.containers import (
    CSV_SUFFIXES,
    TAR_SUFFIXES,
    Container,
    Folder,
    is_metadata,
    suffix_of,
    webdataset_key,
)
from fastmcl.data.readers.detect import find_splits
from fastmcl.data.readers.tables import as_text, column_name, csv_rows, records
from fastmcl.data.report import LoadReport, counted, reading, some
from fastmcl.errors import UserError

IMAGE_FOLDERS = ("images", "image", "img", "jpg")
TEXT_FOLDERS = ("text", "text_c10", "texts", "captions")
NAME_COLUMNS = ("file_name", "filename", "file", "path", "image", "image_id", "image_name")
_ATTRIBUTES = re.compile(r"(list_attr_.*|.*attribute-anno)\.(txt|csv)", re.IGNORECASE)


class _Wanted(NamedTuple):
    """A column or field: its usual names, and the setting that names another."""

    usual: Collection[str]
    given: str
    setting: str

    def among(self, keys: Collection[str], holder: object) -> str | None:
        usual = [self.given.lower(), column_name(self.given)] if self.given else self.usual
        return choose_key(keys, usual, "", self.setting, holder)


def _comparable(name: str) -> str:
    """Windows writes backslashes, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def _read_text(container: Container, name: str) -> str:
    with reading(container.path / name), container.open(name) as file:
        return as_text(file).read()


def _read_json(container: Container, name: str) -> Any:
    with reading(container.path / name):
        return json.loads(_read_text(container, name))


def _metadata_files(container: Container) -> list[str]:
    return [entry.name for entry in container.entries if is_metadata(entry.name)]


def _listed(container: Container, table: str, wanted: _Wanted) -> Iterator[tuple[int, str, Any]]:
    """The line, the image and the value, for each value in a table's wanted column."""
    path = container.path / table
    with reading(path), container.open(table) as file:
        for number, record in records(file, path):
            if (key := wanted.among(record, path)) is None:
                continue
            image = record.get("file_name", [None])[0]
            if not isinstance(image, str):
                raise ValueError(f"line {number} needs a file_name; it has {some(record)}")
            image = _comparable(posixpath.join(posixpath.dirname(table), image.strip()))
            yield from ((number, image, value) for value in record[key])


class _Sidecars:
    """The files with one suffix that are named after an image: photo.txt or photo.jpg.txt for photo.jpg."""

    def __init__(self, container: Container, suffix: str) -> None:
        names = (entry.name for entry in container.entries if suffix_of(entry.name) == suffix)
        self.by_stem = {_comparable(name[: -len(suffix)]): name for name in names}
        self._in_tar = container.path.name.lower().endswith(TAR_SUFFIXES)

    def of(self, image: str) -> str | None:
        if not self.by_stem:
            return None
        image = _comparable(image)
        stems = [posixpath.splitext(image)[0], image]
        if self._in_tar or any(part.lower().endswith(TAR_SUFFIXES) for part in image.split("/")):
            stems.append(webdataset_key(image)[0])
        return next((self.by_stem[stem] for stem in stems if stem in self.by_stem), None)


def _json_fields(container: Container, images: list[str], wanted: _Wanted) -> list[Any] | None:
    """A field of the .json beside each image. The first such file decides whether the others are opened."""
    sidecars = _Sidecars(container, ".json")
    files = [sidecars.of(image) for image in images]

    def fields(name: str | None) -> dict[str, Any]:
        content = _read_json(container, name) if name else None
        return content if isinstance(content, dict) else {}

    first = next(filter(None, files), None)
    key = wanted.among(fields(first), first)
    return None if key is None else [fields(name).get(key) for name in files]


def _note_absent(container: Container, listed: Iterable[str], table: str, report: LoadReport) -> None:
    present = {_comparable(entry.name) for entry in container.entries}
    if absent := [name for name in listed if name not in present]:
        report.warnings.append(f"{container.path} lacks {counted(len(absent), 'file')} of {table}: {some(absent)}")


def _stylegan_labels(container: Container, files: list[str], images: list[str], report: LoadReport) -> Labels | None:
    by_name = {}
    for file in files:
        content = _read_json(container, file)
        try:
            for name, label in content["labels"] or []:  # StyleGAN writes null for a dataset without classes.
                by_name[_comparable(posixpath.join(posixpath.dirname(file), name))] = label
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{container.path / file} is not of the form {{"labels": [[file name, label], ...]}}. '
                'data.label_key = "folders" passes over it'
            ) from error
    if not by_name:
        return None
    labels = labels_from_list([by_name.get(_comparable(name)) for name in images], files[0])
    _note_absent(container, by_name, files[0], report)
    return labels


def _table_labels(container: Container, images: list[str], wanted: _Wanted, report: LoadReport) -> Labels | None:
    by_name: dict[str, Any] = {}
    origin = ""
    for table in _metadata_files(container):
        for number, image, label in _listed(container, table, wanted):
            origin = origin or table
            if label not in (None, "") and by_name.setdefault(image, label) != label:
                raise UserError(f"line {number} of {container.path / table} gives {image} a second label, {label}")
    if by_name:
        _note_absent(container, by_name, origin, report)
    return labels_from_cells([by_name.get(_comparable(name)) for name in images], origin) if origin else None


def _sidecar_labels(container: Container, images: list[str], wanted: _Wanted) -> Labels | None:
    sidecars = _Sidecars(container, ".cls")
    if wanted.given in ("", "cls") and any(map(sidecars.of, images)):
        files = map(sidecars.of, images)
        return labels_from_cells([file and _read_text(container, file) for file in files], "the .cls files")
    values = _json_fields(container, images, wanted)
    return None if values is None else labels_from_list(values, "the .json files")


def _levels(folders: set[str]) -> dict[str, list[str]]:
    """Each folder's parts, without what only divides a dataset: the names of splits, and the numbers of shards."""
    splits = find_splits(folders)
    parts = {folder: (splits[folder][1] if folder in splits else folder).split("/") for folder in folders if folder}
    return {
        folder: [
            re.sub(r"\d+", "", part) if part.lower().endswith((*TAR_SUFFIXES, ".zip")) else part for part in levels
        ]
        for folder, levels in parts.items()
    }


def _folder_labels(images: list[str]) -> Labels | None:
    """From the first level at which the folders differ. An image above that level has no label."""
    folders = [posixpath.dirname(name) for name in images]
    levels = _levels(set(folders))
    for depth in range(max(map(len, levels.values()), default=0)):
        classes = {folder: parts[depth] for folder, parts in levels.items() if depth < len(parts)}
        if len(set(classes.values())) > 1:
            return labels_from_list([classes.get(folder) for folder in folders], "the sub-folders")
    return None


def _attribute_tables(container: Container) -> Iterator[tuple[Container, str]]:
    """Those in the dataset, and then CelebA's, which is published beside its images' folder or in Anno/."""
    for entry in container.entries:
        base = posixpath.basename(entry.name).lower()
        if _ATTRIBUTES.fullmatch(base) or (base.endswith(CSV_SUFFIXES) and not is_metadata(base)):
            yield container, entry.name
    for parent in container.path.absolute().parents[:2]:
        for path in sorted([*parent.glob("list_attr_celeba.*"), *parent.glob("Anno/list_attr_celeba.*")]):
            if _ATTRIBUTES.fullmatch(path.name):
                yield Folder(path), path.name


def _attribute_rows(container: Container, table: str) -> Iterator[tuple[int, list[str]]]:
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


def _attribute_cells(
    container: Container, table: str, images: list[str], key: str
) -> tuple[list[str], list[str | None]]:
    """The table's columns, and each image's cell in the column `key` if it has that."""
    rows = _attribute_rows(container, table)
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
        name, cell = _comparable(row[names].strip()), row[wanted].strip()
        if by_path.setdefault(name, cell) != cell:
            raise ValueError(f"line {number} gives {name} a second label, {cell}")
    images = [_comparable(name) for name in images]
    by_stem = {_stem(name): cell for name, cell in by_path.items()}
    listed, present = Counter(map(_stem, by_path)), Counter(map(_stem, images))

    def cell_of(image: str) -> str | None:
        stem = _stem(image)
        in_table_folder = image.removeprefix(f"{posixpath.dirname(table)}/")
        return by_path.get(in_table_folder, by_stem.get(stem) if listed[stem] == present[stem] == 1 else None)

    return header, [cell_of(image) for image in images]


def _attribute_labels(container: Container, images: list[str], key: str) -> Labels:
    """From any table that names the images, such as CelebA's attributes or Kaggle's train.csv."""
    others = []
    for holder, table in _attribute_tables(container):
        with reading(holder.path / table):
            header, cells = _attribute_cells(holder, table, images, key)
        if any(cells):
            return labels_from_cells(cells, f"{key} in {posixpath.basename(table)}")
        others.append(
            f"{table} labels none of the images" if cells else f"{table} has {some(header, 41) or 'no columns'}"
        )
    raise UserError(
        f"data.label_key is {key!r}, but no metadata table or .json file in {container.path} has it"
        + "".join(f"; {other}" for other in others[:3])
    )


def read_labels(container: Container, images: list[str], key: str, report: LoadReport) -> Labels | None:
    if key == "folders":
        return _folder_labels(images)
    stylegan = [entry.name for entry in container.entries if posixpath.basename(entry.name) == "dataset.json"]
    if stylegan and not key:  # Its folders only hold a thousand images each.
        return _stylegan_labels(container, stylegan, images, report)
    wanted = _Wanted(LABEL_KEYS, key, "data.label_key")
    stated = _table_labels(container, images, wanted, report) or _sidecar_labels(container, images, wanted)
    if key and stated is None:
        return _attribute_labels(container, images, key)
    by_folder = None if key else _folder_labels(images)
    if stated is None or by_folder is None:
        return stated or by_folder
    if not stated.groups_like(by_folder):
        raise UserError(
            f"{stated.origin} and the sub-folders of {container.path} give different classes. "
            'Set data.label_key to "folders", or to the column or field, such as "label" or "cls"'
        )
    return by_folder if by_folder.present.sum() >= stated.present.sum() else stated


def _cell_value(cell: str) -> str | list[str]:
    """A list of captions in a CSV cell is JSON, or Python as pandas writes it. Any other cell is one caption."""
    if cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
                value = parse(cell.strip())
                if isinstance(value, list) and all(isinstance(text, str) for text in value):
                    return value
    return cell


def _in_text_folder(image: str, files: _Sidecars) -> str | None:
    """CUB keeps images/CLASS/x.jpg's captions in text/CLASS/x.txt, with text/ beside images/ or further up."""
    parts = posixpath.splitext(image)[0].split("/")
    stems = (
        "/".join([*parts[:parent], folder, *parts[level + 1 :]])
        for level, part in enumerate(parts[:-1])
        if part.lower() in IMAGE_FOLDERS
        for parent in range(level, -1, -1)
        for folder in TEXT_FOLDERS
    )
    return next((files.by_stem[stem] for stem in stems if stem in files.by_stem), None)


def read_captions(container: Container, images: list[str], key: str) -> list[list[str]]:
    """For each image. One with no caption has an empty list."""
    wanted = _Wanted(CAPTION_KEYS, key, "data.caption_key")
    in_tables: dict[str, list[str]] = defaultdict(list)
    tables = _metadata_files(container)
    for table in tables:
        for number, image, value in _listed(container, table, wanted):
            value = _cell_value(value) if table.lower().endswith(".csv") else value
            in_tables[image] += as_captions(value, f"of {container.path / table} on line {number}")
    text_files = _Sidecars(container, ".txt")

    def found(image: str) -> list[str]:
        own = None if key else text_files.of(image) or _in_text_folder(image, text_files)
        lines = _read_text(container, own).split("\n") if own else []
        return as_captions([*in_tables.get(image, []), *lines], f"for {image}")

    if any(captions := [found(_comparable(name)) for name in images]):
        return captions
    if values := _json_fields(container, images, wanted):
        return [as_captions(value, f"for {name}") for name, value in zip(images, values, strict=True)]
    if tables and not in_tables:
        with reading(path := container.path / tables[0]), container.open(tables[0]) as file:
            columns = next(records(file, path), (0, {}))[1]
        raise UserError(
            f"{path} needs the columns file_name and {key or 'text'}, and has {some(columns, 20) or 'no rows'}. "
            "data.caption_key names another column"
        )
    return captions
