"""The settings that name files on this machine. Only a run's config.toml keeps them."""

import re
from collections.abc import Mapping
from typing import Any

from fastmcl.config.schema import Config, keys_marked
from fastmcl.config.values import NAME_OR_PATH
from fastmcl.errors import UserError

PATH_KEYS = ("data.path", "data.target", "data.cache", "train.init_from")
WITHHELD = "(local path)"
"""What a file that may be passed on says in a path's place. Even the path's last part could be a user's name."""
# From the root, a home, a parent folder or a drive, alone or after a separator. A URL's // is none of those.
_LOCAL_PATH = re.compile(r"""(^|[\s=,;"'(]|:(?!//))(~[\w.-]*|\.\.?|[A-Za-z]:)?[/\\]+[^\s/\\]|^~[\w.-]*$|file://""")


def hub_name(name: str) -> str | None:
    """USER/NAME, if this is hf://USER/NAME. A `Path` keeps only one of the two slashes."""
    return re.sub("^hf:/+", "", name) if name.startswith("hf:/") else None


def without_path(value: Any) -> Any:
    """For text, or a list, that may or may not name a file."""
    if isinstance(value, list):
        return [without_path(item) for item in value]
    return WITHHELD if isinstance(value, str) and _LOCAL_PATH.search(value) else value


def without_local_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted settings, such as `config.flat()`, made fit to publish."""
    public, names_or_paths = dict(settings), keys_marked(NAME_OR_PATH)
    for key, value in settings.items():
        if key == "data.cache":
            public[key] = ""
        elif key in PATH_KEYS:
            public[key] = value and WITHHELD
        elif key in names_or_paths or key.startswith("model.options."):
            public[key] = without_path(value)
    return public


def is_withheld(value: Any) -> bool:
    return value == WITHHELD or (isinstance(value, list) and WITHHELD in value)


def require_paths(config: Config, *prefixes: str) -> None:
    """Raise a UserError if one of these settings is a path that its checkpoint left behind."""
    for key, value in config.flat().items():
        if key.startswith(prefixes) and is_withheld(value):
            flag = {"data.path": "--data", "data.target": "--target", "eval.features": "--features"}.get(key)
            option = f"Give {flag} where the command takes it, or else state" if flag else "State"
            raise UserError(
                f"{key} is a path on the machine that trained this run, and only the run's config.toml keeps those. "
                f'{option} {key} = "PATH" in NAME.toml beside the file NAME.safetensors'
            )
