"""Everything that training changes, by name: networks, their averages, optimisers and loss scalers."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastmcl.training.recipe import Adam, Recipe
from fastmcl.training.tuning import Tuning


def _new_moments(parameter: Tensor, tuning: Tuning) -> dict[str, Tensor]:
    """Made now and only ever copied into: load_state_dict would replace their layout and the optimiser's switches."""
    return {
        "step": torch.zeros((), device=tuning.device if tuning.fused_adam or tuning.cuda_graph else "cpu"),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def _optimizer(recipe: Recipe, names: tuple[str, ...], tuning: Tuning) -> torch.optim.Adam:
    """One for all that a phase trains, so that an fp16 overflow skips the whole phase."""
    by_settings: dict[Adam, list[nn.Parameter]] = {}
    for name in names:
        by_settings.setdefault(recipe.optimizers[name], []).extend(recipe.networks[name].parameters())
    groups = [{"params": parameters, **adam._asdict()} for adam, parameters in by_settings.items()]
    return torch.optim.Adam(groups, fused=tuning.fused_adam or None, capturable=tuning.cuda_graph)


class TrainingState:
    def __init__(self, recipe: Recipe, tuning: Tuning) -> None:
        self.networks = recipe.networks
        for network in self.networks.values():
            network.to(tuning.device)
            for layer in network.modules():
                for parameter in layer.parameters(recurse=False):
                    if parameter.ndim == 4 and tuning.channels_last:
                        parameter.data = parameter.data.to(memory_format=torch.channels_last)
        self.averages = {name: copy.deepcopy(self.networks[name]).requires_grad_(False) for name in recipe.averaged}
        self._moments = {
            name: {key: _new_moments(parameter, tuning) for key, parameter in self.networks[name].named_parameters()}
            for name in recipe.optimizers
        }
        self.optimizers = {phase.name: _optimizer(recipe, phase.updates, tuning) for phase in recipe.phases}
        for phase in recipe.phases:  # Phases that train the same network share its moments.
            for name in phase.updates:
                moments = zip(self.networks[name].parameters(), self._moments[name].values(), strict=True)
                self.optimizers[phase.name].state.update(moments)
        scaled = tuning.precision == "fp16"
        self.scalers = {phase.name: torch.amp.GradScaler(tuning.device.type, enabled=scaled) for phase in recipe.phases}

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
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self._live_tensors().items()
        }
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
        for name, scaler in self.scalers.items():
            if scaler.is_enabled() and f"scaler.{name}" in tensors:  # A run may move to fp16 when it resumes.
                scale, growth = tensors[f"scaler.{name}"].tolist()
                scaler.load_state_dict({**scaler.state_dict(), "scale": scale, "_growth_tracker": int(growth)})

    def averaged_pairs(self, name: str) -> tuple[list[Tensor], list[Tensor]]:
        """The average's floating-point tensors and the network's, BatchNorm statistics among them."""
        average, live = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.averages[name], self.networks[name])
        )
        return average, live
