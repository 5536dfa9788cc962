"""The record of each setting that a resume has changed, from its step on."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fastmcl.errors import UserError
from fastmcl.files import explaining, write_atomically


@dataclass(frozen=True)
class Change:
    step: int
    """How many steps had been taken with the value before."""
    setting: str
    before: Any
    after: Any


def values_before(changes: list[Change]) -> dict[str, Any]:
    return {change.setting: change.before for change in reversed(changes)}


def values_after(changes: Iterable[Change]) -> dict[str, Any]:
    return {change.setting: change.after for change in changes}


def read_changes(path: Path) -> list[Change]:
    if not path.exists():
        return []
    try:
        with explaining("read", path):
            return [*map(TypeAdapter(Change).validate_json, path.read_bytes().splitlines())]
    except ValidationError as error:
        raise UserError(f"{path} is damaged. Remove it: the checkpoints hold the changes up to their steps") from error


def write_changes(path: Path, changes: Iterable[Change]) -> None:
    write_atomically(path, "".join(json.dumps(asdict(change)) + "\n" for change in changes).encode())
