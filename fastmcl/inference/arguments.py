"""What a shell and the option parser do to a command's arguments, for the same arguments from Python."""

from numbers import Integral
from os import PathLike
from os.path import expanduser
from pathlib import Path

from fastmcl.errors import UserError

AnyPath = str | PathLike[str]
LARGEST = 2**63 - 1


def whole_number(name: str, value: object, least: int, most: int = LARGEST) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UserError(f"{name} must be from {least:,} to {most:,}, and a whole number; got {value!r}")
    return int(value)


def user_path(path: AnyPath) -> Path:
    if not isinstance(path, str | PathLike) or path == "":
        raise UserError(f"expected a path; got {path!r:.60}")
    return Path(expanduser(path))  # noqa: PTH111  Path's own raises on a name such as ~old.png.


def optional_path(path: AnyPath | None) -> Path | None:
    return None if path is None else user_path(path)
