"""Which settings a user's task takes up. It shows that by reading them, in a trial step on networks of its own."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from fastmcl.config import Config
from fastmcl.config.values import Section
from fastmcl.config_files import DEFAULTS
from fastmcl.data.batches import Batches
from fastmcl.data.load import Samples
from fastmcl.data.shapes import Shapes
from fastmcl.engine.tuning import Tuning
from fastmcl.errors import UserError
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import Group, build_engine, recipe_of

SIZES = ("model.heads", "train.latent_batch")
"""A task that has no heads, or makes a fake for each real sample, rightly has no use for these."""
ZERO_IS_OFF = ("penalty.", "augment.", "train.ema", "train.wrong_labels", "model.conditional", "model.spectral_norm")
OTHERS = ("loss.", "schedule.", "optimizer.", "generator.", "discriminator.", "gman.", "translation.", "text.")
LEFT_TO_TASK = tuple(
    key
    for key in DEFAULTS
    if key.startswith(SIZES + ZERO_IS_OFF + OTHERS) and key not in ("loss.backend", "text.encoder")
)
"""The settings that do nothing unless the task acts on them."""


def recording_section(name: str, section: Section, read: set[str], **replaced: Any) -> Section:
    """A copy that adds to `read` the dotted name of each setting that is looked up."""
    values = dict(section) | replaced

    def record(self: Section, attribute: str) -> Any:
        # pydantic takes `__dict__` to dump or copy a whole section.
        read.update(f"{name}.{key}" for key in values if attribute in (key, "__dict__"))
        return object.__getattribute__(self, attribute)

    recording_type: Any = type(type(section).__name__, (type(section),), {"__getattribute__": record})
    return recording_type.model_construct(**values)


def settings_read(
    config: Config, samples: Samples, shapes: Shapes, batches: Batches, tuning: Tuning, group: Group
) -> set[str]:
    read: set[str] = set()
    usual = task_for(config)
    recording = config.model_copy(update={name: recording_section(name, section, read) for name, section in config})
    read.clear()
    task = type(usual)(recording, usual.family)
    _ = task.condition, task.labels_needed_by, task.batches(samples, lambda arrays, seed: batches)
    eager = replace(tuning, compile=False, cuda_graph=False)
    build_engine(config, recipe_of(task, samples, shapes, batches, eager, group), eager, group).step()
    return read


def check_settings_read(config: Config, read: set[str], given: Collection[str], note: Callable[[str], None]) -> None:
    """Refuse those that the user has `given` in vain, and name the preset's."""
    values, task = config.flat(), task_for(config).name
    ignored = [key for key in LEFT_TO_TASK if key not in read and (values[key] or not key.startswith(ZERO_IS_OFF))]
    if refused := [key for key in ignored if key in given and key not in SIZES]:
        raise UserError(
            f"the task {task} does not use {', '.join(refused)}. Leave {'them' if refused[1:] else 'it'} out, "
            "or have the task read context.config"
        )
    if unused := [key for key in ignored if values[key] != DEFAULTS[key]]:
        note(f"task    {task} does not use {', '.join(unused)}")
