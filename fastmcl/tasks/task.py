"""What a task declares, and how it joins."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastmcl.config.schema import Config, CriticSettings
from fastmcl.data.batches import Batches
from fastmcl.data.builtin import is_ring
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.data.load import Loader
from fastmcl.data.report import Progress
from fastmcl.engine.recipe import Recipe
from fastmcl.errors import UserError
from fastmcl.loss.modules import MCLHead
from fastmcl.models.registry import FAMILIES, Family, ModelSpec
from fastmcl.registry import Registry
from fastmcl.tasks.conditions import Condition, as_condition
from fastmcl.tasks.pair_terms import PAIR_TERMS

Networks = dict[str, Any]
"""By the names that checkpoints use. One is "generator"."""
NewHead = Callable[[int, int], MCLHead]
"""From the feature count and M."""
BatchesOf = Callable[[list[np.ndarray], int], Batches]
"""From arrays that are drawn together, and a seed for their order."""


@dataclass(frozen=True)
class Context:
    """What a recipe is built from."""

    config: Config
    dataset: Dataset
    shapes: Shapes
    batches: Batches
    networks: Networks
    noise_size: int
    device: torch.device
    group: dist.ProcessGroup | None
    channels_last: bool
    joint_batch: bool
    dtype: torch.dtype
    """Of the networks' arithmetic."""
    new_head: NewHead
    starts_run: bool
    """Whether this rank's networks are the run's first state. Otherwise a checkpoint or another rank gives that."""
    progress: Callable[[str], Progress]

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)


class Task(Protocol):
    """A subclass gives `networks`, `recipe` and, if it has heads, `best_heads`. The rest suits an unconditional GAN."""

    config: Config
    family: Family
    notes: list[str]
    """What building the networks found that the user should know."""
    pretrained: dict[str, str]
    """The digest of each frozen network that the recipe has loaded, by the setting that names it."""
    has_pretrained_critic: bool = False
    """Whether it uses the settings `critic.*`, and so only the family's generator."""
    takes_backbone: bool = False
    """Whether it may use `critic.*` beside the family's discriminator."""
    needs_own_model: bool = False
    """Whether it can train only the models that name it as their task."""
    can_reuse_fakes: bool = False
    """Whether it honours `train.reuse_fakes`."""

    def __init__(self, config: Config, family: Family) -> None:
        self.config, self.family, self.notes, self.pretrained = config, family, [], {}

    @property
    def name(self) -> str:
        return self.family.task or self.config.train.recipe

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("fastmcl.tasks.")

    @property
    def condition(self) -> Condition | str | None:
        """What the generator takes beside its noise: a `Condition`, or "class", "text" or "image" for one of ours."""
        return None

    @property
    def heads(self) -> int | None:
        """How many heads `best_heads` chooses among, or None if samples have no expert."""
        return self.config.model.heads

    @property
    def labels_needed_by(self) -> str:
        """The setting for which training needs labels, if there is one."""
        return ""

    @property
    def unweighted_terms(self) -> set[str]:
        """The logged terms, as "phase.name", that have no weight in the loss."""
        loss, several_heads = self.config.loss, (self.heads or 1) > 1
        weights = {
            "discriminator.non_expert": several_heads and loss.alpha,
            "discriminator.balance": several_heads and loss.beta_d,
            "discriminator.load": several_heads and loss.beta_load and not self.config.train.assign_by_label,
            "discriminator.sparsity": loss.gamma,
            "discriminator.lcnn_real": loss.lcnn_real,
            "discriminator.lcnn_fake": loss.lcnn_fake,
            "generator.non_expert": several_heads and loss.alpha,
            "generator.balance": several_heads and loss.beta_g,
        }
        return {name for name, weight in weights.items() if not weight}

    def check(self) -> None:
        """Raise a UserError if the settings do not suit this task."""

    def check_pass(self, reals: int, fakes: int) -> None:
        """Raise a UserError if one rank's pass cannot have these batch sizes."""

    def real_set_setting(self, reverse: bool) -> str:
        """The setting that names the samples which the generator imitates."""
        return "data.path"

    def load(self, reader: Loader, reverse: bool, labels_for: str) -> Dataset:
        """The real samples, with the generator's conditions. `labels_for` names a setting that needs their labels."""
        return reader.points(labels_for) if self.family.points else reader.images(labels_for)

    def batches(self, dataset: Dataset, batches_of: BatchesOf) -> Batches:
        return batches_of([dataset.array], self.config.train.seed)

    def fetch(self) -> object:
        """Download what the recipe will load. One rank on each node calls it first."""
        return None

    @abstractmethod
    def networks(self, spec: ModelSpec, new_head: NewHead) -> Networks: ...

    @abstractmethod
    def recipe(self, context: Context) -> Recipe: ...

    def best_heads(self, networks: Networks, samples: Tensor, conditions: Tensor | None) -> Tensor:
        """Each sample's expert among the heads whose shares the run logs."""
        raise UserError(f"the task {type(self).__name__} must define best_heads, or set heads = None")

    def reverse(self, generator: Any) -> None:
        """Make the generator go from the target back to the data."""
        raise UserError("--reverse needs a translation run")


