"""The labels of picture files: from a dataset.json, a metadata table, a file beside each, or their folders."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

from fastmcl.data.account import Account, counted, some
from fastmcl.data.annotations import (
    Sidecars,
    Wanted,
    comparable,
    json_fields,
    listed,
    metadata_files,
    read_json,
    read_text,
)
from fastmcl.data.attributes import attribute_labels
from fastmcl.data.containers import Container
from fastmcl.data.file_kinds import TAR_SUFFIXES
from fastmcl.data.keys import LABEL_KEYS
from fastmcl.data.labels import Labels, labels_from_cells, labels_from_list
from fastmcl.data.splits import find_splits
from fastmcl.errors import UserError


def _note_absent(container: Container, listed: Iterable[str], table: str, account: Account) -> None:
    present = {comparable(entry.name) for entry in container.entries}
    if absent := [name for name in listed if name not in present]:
        account.warnings.append(f"{container.path} lacks {counted(len(absent), 'file')} of {table}: {some(absent)}")


def _stylegan_labels(container: Container, files: list[str], pictures: list[str], account: Account) -> Labels | None:
    by_name = {}
    for file in files:
        content = read_json(container, file)
        try:
            for name, label in content["labels"] or []:  # StyleGAN writes null for a set without classes.
                by_name[comparable(posixpath.join(posixpath.dirname(file), name))] = label
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{container.path / file} is not of the form {{"labels": [[file name, label], ...]}}. '
                'data.label_key = "folders" passes over it'
            ) from error
    if not by_name:
        return None
    labels = labels_from_list([by_name.get(comparable(name)) for name in pictures], files[0])
    _note_absent(container, by_name, files[0], account)
    return labels


def _table_labels(container: Container, pictures: list[str], wanted: Wanted, account: Account) -> Labels | None:
    by_name: dict[str, Any] = {}
    origin = ""
    for table in metadata_files(container):
        for number, picture, label in listed(container, table, wanted):
            origin = origin or table
            if label not in (None, "") and by_name.setdefault(picture, label) != label:
                raise UserError(f"line {number} of {container.path / table} gives {picture} a second label, {label}")
    if by_name:
        _note_absent(container, by_name, origin, account)
    return labels_from_cells([by_name.get(comparable(name)) for name in pictures], origin) if origin else None


def _sidecar_labels(container: Container, pictures: list[str], wanted: Wanted) -> Labels | None:
    sidecars = Sidecars(container, ".cls")
    if wanted.given in ("", "cls") and any(map(sidecars.of, pictures)):
        files = map(sidecars.of, pictures)
        return labels_from_cells([file and read_text(container, file) for file in files], "the .cls files")
    values = json_fields(container, pictures, wanted)
    return None if values is None else labels_from_list(values, "the .json files")


def _levels(folders: set[str]) -> dict[str, list[str]]:
    """Each folder's parts, without what only divides a set: the names of splits, and the numbers of shards."""
    splits = find_splits(folders)
    parts = {folder: (splits[folder][1] if folder in splits else folder).split("/") for folder in folders if folder}
    return {
        folder: [
            re.sub(r"\d+", "", part) if part.lower().endswith((*TAR_SUFFIXES, ".zip")) else part for part in levels
        ]
        for folder, levels in parts.items()
    }


def _folder_labels(pictures: list[str]) -> Labels | None:
    """From the first level at which the folders differ. A picture above that level has no label."""
    folders = [posixpath.dirname(name) for name in pictures]
    levels = _levels(set(folders))
    for depth in range(max(map(len, levels.values()), default=0)):
        classes = {folder: parts[depth] for folder, parts in levels.items() if depth < len(parts)}
        if len(set(classes.values())) > 1:
            return labels_from_list([classes.get(folder) for folder in folders], "the sub-folders")
    return None


def picture_labels(container: Container, pictures: list[str], key: str, account: Account) -> Labels | None:
    if key == "folders":
        return _folder_labels(pictures)
    stylegan = [entry.name for entry in container.entries if posixpath.basename(entry.name) == "dataset.json"]
    if stylegan and not key:  # Its folders only hold a thousand pictures each.
        return _stylegan_labels(container, stylegan, pictures, account)
    wanted = Wanted(LABEL_KEYS, key, "data.label_key")
    stated = _table_labels(container, pictures, wanted, account) or _sidecar_labels(container, pictures, wanted)
    if key and stated is None:
        return attribute_labels(container, pictures, key)
    by_folder = None if key else _folder_labels(pictures)
    if stated is None or by_folder is None:
        return stated or by_folder
    if not stated.groups_like(by_folder):
        raise UserError(
            f"{stated.origin} and the sub-folders of {container.path} give different classes. "
            'Set data.label_key to "folders", or to the column or field, such as "label" or "cls"'
        )
    return by_folder if by_folder.present.sum() >= stated.present.sum() else stated
