"""Labels and captions in one form, however they were stored, and which column, array or field holds them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastmcl.data.report import MAX_NAMED, some
from fastmcl.errors import UserError

LABEL_KEYS = ("label", "labels", "class", "cls", "category")
CAPTION_KEYS = ("text", "texts", "caption", "captions")
_NUMBER = re.compile(r"[-+−]?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d\d)?", re.IGNORECASE)
_NO_NUMBER = re.compile(r"nan|n/?a|null|#n/a|#\S+[!?]", re.IGNORECASE)


def named_key(keys: Collection[str], given: str, setting: str, holder: object) -> str:
    """The key that a setting names, in any letter case."""
    found = [key for key in keys if key == given] or [key for key in keys if key.lower() == given.lower()]
    if not found:
        raise UserError(f"{setting} is {given!r}, but {holder} has only {some(keys, 20)}")
    return found[0]


def choose_key(keys: Collection[str], usual: Collection[str], given: str, setting: str, holder: object) -> str | None:
    """The key that the user gave, or else the only one with a usual name."""
    if given:
        return named_key(keys, given, setting, holder)
    found = list(dict.fromkeys(key for key in keys if key.lower() in usual))
    if len(found) > 1:
        raise UserError(f"{holder} has {' and '.join(found)}; choose one with {setting}")
    return found[0] if found else None


def _whole_number(name: str) -> int | None:
    number = float(name.replace("−", "-")) if _NUMBER.fullmatch(name) else 0.5
    return int(number) if number.is_integer() and abs(number) < 2**53 else None


@dataclass(frozen=True)
class Labels:
    values: np.ndarray
    """Whole numbers, booleans or text."""
    present: np.ndarray
    """Whether each sample has one."""
    origin: str

    def of_rows(self, rows: np.ndarray) -> "Labels":
        return Labels(self.values[rows], self.present[rows], self.origin)

    def groups_like(self, other: "Labels") -> bool:
        """Whether both divide the samples alike, whatever they call the classes."""
        both = self.present & other.present
        own, others = self.values[both].tolist(), other.values[both].tolist()
        return len(set(zip(own, others, strict=True))) == len(set(own)) == len(set(others))

    def spelt_alike(self) -> "Labels":
        """macOS stores accents apart from their letters, and np.savetxt writes 3 as 3.0e+00, beside nan for none."""
        if self.values.dtype.kind != "U":
            return self
        distinct, rows = np.unique(self.values, return_inverse=True)
        names = [unicodedata.normalize("NFC", name) for name in distinct.tolist()]
        numbers = {name: _whole_number(name) for name in names if not _NO_NUMBER.fullmatch(name)}
        if not numbers or None in numbers.values() or all(map(str.isdigit, names)):
            return Labels(np.array(names)[rows], self.present, self.origin)
        is_number = np.array([name in numbers for name in names])[rows]
        return Labels(np.array([numbers.get(name, 0) for name in names])[rows], self.present & is_number, self.origin)

    def look_alikes(self) -> list[str]:
        """Classes whose names differ only in letter case or a final full stop."""
        if self.values.dtype.kind != "U":
            return []
        groups = defaultdict(list)
        for name in set(self.values[self.present].tolist()):
            groups[unicodedata.normalize("NFKC", name).casefold().rstrip(". ")].append(name)
        # In a dataset of letters, a and A are meant to differ.
        return sorted(" and ".join(sorted(names)) for key, names in groups.items() if len(names) > 1 and len(key) > 1)

    def describe(self) -> str:
        names, counts = np.unique(self.values[self.present], return_counts=True)
        listed = some((f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)), 2 * MAX_NAMED)
        if len(names) > 2 * MAX_NAMED:
            listed += f"; each has {counts.min():,} to {counts.max():,}"
        missing = int((~self.present).sum())
        return f"{len(names):,} from {self.origin}: {listed}" + (f"; {missing:,} without a label" if missing else "")


def with_names(labels: Labels, names: Sequence[str]) -> Labels | None:
    """Numbered labels as the names in a list, where -1 is no label. None if the list does not fit them."""
    numbers = labels.values
    if numbers.dtype.kind not in "iu" or not -1 <= int(numbers.min()) <= int(numbers.max()) < len(names):
        return None
    return Labels(np.array(names)[numbers], labels.present & (numbers >= 0), labels.origin)


def joined(parts: list[Labels]) -> Labels:
    """A number in one part cannot be matched with a name in another."""
    kinds = {part.values.dtype.kind == "U": part.origin for part in parts if part.present.any()}
    if len(kinds) > 1:
        raise UserError(f"the classes have names in {kinds[True]}, and only numbers in {kinds[False]}")
    dtype = np.result_type(*(part.values for part in parts if part.present.any() or not kinds))
    values = np.concatenate([x.values if x.present.any() else np.zeros(len(x.values), dtype) for x in parts])
    present = np.concatenate([part.present for part in parts])
    return Labels(values, present, some(dict.fromkeys(part.origin for part in parts), 2))


def labels_from_array(stored: np.ndarray, origin: str) -> Labels:
    """Takes numbers, text and one-hot rows. NaN stands for no label."""
    if stored.dtype.kind not in "biufSU":
        raise UserError(f"the labels in {origin} are neither numbers nor text")
    if sum(side > 1 for side in stored.shape) > 1:
        if stored.ndim != 2 or not np.isin(stored, (0, 1)).all() or (stored.sum(1) > 1).any():
            raise UserError(
                f"the labels in {origin} have shape {list(stored.shape)} and are not one-hot; a sample has one class"
            )
        return Labels(stored.argmax(1), stored.sum(1) == 1, origin)
    values = stored.ravel()
    present = np.ones(len(values), bool)
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "backslashreplace")
    elif values.dtype.kind == "f":
        present = ~np.isnan(values)
        values = np.where(present, values, 0).astype(np.float64)
        if (odd := values[(values != np.rint(values)) | (np.abs(values) > 2**53)]).size:
            raise UserError(f"the labels in {origin} are not classes: {odd[0]:g} is not a whole number")
        values = values.astype(np.int64)
    return Labels(values, present, origin)


def labels_from_list(stored: Sequence[Any], origin: str) -> Labels:
    """None and empty text stand for no label."""
    present = np.array([value is not None and value != "" for value in stored], bool)
    if not present.any():
        raise UserError(f"{origin} gives none of the samples a label")
    stand_in = stored[int(present.argmax())]
    try:
        array = np.array([value if has else stand_in for value, has in zip(stored, present, strict=True)])
    except ValueError as error:
        raise UserError(f"the labels in {origin} are lists of several lengths; a sample has one class") from error
    labels = labels_from_array(array, origin)
    if len(labels.values) != len(stored):
        raise UserError(f"the labels in {origin} are lists; a sample has one class")
    return Labels(labels.values, labels.present & present, origin)


def labels_from_cells(cells: Sequence[Any], origin: str) -> Labels:
    """For text files, where 10 must sort after 9, but 007 is a name."""
    cells = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
    distinct = {str(cell) for cell in cells if cell}
    if all(re.fullmatch(r"(0|-?[1-9]\d{0,14})(\.0+)?", cell) for cell in distinct):
        numbers = {cell: int(float(cell)) for cell in distinct}
        cells = [numbers[cell] if cell and isinstance(cell, str) else cell for cell in cells]
    return labels_from_list(cells, origin)


def as_captions(value: Any, place: str) -> list[str]:
    """One sample's distinct captions, from a text, a list of texts or None."""
    texts = value if isinstance(value, list) else [value]
    if not all(text is None or isinstance(text, str) for text in texts):
        raise UserError(f"the text {place} is not a string or a list of strings")
    tidied = (unicodedata.normalize("NFC", " ".join(text.split())) for text in texts if text)
    return list(dict.fromkeys(filter(None, tidied)))
