"""Everything that training changes, by name: networks, their averages, optimisers and loss scalers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastmcl.eager_optimizers import EagerAdam
from fastmcl.engine.compiler import compiled
from fastmcl.engine.config import DTYPES, EngineConfig
from fastmcl.engine.optimizer import clip_and_schedule, parameter_group
from fastmcl.engine.recipe import Adam, Phase, Recipe
from fastmcl.engine.triton_adam import FlatWeights, TritonAdam
from fastmcl.errors import UserError
from fastmcl.layers.spectral_norm import renormalise


def _new_moments(parameter: Tensor, config: EngineConfig) -> dict[str, Tensor]:
    """Made now and only ever copied into: load_state_dict would replace their layout and the optimiser's switches."""
    return {
        "step": torch.zeros((), device=config.device if config.fused_adam or config.cuda_graph else "cpu"),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


class TrainingState:
    def __init__(self, recipe: Recipe, config: EngineConfig) -> None:
        self.networks, self._config = recipe.networks, config
        for network in self.networks.values():
            network.to(config.device)
            for parameter in network.parameters():
                if parameter.ndim == 4 and config.channels_last:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        self.averages = {name: copy.deepcopy(self.networks[name]).requires_grad_(False) for name in recipe.averaged}
        self.trained = {
            name: {key: parameter for key, parameter in network.named_parameters() if parameter.requires_grad}
            for name, network in self.networks.items()
        }
        """Each network's parameters, less those that came frozen."""

        self.flat = None
        self._averaged_by_adam: list[str] = []
        if config.triton_adam:
            # An average moves at every step, so Adam can take it on only if the network does too.
            always = {name for phase in recipe.phases if phase.period == 1 for name in phase.updates}
            self._averaged_by_adam = [name for name in self.averages if name in always]
            copy_dtype = DTYPES[config.precision] if config.weight_copies and config.precision != "fp32" else None
            optimised = {name: self.networks[name] for name in recipe.optimizers}
            self.flat = FlatWeights(
                optimised, {name: self.averages[name] for name in self._averaged_by_adam}, copy_dtype
            )
        self._moments = {
            name: {
                key: _new_moments(parameter, config) if self.flat is None else self.flat.moments(parameter)
                for key, parameter in self.trained[name].items()
            }
            for name in recipe.optimizers
        }
        self.optimizers = {phase.name: self._optimizer(recipe, phase.updates) for phase in recipe.phases}
        scaled = config.precision == "fp16"
        self.scalers = {phase.name: torch.amp.GradScaler(config.device.type, enabled=scaled) for phase in recipe.phases}

    def _parameter_groups(self, recipe: Recipe, names: tuple[str, ...]) -> list[dict[str, Any]]:
        """Networks with the same settings share a group, and so a launch."""
        by_settings: dict[Adam, list[str]] = {}
        for name in names:
            by_settings.setdefault(recipe.optimizers[name], []).append(name)
        groups = []
        for adam, alike in by_settings.items():
            owners = [name for name in alike for _ in self.trained[name]]
            parameters = [parameter for name in alike for parameter in self.trained[name].values()]
            decays = {recipe.averaged[name] for name in alike if name in self._averaged_by_adam} or {0.0}
            if len(decays) > 1:
                raise UserError(f"engine.triton_adam needs one decay for the averages of {' and '.join(alike)}")
            if adam.schedule is not None:
                adam = adam._replace(schedule=compiled(adam.schedule, self._config))
            group = parameter_group(parameters, adam, self._config.device)
            average = {"average_decay": decays.pop(), "average_ramp": recipe.average_ramp}
            groups.append(group | average | {"networks": owners})
        return groups

    def _optimizer(self, recipe: Recipe, names: tuple[str, ...]) -> torch.optim.Optimizer:
        """One for all that a phase trains, so that an fp16 overflow skips the whole phase."""
        groups, config = self._parameter_groups(recipe, names), self._config
        if self.flat is not None:
            return TritonAdam(groups, self.flat)
        optimizer = EagerAdam(groups, fused=config.fused_adam or None, capturable=config.cuda_graph)
        for name in names:  # Phases that train the same network share its moments.
            optimizer.state.update(zip(self.trained[name].values(), self._moments[name].values(), strict=True))
        return optimizer

    def update(self, phase: Phase, step: Tensor, later: tuple[Phase, ...]) -> None:
        """Apply the phase's gradients and drop them. `later` holds the phases that are still to run in this step."""
        optimizer, scaler = self.optimizers[phase.name], self.scalers[phase.name]
        clip_and_schedule(optimizer, scaler, step)
        if self.flat is None:
            scaler.step(optimizer)
        else:
            averaged = [name for name in self._averaged_by_adam if not any(name in other.updates for other in later)]
            scaler.step(optimizer, step, averaged)
        scaler.update()
        optimizer.zero_grad()

    def _live_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for prefix, modules in (("network", self.networks), ("average", self.averages)):
            for name, module in modules.items():
                tensors |= module.state_dict(prefix=f"{prefix}.{name}.")
        for name, moments in self._moments.items():
            for key, parts in moments.items():
                tensors |= {f"adam.{name}.{key}.{part}": value for part, value in parts.items()}
        return tensors

    def snapshot(self) -> dict[str, Tensor]:
        """A contiguous copy on the CPU."""
        for average in self.averages.values():
            renormalise(average)
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self._live_tensors().items()
        }
        for name, tensor in tensors.items():
            if name.startswith("adam.") and name.endswith(".step"):
                tensors[name] = tensor.flatten()[0].clone()  # The Triton Adam holds it once for each block.
        for name, scaler in self.scalers.items():
            if saved := scaler.state_dict():
                tensors[f"scaler.{name}"] = torch.tensor(
                    [saved["scale"], saved["_growth_tracker"]], dtype=torch.float64
                )
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy in place, so that layouts and the addresses in a CUDA graph stay as they are."""
        for name, tensor in self._live_tensors().items():
            tensor.copy_(tensors[name])
        if self.flat is not None:
            self.flat.refresh_copies()
        for name, scaler in self.scalers.items():
            if scaler.is_enabled() and f"scaler.{name}" in tensors:  # A run may move to fp16 when it resumes.
                scale, growth = tensors[f"scaler.{name}"].tolist()
                scaler.load_state_dict({**scaler.state_dict(), "scale": scale, "_growth_tracker": int(growth)})

    def averaged_pairs(self, name: str) -> tuple[list[Tensor], list[Tensor]]:
        """The average's tensors and the network's, BatchNorm statistics among them, less those that Adam averages."""
        done = set(self.trained[name].values()) if name in self._averaged_by_adam else set()
        averages, pairs = self.averages[name].state_dict(), {}
        for key, tensor in self.networks[name].state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and tensor not in done:
                pairs[id(tensor)] = averages[key], tensor.detach()  # A tied weight has several keys.
        return [average for average, _ in pairs.values()], [live for _, live in pairs.values()]
