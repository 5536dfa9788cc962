"""Matching a trained run's classes to a new run's by their names."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fastmcl.config.load import with_settings
from fastmcl.errors import UserError
from fastmcl.models.class_weights import ClassChange, Layout, Moves
from fastmcl.models.registry import Weights
from fastmcl.runs.checkpoint import Checkpoint, misfit
from fastmcl.tasks.networks import build_networks, noise_size
from fastmcl.tasks.task import task_for

Names = tuple[str, ...]
TRIED_NUMBERS = 2**18
"""A layout is tried on as many classes as have samples of this size in all."""
MOST_LISTED = 5


def _moves(old: Names, new: Names) -> dict[int, int]:
    positions = {name: position for position, name in enumerate(old)}
    return {position: positions[name] for position, name in enumerate(new) if name in positions}


def _describe(old: Names, new: Names) -> str:
    groups = {"kept": set(new) & set(old), "fresh": set(new) - set(old), "left out": set(old) - set(new)}
    return "classes are matched by name; " + "; ".join(
        f"{what}: {', '.join(sorted(names)) if len(names) <= MOST_LISTED else f'{len(names):,} classes'}"
        for what, names in groups.items()
        if names
    )


def _output(shape: tuple[int, ...], network: nn.Module, classes: Tensor) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return network(torch.randn(len(classes), *shape), classes)


def _layout(source: Checkpoint, name: str, change: ClassChange, trained: Weights, moves: Moves) -> Layout:
    sample = source.shapes.sample
    input_shapes = {"generator": (noise_size(task_for(source.config), source.shapes),), "discriminator": sample}
    if name in input_shapes:
        # Those that move show most. If none stays, a pretended move still tells the shared weights from the classes'.
        pairs = sorted(moves.items(), key=lambda pair: pair[0] == pair[1]) or [(0, change.old_count - 1)]
        tried = dict(pairs[: max(2, TRIED_NUMBERS // math.prod(sample))])
        layout = change.layout_that_keeps(trained, tried, partial(_output, input_shapes[name]))
    else:  # There is no telling how to call it, so it must not depend on the classes.
        layouts = list(change.layouts())
        layout = {} if layouts and not any(layouts) else None
    if layout is None:
        raise UserError(
            f"--init-from: the classes differ from the source's, and fastmcl cannot tell which of the {name}'s weights "
            "belong to each. Keep the source's classes, or give the network each class through an nn.Embedding"
        )
    return layout


def _with_classes(source: Checkpoint, names: Names) -> Checkpoint:
    old, tensors = source.shapes.classes, dict(source.tensors)
    task, moves = task_for(source.config), _moves(old, names)
    builds = [build_networks(task, replace(source.shapes, classes=classes)) for classes in (old, names, old + names)]
    for name in builds[0]:
        saved = {part: weights for part in ("network", "average") if (weights := source.weights(f"{part}.{name}."))}
        first = next(iter(saved.values()), {})
        if misfit(first, builds[0][name].state_dict()):
            continue  # It is not in the source, or its code has changed since. `take_weights` says so.
        change = ClassChange(builds[0][name], builds[1][name], builds[2][name], len(old), len(names))
        layout = _layout(source, name, change, first, moves)
        fresh = change.fresh(first, layout, moves)
        for part, trained in saved.items():
            tensors |= {f"{part}.{name}.{key}": t for key, t in change.moved(trained, fresh, layout, moves).items()}
    return replace(source, shapes=replace(source.shapes, classes=names), tensors=tensors)


def _with_heads(source: Checkpoint, heads: int, moves: Moves) -> Checkpoint:
    """Each class that stays takes its head with it."""
    config = with_settings(source.config, {"model.heads": heads})
    fresh, tensors = build_networks(task_for(config), source.shapes)["head"].state_dict(), dict(source.tensors)
    for key, trained in source.weights("network.head.").items():
        if not key.endswith(("log_share", "._v")):  # The others have a row for each head.
            fresh[key][list(moves)] = trained[list(moves.values())]
        tensors[f"network.head.{key}"] = fresh[key]
    return replace(source, config=config, tensors=tensors)


def matched_by_name(source: Checkpoint, run: Checkpoint, note: Callable[[str], None]) -> Checkpoint:
    """The source as if it had been trained with the classes of `run`, whose tensors are not read."""
    old, new = source.shapes.classes or tuple(source.head_classes), run.shapes.classes or tuple(run.head_classes)
    by_label = source.config.train.assign_by_label and run.config.train.assign_by_label and not source.is_snapshot()
    conditional = source.shapes.classes and run.shapes.classes
    if old and old != new and (conditional or by_label):
        note(_describe(old, new))
    if conditional and old != new:
        source = _with_classes(source, new)
    if by_label and not old:
        note("the source does not record its heads' classes, so they are taken in order")
    elif by_label and (old != new or source.config.model.heads != run.config.model.heads):
        source = _with_heads(source, run.config.model.heads, _moves(old, new))
    return source
