"""Starting a new run from another's weights."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastmcl.config import Config
from fastmcl.config.load import toml_value
from fastmcl.config.local_paths import WITHHELD, without_local_paths
from fastmcl.data.dataset import Shapes
from fastmcl.engine.state import TrainingState
from fastmcl.errors import UserError
from fastmcl.loss.modules import MCLHead
from fastmcl.loss.pretrained import SPLIT_NOISE, perturbed_copies
from fastmcl.models.registry import Inheriting, Weights
from fastmcl.runs.checkpoint import Checkpoint, misfit
from fastmcl.runs.nvidia import SHAPE_KEYS, is_nvidia_snapshot
from fastmcl.tasks.task import task_for
from fastmcl.training.preflight import sketch_networks


def _split(trained: Weights, head: MCLHead) -> dict[str, Tensor]:
    """One trained output as several heads, whose mean it is."""
    weights = {**trained, "log_share": head.log_share}
    for key, tensor in trained.items():
        if tensor.ndim == 2:
            weights[key] = perturbed_copies(tensor, head.heads, SPLIT_NOISE)
        elif key == "bias":
            weights[key] = tensor.expand(head.heads)
    return weights


def _listed(config: Config, keys: Iterable[str]) -> str:
    settings = config.flat()
    return ", ".join(f"{key} = {toml_value(settings[key])}" for key in keys)


def describe_source(path: str, source: Checkpoint) -> str:
    if is_nvidia_snapshot(Path(path)):
        stated = [key for key in SHAPE_KEYS if source.config.flat()[key] not in ([], "auto")]
        return f"starting from the weights of {path}, which has {_listed(source.config, stated)}"
    return f"starting from the weights of {path} at step {source.step}"


def _with_zero_biases(trained: Weights, own: Weights) -> Weights:
    """A layer that was trained without a bias is the same layer with one of zero."""
    lacking = (key for key in own if key.endswith(".bias") and f"{key.removesuffix('bias')}weight" in trained)
    return {key: torch.zeros(own[key].shape) for key in lacking} | dict(trained)


class _Transfer:
    def __init__(self, config: Config, source: Checkpoint) -> None:
        self._config, self._source = config, source

    def weights_for(
        self, name: str, network: nn.Module, note: Callable[[str], None], averaged: bool = False
    ) -> Weights:
        """The generator must fit. Another network that does not, such as a head with another M, starts fresh."""
        live, average = (self._source.weights(f"{part}.{name}.") for part in ("network", "average"))
        saved = (average or live) if averaged else (live or average)  # A snapshot has only the average.
        trained = _with_zero_biases(saved, network.state_dict())
        difference = misfit(trained, network.state_dict()) or self._other_meaning(name)
        if isinstance(network, Inheriting) and self._source.config.model.kind == self._config.model.kind:
            weights = self._inherited(name, network, trained, note) if trained else {}
            self._check_frozen_are_trained(name, network, weights)
        elif isinstance(network, MCLHead) and network.heads > 1 and len(trained.get("log_share", ())) == 1:
            weights = self._split_if_it_fits(name, network, trained, note)
        else:
            weights = {} if difference else trained
        if difference and not weights:
            if name == "generator":
                raise UserError(f"--init-from: the generator does not fit: {difference}{self._other_settings()}")
            note(f"the {name} starts fresh: {difference if trained else 'the source has none'}")
        return weights

    def _other_meaning(self, name: str) -> str | None:
        """Why a generator's weights would mean something else here, even though every shape matches."""
        theirs, ours = self._source.shapes.sample, self._config.data.image_shape
        if name != "generator" or self._source.shapes.are_points:
            return None
        if theirs != ours and math.prod(theirs) == math.prod(ours):  # Only a dense layer's size follows the image's.
            return f"its images are {list(theirs)} there and {list(ours)} here, which would scramble its dense layers"
        encoders = [without_local_paths(each.flat())["text.encoder"] for each in (self._source.config, self._config)]
        if self._source.shapes.embedding and encoders[0] != encoders[1] and WITHHELD not in encoders:
            return f"its captions are embedded by {encoders[0]} there and by {encoders[1]} here (text.encoder)"
        return None

    def _inherited(self, name: str, network: Inheriting, trained: Weights, note: Callable[[str], None]) -> Weights:
        found = network.inherit(trained, self._source.shapes.sample)
        if not found.is_enough:
            return {}
        if found.fresh or found.left_out:
            parts = [f"the {name} takes {len(found.taken)} of its {len(found.taken) + len(found.fresh)} layers"]
            for what, layers in (("fresh", found.fresh), ("left out", found.left_out)):
                if layers:
                    parts.append(f"{what}: {', '.join(layers)}")
            note("; ".join(parts))
        if (channels := self._source.shapes.sample[0]) != self._config.data.channels:
            note(f"the {name} is converted from {channels} channels to {self._config.data.channels}")
        return found.weights

    def _split_if_it_fits(self, name: str, head: MCLHead, trained: Weights, note: Callable[[str], None]) -> Weights:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._config.train.seed)
            weights = _split(trained, head)
        if misfit(weights, head.state_dict()):
            return {}
        note(f"the {name}'s one output becomes {head.heads} heads")
        return weights

    @staticmethod
    def _check_frozen_are_trained(name: str, network: Any, weights: Weights) -> None:
        for key, parameter in network.named_parameters():
            if not parameter.requires_grad and key not in weights:
                raise UserError(
                    f"--init-from has nothing that fits the {name}'s {key}, which is frozen and would stay random. "
                    "Freeze fewer layers, or start from a checkpoint of the same size"
                )

    def _other_settings(self) -> str:
        theirs, ours = self._source.config.flat(), self._config.flat()
        shaping = "data.size", "data.channels", "model.", f"{self._config.model.kind}."
        keys = (
            ["model.kind"]
            if theirs["model.kind"] != ours["model.kind"]
            else [key for key in ours if key.startswith(shaping) and key != "model.heads"]
        )
        differing = [key for key in keys if theirs.get(key, ours[key]) != ours[key]]
        return f". The source has {_listed(self._source.config, differing)}" if differing else ""


def _with_weights(networks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The others hold the augmentation's probability and the mean path length, which belong to the old data."""
    return {name: network for name, network in networks.items() if list(network.parameters())}


def check_generator_fits(config: Config, shapes: Shapes, source: Checkpoint) -> None:
    """Raise what `take_weights` would."""
    for name, network in _with_weights(sketch_networks(task_for(config), shapes)).items():
        _Transfer(config, source).weights_for(name, network, lambda text: None)


def take_weights(config: Config, state: TrainingState, source: Checkpoint, note: Callable[[str], None]) -> None:
    transfer = _Transfer(config, source)
    for name, network in _with_weights(state.networks).items():
        network.load_state_dict(transfer.weights_for(name, network, note), strict=False)
        if name in state.averages:
            averaged = transfer.weights_for(name, network, lambda text: None, averaged=True)
            state.averages[name].load_state_dict(averaged, strict=False)
