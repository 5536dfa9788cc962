"""The state that a run starts from: a checkpoint's, another run's weights, or its own new ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastmcl.config import Config
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.data.old_runs import is_same_data
from fastmcl.device import hardware_name, is_cpu
from fastmcl.engine.config import EngineConfig
from fastmcl.engine.engine import Engine
from fastmcl.errors import UserError
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.real_data import fingerprint
from fastmcl.tasks.task import Task
from fastmcl.training.callbacks import Callbacks
from fastmcl.training.class_transfer import matched_by_name
from fastmcl.training.plan import Plan
from fastmcl.training.resume import describe_changes, restore
from fastmcl.training.transfer import describe_source, take_weights


def _made_on(config: Config, engine_config: EngineConfig, ranks: int) -> dict[str, Any]:
    return {
        "device": hardware_name(engine_config.device),
        "ranks": ranks,
        "passes": config.train.accumulate,
        "threads": torch.get_num_threads() if is_cpu(engine_config.device) else None,
        "engine": engine_config.describe(),
        "torch": str(torch.__version__),
    }


def _resume(engine: Engine, saved: Checkpoint, now: Checkpoint, dataset: Dataset, callbacks: Callbacks) -> None:
    if not is_same_data(saved.data, now.data, dataset):
        raise UserError(
            f"the data differs from the run's: {saved.data} in the checkpoint, {now.data} now. "
            "Use --init-from to start a new run on it"
        )
    for setting, digest in saved.pretrained.items():
        if now.pretrained.get(setting) != digest:
            raise UserError(f"{setting} has other weights than the run was trained with. Give a copy of those")
    restore(engine, saved, now.config)
    callbacks.note(f"resuming from step {saved.step}")
    others = [f"{k} {saved.made_on.get(k)} → {v}" for k, v in now.made_on.items() if saved.made_on.get(k) != v]
    if not is_cpu(engine.config.device) and not engine.config.deterministic:
        others.append("engine.deterministic is off")
    if others:
        callbacks.warn(f"this resume is not bit-exact: {'; '.join(others)}")


def load_first_state(
    plan: Plan, task: Task, engine: Engine, dataset: Dataset, shapes: Shapes, ranks: int, callbacks: Callbacks
) -> Callable[[int], Checkpoint]:
    """Return what makes a checkpoint of the engine's state, given its step."""
    config = plan.config
    blank = Checkpoint(
        plan.step, config, shapes, fingerprint(config, dataset), _made_on(config, engine.config, ranks), {}
    )
    blank.pretrained = task.pretrained
    if shapes.classes and (labels := dataset.labels if dataset.conditions is None else dataset.conditions) is not None:
        blank.class_counts = np.bincount(labels, minlength=len(shapes.classes)).tolist()
    if config.train.assign_by_label:
        blank.head_classes = list(dataset.class_names())
    if plan.checkpoint is not None:
        blank.started_by = plan.checkpoint.started_by
        _resume(engine, plan.checkpoint, blank, dataset, callbacks)
        for line in describe_changes(plan.changes, plan.step):
            callbacks.note(line)
    elif plan.source is not None:
        callbacks.note(describe_source(config.train.init_from, plan.source))
        take_weights(config, engine.state, matched_by_name(plan.source, blank, callbacks.note), callbacks.note)

    def checkpoint_at(step: int) -> Checkpoint:
        changes = [change for change in plan.changes if change.step < step]
        return replace(blank, step=step, tensors=engine.state.snapshot(), changes=changes)

    return checkpoint_at
