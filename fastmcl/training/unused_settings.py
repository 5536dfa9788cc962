"""Refusing a setting that would change nothing. Networks and users' tasks show what they use by reading it."""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from fastmcl.config.load import OPTIONS
from fastmcl.config.schema import SECTIONS, Config, defaults
from fastmcl.config.values import Section
from fastmcl.data.batches import Batches
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.engine.config import EngineConfig
from fastmcl.errors import UserError
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import TASKS, Networks, task_for
from fastmcl.training.assemble import Group, build_engine, recipe_of
from fastmcl.training.preflight import sketch_networks

ALWAYS_ALLOWED = (
    "model.kind", "model.heads", "model.width", "model.latent", "model.conditional", "model.spectral_norm",
)  # fmt: skip
"""Read outside the networks too, or checked by `Family.check`."""
SIZES = ("model.heads", "train.latent_batch")
"""A task that has no heads, or makes a fake for each real sample, rightly has no use for these."""
ZERO_IS_OFF = ("penalty.", "augment.", "train.ema", "train.wrong_labels", "model.conditional", "model.spectral_norm")
LEFT_TO_TASK = (
    *SIZES,
    *ZERO_IS_OFF,
    "train.discriminator_updates",
    "loss.",
    "schedule.",
    "optimizer.",
    "generator.",
    "discriminator.",
)
"""With the tasks' own sections, the settings that do nothing unless the task acts on them."""
READ_ELSEWHERE = ("loss.backend", "text.encoder")


def check_sections_used(config: Config, given: Collection[str]) -> None:
    """A built-in family or task reads no section but its own. `given` names the settings that the user chose."""
    task = task_for(config)
    for key in given:
        if (section := key.partition(".")[0]) in SECTIONS.entries() and section not in (task.name, task.family.name):
            if section in TASKS.entries() and task.is_built_in:
                raise UserError(f"{key} belongs to the task {section}, and would change nothing in {task.name}")
            if section not in TASKS.entries() and task.family.is_built_in:
                raise UserError(f"{key} needs model.kind to be {section}; {task.family.name} does not read it")
    if "train.wrong_labels" in given and config.train.wrong_labels and not config.model.conditional:
        raise UserError("train.wrong_labels needs model.conditional")


class _WatchedOptions(dict[str, Any]):
    """Notes each key that is looked up. Going through the table counts as reading all of it."""

    def __init__(self, options: dict[str, Any], read: set[str]) -> None:
        super().__init__(options)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        self._read.add(f"{OPTIONS}{key}")
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._read.add(f"{OPTIONS}{key}")
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        self._read.add(OPTIONS)
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "values", "copy", "pop", "setdefault"):
            self._read.add(OPTIONS)
        return super().__getattribute__(name)

    def __copy__(self) -> "_WatchedOptions":
        return self

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self.items()))


def _recording(name: str, section: Section, read: set[str], **replaced: Any) -> Section:
    """A copy that adds to `read` the dotted name of each setting that is looked up."""
    values = dict(section) | replaced

    def record(self: Section, attribute: str) -> Any:
        # pydantic takes `__dict__` to dump or copy a whole section.
        read.update(f"{name}.{key}" for key in values if attribute in (key, "__dict__"))
        return object.__getattribute__(self, attribute)

    recording_type: Any = type(type(section).__name__, (type(section),), {"__getattribute__": record})
    return recording_type.model_construct(**values)


def networks_that_read(config: Config, shapes: Shapes, given: Collection[str]) -> Networks:
    """Build the networks, and refuse each of their settings that was `given` and that they did not look at."""
    read: set[str] = set()
    of_families = SECTIONS.entries().keys() - TASKS.entries().keys()
    watched = {name: _recording(name, section, read) for name, section in config if name in of_families}
    watched["model"] = _recording("model", config.model, read, options=_WatchedOptions(config.model.options, read))
    task = task_for(config.model_copy(update=watched))
    read.clear()
    networks = (sketch_networks if task.family.is_built_in else build_networks)(task, shapes)
    was_dumped = all(f"model.{key}" in read for key in type(config.model).model_fields)
    reads_every_option = OPTIONS in read or was_dumped or not task.is_built_in  # A user's recipe may read them later.
    usual, values = defaults(), config.flat()
    for key in given:
        is_asked_for = values[key] != usual.get(key) and key not in ALWAYS_ALLOWED
        is_read = key in read or (key.startswith(OPTIONS) and reads_every_option)
        if key.partition(".")[0] in watched and is_asked_for and not is_read:
            options = sorted(name for name in read if name.startswith(OPTIONS))
            hint = f". It reads {', '.join(options)}" if options and key.startswith(OPTIONS) else ""
            raise UserError(f"the model {task.family.name} does not read {key}, so it would change nothing{hint}")
    return networks


def settings_read(
    config: Config, dataset: Dataset, shapes: Shapes, batches: Batches, engine_config: EngineConfig, group: Group
) -> set[str]:
    """By a user's task, in a trial step on networks of its own."""
    read: set[str] = set()
    usual = task_for(config)
    recording = config.model_copy(update={name: _recording(name, section, read) for name, section in config})
    read.clear()
    task = type(usual)(recording, usual.family)
    _ = task.condition, task.labels_needed_by, task.batches(dataset, lambda arrays, seed: batches)
    eager = replace(engine_config, compile=False, cuda_graph=False)
    build_engine(config, recipe_of(task, dataset, shapes, batches, eager, group), eager, group).step()
    return read


def check_settings_read(config: Config, read: set[str], given: Collection[str], note: Callable[[str], None]) -> None:
    """Refuse those that the user has `given` in vain, and name the preset's."""
    values, task = config.flat(), task_for(config).name
    prefixes = *LEFT_TO_TASK, *(f"{name}." for name in TASKS.entries())
    used = {*read, *READ_ELSEWHERE}
    unread = [key for key in values if key.startswith(prefixes) and ".".join(key.split(".")[:2]) not in used]
    ignored = [key for key in unread if (values[key] or not key.startswith(ZERO_IS_OFF))]
    if refused := [key for key in ignored if key in given and key not in SIZES]:
        raise UserError(
            f"the task {task} does not use {', '.join(refused)}. Leave {'them' if refused[1:] else 'it'} out, "
            "or have the task read context.config"
        )
    if unused := [key for key in ignored if values[key] != defaults().get(key)]:
        note(f"task    {task} does not use {', '.join(unused)}")
