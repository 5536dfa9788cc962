"""Writes settings.md, beside this file, from the docstrings of the config's fields. `make settings` runs it."""

import ast
import inspect
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from fastmcl.config.load import toml_value, validate
from fastmcl.config.values import Section, Switch

INTRODUCTION = """\
<!-- Written by `make settings` from the docstrings of the settings. Change those, not this file. -->
# Settings

Set these in [a TOML file](training.md#your-own-config), with `--set key=value`, or [from Python](api.md#train).
Each is shown with its default. A preset changes some; `fastmcl train PRESET --dry-run` prints its values.
An `engine` switch whose default is `"auto"` also takes `true` or `false`.
"""


def docstrings(section: type) -> dict[str, str]:
    """The text under each field, as one line."""
    if not issubclass(section, Section):
        return {}
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(following.value).split())
        for field, following in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def choices(annotation: Any) -> list[str]:
    """The values that a field takes, where they can be listed."""
    if get_origin(annotation) is Literal:
        return [f"`{toml_value(value)}`" for value in get_args(annotation)]
    if get_origin(annotation) in (Union, UnionType):
        return [choice for part in get_args(annotation) for choice in choices(part)]
    return ["`true`", "`false`"] if annotation is bool else ["numbers"]


def row(key: str, default: Any, annotation: Any, text: str) -> str:
    *others, last = every = dict.fromkeys(choices(annotation))
    is_said = all(choice.replace('"', "") in text for choice in every)
    if others and not is_said and annotation is not bool and not (key.startswith("engine.") and annotation == Switch):
        text += f" Takes {', '.join(others)} or {last}."
    return f"- `{key}={toml_value(default)}`: {text}\n"


def page() -> str:
    parts, described = [INTRODUCTION], set()
    for name, section in validate({}):
        owners = {key: (base, text) for base in type(section).__mro__ for key, text in docstrings(base).items()}
        parts.append(f"\n## {name}\n\n")
        for key, field in type(section).model_fields.items():
            if key not in owners:
                raise ValueError(f"{name}.{key} has no docstring")
            description = (bool, "As above.") if (key, owners[key]) in described else (field.annotation, owners[key][1])
            described.add((key, owners[key]))
            parts.append(row(f"{name}.{key}", getattr(section, key), *description))
    return "".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
