"""The form of a file of experiments, which docs/sweeps.md describes, and reading one."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fastmcl.config.schema import flatten, sections
from fastmcl.errors import UserError, nearest
from fastmcl.files import explaining

PAPERS = ("mcl-gan", "lcnn-gan")
SCALES = ("reduced", "full")
MAX_FILE_BYTES = 2**20
MAX_SEEDS = 1000

Name = Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")]
"""It becomes part of a folder's name."""


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class _WithSettings(_Table):
    """Its own fields stand beside dotted settings, such as `model.heads`."""

    settings: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _gather_settings(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        if "settings" in table:
            raise ValueError("write each setting by its own name, as in model.heads = 1")
        own = {key: value for key, value in table.items() if key not in sections()}
        return own | {"settings": flatten({key: table[key] for key in table if key not in own})}


class Scale(_WithSettings):
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] | None = None


class _WithScales(_WithSettings):
    reduced: Scale | None = None
    full: Scale | None = None

    def at(self, scale: str) -> Scale | None:
        return self.full if scale == "full" else self.reduced


class Setup(_WithScales):
    """A set of samples, with the preset that trains on it."""

    preset: str = ""
    needs: str = "a set to train on"
    """What the user must give, if the preset has no data of its own."""
    data_name: Name | None = None
    """The NAME of `--data NAME=PATH`, if it is not the set's own."""
    reverse: bool = False
    """Score translations from the target back to the data."""
    scored_split: str = ""
    """Score against this part of the data, and not the part that was trained on."""


class Variant(_WithScales):
    preset: str = ""
    sets: list[str] | None = None
    """By default all of the experiment's."""
    sweep: dict[str, Any] = {}
    """Settings with lists of values. Each combination has a row."""
    paper: dict[str, list[str]] = {}
    """By set, the paper's figures as it prints them, in the order of the experiment's scores."""
    quoted: bool = False
    """Another paper's method, which has figures and no runs."""


class Experiment(_WithScales):
    title: str = ""
    note: str = ""
    sets: list[str] = []
    scores: list[str] = []
    judge: str = ""
    pictures: list[str] = []
    checkpoint: Literal["final", "best"] = "final"
    variants: dict[str, Variant] = {}


class Experiments(_Table):
    name: str
    sets: dict[Name, Setup]
    experiments: dict[Name, Experiment]

    def get(self, name: str) -> Experiment:
        if name not in self.experiments:
            raise UserError(
                f"{self.name} has no experiment {name!r}; the nearest is {nearest(name, self.experiments)!r}"
            )
        return self.experiments[name]

    def setups(self, name: str) -> dict[str, Setup]:
        """An experiment that names no sets has one, with its own name and no settings."""
        named = self.get(name).sets
        return {each: self.sets[each] for each in named} if named else {name: Setup.model_validate({})}

    def scales(self, name: str) -> list[str]:
        experiment, setups = self.get(name), self.setups(name).values()
        return [scale for scale in SCALES if experiment.at(scale) or all(setup.at(scale) for setup in setups)]


def _text(source: str) -> str:
    if source in PAPERS:
        return (files("fastmcl_configs") / "papers" / f"{source}.toml").read_text(encoding="utf-8")
    if "/" not in source and not source.lower().endswith(".toml"):
        raise UserError(f"give {', '.join(PAPERS)} or a TOML file of experiments; got {source!r}")
    path = Path(source).expanduser()
    with explaining("read", path), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{source} is over 1 MiB, too large for a file of experiments")
    return content.decode("utf-8-sig")


def _check_references(found: Experiments, source: str) -> None:
    for name, experiment in found.experiments.items():
        if unknown := [each for each in experiment.sets if each not in found.sets]:
            raise UserError(f"in {source}, {name} names the set {unknown[0]!r}, and there is no [sets.{unknown[0]}]")
        for label, variant in experiment.variants.items():
            where = f"in {source}, the variant {label!r} of {name}"
            if unknown := [each for each in (*(variant.sets or ()), *variant.paper) if each not in found.setups(name)]:
                raise UserError(f"{where} names the set {unknown[0]!r}, which is not one of the experiment's")
            if any(len(figures) > len(experiment.scores) for figures in variant.paper.values()):
                raise UserError(f"{where} has more of the paper's figures than the experiment has scores")
            if not all(isinstance(values, list) and values for values in flatten(variant.sweep).values()):
                raise UserError(f"{where} must sweep each setting over a list of values")


def read_experiments(source: str) -> Experiments:
    """Those of one of `PAPERS`, or of a TOML file."""
    try:
        tables = tomllib.loads(_text(source))
        sets = tables.pop("sets", {})
        found = Experiments.model_validate({"name": Path(source).stem, "sets": sets, "experiments": tables})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{source} is not valid TOML: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])).removeprefix("experiments.")
        problem = (
            "there is no such field"
            if first["type"] == "extra_forbidden"
            else first["msg"].lower().removeprefix("value error, ")
        )
        raise UserError(f"in {source}, {where}: {problem}") from error
    if not found.experiments:
        raise UserError(f"{source} holds no experiment")
    _check_references(found, source)
    return found
