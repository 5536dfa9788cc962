"""Reading settings from presets, TOML files and `--set`, validating them, and writing them back as TOML."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fastmcl.config.data import READING_KEYS
from fastmcl.config.local_paths import PATH_KEYS, WITHHELD, hub_name
from fastmcl.config.schema import SECTIONS, TERM_TABLES, Config, defaults, flatten, keys_marked, nested, sections
from fastmcl.config.values import NAME_OR_PATH, Section
from fastmcl.errors import UserError, nearest
from fastmcl.files import explaining

COLUMN_KEYS = ("data.key", "data.target_key", "data.label_key", "data.caption_key")
OPTIONS = "model.options."
OPEN_TABLES = (OPTIONS, *TERM_TABLES)
"""Their keys are the user's to choose."""
MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class Stated:
    """Dotted settings, by who stated them."""

    preset: dict[str, Any]
    own: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return self.preset | self.own


def presets() -> dict[str, str]:
    """Each preset's TOML, by name."""
    entries = sorted((entry for entry in files("fastmcl_configs").iterdir()), key=lambda e: e.name.split(".")[0])
    return {e.name.removesuffix(".toml"): e.read_text(encoding="utf-8") for e in entries if e.name.endswith(".toml")}


def preset_text(name: str) -> str:
    known = presets()
    if name not in known:
        raise UserError(f"no preset is called {name!r}; the nearest is {nearest(name, known)!r}. See `fastmcl presets`")
    return known[name]


def _file_text(path: Path) -> str:
    with explaining("read", path), path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a config")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def _is_file(source: str | Path) -> bool:
    return isinstance(source, Path) or "/" in source or os.sep in source or source.lower().endswith(".toml")


def read_stated(source: str | Path) -> Stated:
    """A preset, or a TOML file over its `base` preset."""
    try:
        tables = tomllib.loads(_file_text(Path(source).expanduser()) if _is_file(source) else preset_text(str(source)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{source} is not valid TOML: {error}") from error
    inherited = {}
    if "base" in tables:
        preset_text(base := str(tables.pop("base")))  # Only a preset can be a base.
        inherited = read_settings(base)
    return Stated(inherited, flatten(tables)) if _is_file(source) else Stated(inherited | flatten(tables), {})


def read_settings(source: str | Path) -> dict[str, Any]:
    return read_stated(source).settings


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`a.b=value` pairs. A value is TOML, and text needs no quotes."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"--set takes section.key=value; got {assignment!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        settings[key] = text if key in PATH_KEYS + COLUMN_KEYS and not isinstance(value, str) else value
    return settings


def only_reading(stated: dict[str, Any]) -> dict[str, Any]:
    """The settings, if all of them say how to read a dataset."""
    allowed = (*READING_KEYS, "data.cache")
    if others := [key for key in stated if key not in allowed]:
        raise UserError(f"this command takes only the settings {', '.join(allowed)}; got {others[0]!r}")
    return stated


def _explain(name: str, error: ValidationError) -> str:
    first = error.errors()[0]
    if (name, first["loc"][0]) == ("model", "options") and first["loc"][1:]:
        return f"{OPTIONS}{first['loc'][1]} must be a number, text, a boolean or a list of them; got {first['input']!r}"
    if first["loc"][0] == "terms" and first["loc"][1:]:
        return f"{name}.terms.{first['loc'][1]} must be a weight of 0 or more; got {first['input']!r}"
    # A setting that takes two types has one complaint for each.
    complaints = [e["msg"] for e in error.errors() if e["loc"][0] == first["loc"][0]]
    wants = [complaint.removeprefix("Input should be ").removeprefix("Value error, ") for complaint in complaints]
    return f"{name}.{first['loc'][0]} must be {' or '.join(wants)}; got {first['input']!r}"


def _plain(value: Any) -> Any:
    """NumPy's numbers, as a sweep gives them, become Python's, and paths become text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value.tolist() if hasattr(value, "tolist") else value


def _located(key: str, value: Any, default: Any) -> Any:
    """With each path absolute. A pretrained network's name stays as it is."""
    if isinstance(value, list):
        return [_located(key, item, default) for item in value]
    if not isinstance(value, str) or value in ("", WITHHELD):
        return value
    if key == "train.init_from" and (name := hub_name(value)):
        return f"hf://{name}"
    is_file = value.startswith((".", "~")) or os.path.lexists(re.sub(r"@\d+$", "", value))
    if key not in PATH_KEYS and (not is_file or value in ("inception", "pixels", default)):
        return value
    # A hub's cache links a model's weights to a blob, away from the config.json that they need.
    path = (os.path.realpath if key in PATH_KEYS else os.path.abspath)(os.path.expanduser(value))  # noqa: PTH111
    if any("\ud800" <= character <= "\udfff" for character in path):
        raise UserError(f"{key} must be a UTF-8 path, to be kept in config.toml; got {path!r}")
    return path


def _tables(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Paths become absolute, so that a run can be resumed from anywhere."""
    known, naming_files, checked = defaults(), PATH_KEYS + keys_marked(NAME_OR_PATH), {}
    for key, given in settings.items():
        if key.startswith(OPEN_TABLES):
            if not re.fullmatch(r"\w+", name := key.split(".", 2)[2], re.ASCII):
                what = "an option" if key.startswith(OPTIONS) else "a term"
                raise UserError(f"{what}'s name is made of letters, digits and underscores; got {name!r}")
        elif key not in known:
            same_name = [other for other in known if other.split(".")[1] == key.split(".")[-1]]
            raise UserError(f"there is no setting {key!r}; the nearest is {nearest(key, same_name or known)!r}")
        checked[key] = _located(key, _plain(given), known[key]) if key in naming_files else _plain(given)
    return nested(checked)


def _section(name: str, values: Mapping[str, Any]) -> Section:
    try:
        return sections()[name].model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(name, error)) from error


def validate(settings: Mapping[str, Any]) -> Config:
    """A user's section is in the config only where it is used, so that other runs open without their plugin."""
    chosen = settings.get("model.kind"), settings.get("train.recipe")
    for key, name in zip(("model.kind", "train.recipe"), chosen, strict=True):
        if isinstance(name, str) and name not in sections() and any(k.startswith(f"{name}.") for k in settings):
            raise UserError(
                f"{key} is {name!r}, and no settings are registered under that name. "
                "If it is your own, give --plugin FILE_OR_MODULE, or in Python register it first"
            )
    tables = _tables(settings)
    used = [*Config.model_fields, *SECTIONS.built_in, *tables, *chosen]
    return Config.model_validate({name: _section(name, tables.get(name, {})) for name in sections() if name in used})


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """A copy in which these dotted settings, which are validated, take the place of its own."""
    tables = _tables(settings)
    for name, key, _ in (table.split(".") for table in OPEN_TABLES):
        if key in tables.get(name, {}):
            tables[name][key] = getattr(getattr(config, name), key) | tables[name][key]
    changed = {name: _section(name, dict(getattr(config, name, ())) | table) for name, table in tables.items()}
    return config.model_copy(update=changed)


def toml_value(value: Any) -> str:
    """Every setting is a scalar or a list of them, which TOML writes as JSON does."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def to_toml(config: Config, left_auto: Iterable[str] = ()) -> str:
    tables: dict[str, list[str]] = {}
    for name, value in (config.flat() | dict.fromkeys(left_auto, "auto")).items():
        table, _, key = name.rpartition(".")
        tables.setdefault(table, []).append(f"{key} = {toml_value(value)}\n")
    return "\n".join(f"[{table}]\n{''.join(lines)}" for table, lines in tables.items())
