"""Settings from presets, TOML files and `--set`, and back to TOML."""

import json
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fastmcl.config import Config, flatten
from fastmcl.config.data import READING_KEYS, height_and_width
from fastmcl.config.local_paths import NAME_OR_PATH_KEYS, PATH_KEYS, WITHHELD
from fastmcl.errors import UserError, nearest
from fastmcl.files import explaining

DEFAULTS = Config().flat()
COLUMN_KEYS = ("data.key", "data.label_key", "data.caption_key")
LARGE_SET = 10_000
DERIVABLE_KEYS = (
    "train.batch", "train.latent_batch", "penalty.r1", "train.ema", "loss.tau", "loss.experts",
    "optimizer.orthogonalise", "optimizer.lr", "optimizer.beta1",
)  # fmt: skip
DERIVED_FROM = (
    "data.size", "data.channels", "model.width", "model.heads", "loss.kind", "optimizer.orthogonalise",
    "train.batch", "train.recipe", "train.assign_by_label",
)  # fmt: skip
OPTIONS = "model.options."
MAX_CONFIG_BYTES = 2**20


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


def _own_settings(source: str | Path) -> tuple[dict[str, Any], Any]:
    """What a preset or a file states itself, and its `base`."""
    try:
        tables = tomllib.loads(_file_text(Path(source).expanduser()) if _is_file(source) else preset_text(str(source)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{source} is not valid TOML: {error}") from error
    base = tables.pop("base", None)
    if base is not None:
        preset_text(str(base))  # Only a preset can be a base.
    return flatten(tables), base


def read_settings(source: str | Path) -> dict[str, Any]:
    """The settings that a preset or a TOML file states, by dotted name, over those of its `base` preset."""
    own, base = _own_settings(source)
    return own if base is None else read_settings(base) | own


def read_users_settings(source: str | Path) -> dict[str, Any]:
    """Those of `read_settings` that no preset gave."""
    return _own_settings(source)[0] if _is_file(source) else {}


def read_presets_settings(source: str | Path) -> dict[str, Any]:
    """What `read_settings` would give without the user's own."""
    preset = _own_settings(source)[1] if _is_file(source) else source
    return read_settings(preset) if preset else {}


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


def reading_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """`parse_assignments`, for a command that only reads a set."""
    return only_reading(parse_assignments(assignments))


def only_reading(stated: dict[str, Any]) -> dict[str, Any]:
    """The settings, if all of them say how to read a set."""
    allowed = (*READING_KEYS, "data.cache")
    if others := [key for key in stated if key not in allowed]:
        raise UserError(f"this command takes only the settings {', '.join(allowed)}; got {others[0]!r}")
    return stated


def _nearest_key(key: str) -> str:
    same_name = [known for known in DEFAULTS if known.split(".")[1] == key.split(".")[-1]]
    return nearest(key, same_name or DEFAULTS)


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["loc"][:2] == ("model", "options"):
        return f"{OPTIONS}{first['loc'][2]} must be a number, text, a boolean or a list of them; got {first['input']!r}"
    # A setting that takes two types has one complaint for each.
    complaints = [e["msg"] for e in error.errors() if e["loc"][:2] == first["loc"][:2]]
    wants = [complaint.removeprefix("Input should be ").removeprefix("Value error, ") for complaint in complaints]
    return f"{'.'.join(map(str, first['loc'][:2]))} must be {' or '.join(wants)}; got {first['input']!r}"


def without_derived(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not (key in DERIVABLE_KEYS and value == "auto")}


def _plain(value: Any) -> Any:
    """NumPy's numbers, as a sweep gives them, become Python's, and paths become text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value.tolist() if hasattr(value, "tolist") else value


def build_config(settings: Mapping[str, Any], ranks: int = 1, set_size: int = LARGE_SET) -> Config:
    """Validate dotted settings, and work out those that are "auto". The batch, R1 and EMA follow StyleGAN2-ADA."""
    stated = without_derived({key: _plain(value) for key, value in settings.items()})
    given = _validated({key: stated[key] for key in DERIVED_FROM if key in stated})
    pixels, batch = math.prod(height_and_width(given.data.size)), given.train.batch
    if settings.get("train.batch") == "auto":
        batch = ranks * max(1, min(4096 // math.isqrt(pixels), 32, 64 // ranks))
    half_life = 10_000 * batch / 32  # In images.
    # DCGAN's layers widen with its width and its size, and an update's effect grows with the root of that.
    widening = given.model.width / 16 * max(1, math.sqrt(pixels) / 32)
    layers = given.optimizer.orthogonalise
    if settings.get("optimizer.orthogonalise") == "auto":  # The quicker discriminator would learn a small set by heart.
        layers = "none" if set_size < LARGE_SET else "hidden" if given.data.channels == 1 else "all"
    narrow_lr = 3e-3 if layers == "none" else 5e-3
    heads_compete = given.train.recipe != "gman" and not given.train.assign_by_label
    derived = {
        "optimizer.orthogonalise": layers,
        "optimizer.beta1": 0.0 if layers == "all" else 0.5,
        "optimizer.lr": float(f"{narrow_lr / math.sqrt(widening):.3g}"),
        "loss.tau": {"bce": 1.0, "hinge": 0.3, "lsgan": 0.1}[given.loss.kind],  # By how far each spreads its logits.
        "loss.experts": min(max(given.model.heads // 3, 1), 3) if heads_compete else 1,
        "train.batch": batch,
        "train.latent_batch": batch,
        "penalty.r1": float(f"{0.0002 * pixels / batch:.4g}"),
        "train.ema": round(0.5 ** (batch / half_life), 6),
    }
    return _validated({key: stated[key] if key in stated else derived[key] for key in settings})


def awaiting_set_size(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that a small set would change."""
    small, large = (build_config(settings, set_size=size).flat() for size in (1, LARGE_SET))
    return tuple(key for key in large if small[key] != large[key])


def fitted_to_set(config: Config, awaiting: Iterable[str], set_size: int) -> Config:
    """With the settings that were awaiting the set's size worked out again."""
    return build_config(config.flat() | dict.fromkeys(awaiting, "auto"), set_size=set_size)


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted names to nested tables."""
    tables: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, key = name.split(".")
        table = tables
        for section in sections:
            table = table.setdefault(section, {})
        table[key] = value
    return tables


def _is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or value in ("", WITHHELD):
        return False
    if key not in NAME_OR_PATH_KEYS or value in ("inception", "pixels", DEFAULTS[key]):
        return key in PATH_KEYS
    return value.startswith((".", "~")) or os.path.lexists(re.sub(r"@\d+$", "", value))


def _validated(settings: Mapping[str, Any]) -> Config:
    """Paths become absolute, so that a run can be resumed from anywhere."""
    checked = {}
    for key, value in settings.items():
        if key.startswith(OPTIONS):
            if not re.fullmatch(r"\w+", option := key.removeprefix(OPTIONS), re.ASCII):
                raise UserError(f"an option's name is made of letters, digits and underscores; got {option!r}")
        elif key not in DEFAULTS:
            raise UserError(f"there is no setting {key!r}; the nearest is {_nearest_key(key)!r}")
        if _is_path(key, value):
            # A hub's cache links a model's weights to a blob, away from the config.json that they need.
            value = (os.path.realpath if key in PATH_KEYS else os.path.abspath)(os.path.expanduser(value))  # noqa: PTH111
            if any("\ud800" <= character <= "\udfff" for character in value):
                raise UserError(f"{key} must be a UTF-8 path, to be kept in config.toml; got {value!r}")
        checked[key] = value
    try:
        return Config.model_validate(nested(checked))
    except ValidationError as error:
        raise UserError(_explain(error)) from error


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    return build_config({**read_settings(source), **(overrides or {})})


def toml_value(value: Any) -> str:
    """Every setting is a scalar or a list of them, which TOML writes as JSON does."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def to_toml(config: Config, left_auto: Iterable[str] = ()) -> str:
    tables: dict[str, list[str]] = {}
    for name, value in (config.flat() | dict.fromkeys(left_auto, "auto")).items():
        table, _, key = name.rpartition(".")
        tables.setdefault(table, []).append(f"{key} = {toml_value(value)}\n")
    return "\n".join(f"[{table}]\n{''.join(lines)}" for table, lines in tables.items())