def check_one_fake_per_real(task: Task) -> None:
    if task.config.train.latent_batch != task.config.train.batch:
        raise UserError(
            f'{task.family.name} makes a fake for each real image: train.latent_batch must be train.batch, or "auto"'
        )


TASKS: Registry[type[Task]] = Registry("task", "fastmcl.tasks")
TaskType = TypeVar("TaskType", bound=type[Task])


def register_task(name: str) -> Callable[[TaskType], TaskType]:
    """Decorate a subclass of `Task`. `train.recipe = name` chooses it, and so does a model with `task=name`."""
    if not isinstance(name, str):
        raise UserError('register_task needs a name, as in @fastmcl.register_task("mine")')

    def register(task: TaskType) -> TaskType:
        if not (isinstance(task, type) and Task in task.__mro__):
            raise UserError(f"the task {name} must be a subclass of fastmcl.Task")
        if missing := sorted(task.__abstractmethods__):
            raise UserError(f"the task {name} must define {', '.join(missing)}")
        TASKS.add(name, task, task.__module__)
        return task

    return register


def task_for(config: Config) -> Task:
    """The config's task with its model family. Raises a UserError if the settings do not suit them."""
    family = FAMILIES.get(config.model.kind, "model.kind")
    task = TASKS.get(family.task or config.train.recipe, "train.recipe")(config, family)
    family.check(config, also=["train.recipe"] if task.has_pretrained_critic else [])
    if (
        task.is_built_in
        and not (task.has_pretrained_critic or task.takes_backbone)
        and config.critic != CriticSettings()
    ):
        raise UserError(
            f'critic.* needs train.recipe = "clusters": try the preset quick, with model.kind = {family.name}'
        )
    condition = as_condition(task.condition)
    if family.task is None and task.needs_own_model:
        raise UserError(f'train.recipe = "{config.train.recipe}" needs a model made for it; got {family.name}')
    if not family.points and is_ring(config.data):
        raise UserError('data.dataset "ring" holds points, which need model.kind = "mlp"')
    if family.points and config.augment.is_on:
        raise UserError(f"augmentation needs images, and {family.name} takes points")
    if config.data.stack_channels and (family.points or config.data.channels != 3 or condition.needs_dataset):
        raise UserError("data.stack_channels needs data.channels = 3, and a run on images without captions or a target")
    if config.penalty.code and task.is_built_in and not task.has_pretrained_critic:
        raise UserError('penalty.code needs train.recipe = "clusters"')
    if config.penalty.mode_seeking and not condition:
        raise UserError("penalty.mode_seeking needs a conditional run: classes, translation or text")
    if config.data.target and not (condition.needs_target or condition.has_pairs):
        raise UserError(f"data.target needs a translation model, such as drit or unet; got {family.name}")
    if config.data.target_key and not condition.has_pairs:
        raise UserError("data.target_key needs the preset paired")
    if not condition.has_pairs and (unpaired := [name for name in PAIR_TERMS if config.generator.terms.get(name)]):
        raise UserError(
            f"generator.terms.{unpaired[0]} compares each fake with its own target, as in the preset paired"
        )
    if config.train.assign_by_label and not task.labels_needed_by:
        raise UserError(f'train.assign_by_label needs train.recipe = "mcl" and a model for it; got {family.name}')
    if config.train.reuse_fakes is True and not task.can_reuse_fakes:
        raise UserError('train.reuse_fakes = true needs train.recipe = "mcl" and a model for it')
    if config.loss.experts > (task.heads or 1):
        raise UserError(
            f"loss.experts is {config.loss.experts}, but a discriminator has {task.heads or 1} heads (model.heads)"
        )
    task.check()
    return task
