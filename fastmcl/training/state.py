"""Everything that training changes, by name: networks, their averages, optimisers and loss scalers."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastmcl.training.recipe import Adam, Recipe
from fastmcl.training.tuning import Tuning


def _optimizer(network: nn.Module, adam: Adam, tuning: Tuning) -> torch.optim.Adam:
    optimizer = torch.optim.Adam(
        network.parameters(), adam.lr, adam.betas, fused=tuning.fused_adam or None, capturable=tuning.cuda_graph
    )
    # Made now and only ever copied into: load_state_dict would replace the moments' layout and the switches above.
    counter_device = tuning.device if tuning.fused_adam or tuning.cuda_graph else "cpu"
    for parameter in network.parameters():
        optimizer.state[parameter] = {
            "step": torch.zeros((), device=counter_device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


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
        self.optimizers = {name: _optimizer(self.networks[name], a, tuning) for name, a in recipe.optimizers.items()}
        scaled = tuning.precision == "fp16"
        self.scalers = {phase.name: torch.amp.GradScaler(tuning.device.type, enabled=scaled) for phase in recipe.phases}

    def _live_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for prefix, modules in (("network", self.networks), ("average", self.averages)):
            for name, module in modules.items():
                tensors |= module.state_dict(prefix=f"{prefix}.{name}.")
        for name, optimizer in self.optimizers.items():
            for key, parameter in self.networks[name].named_parameters():
                tensors |= {f"adam.{name}.{key}.{part}": value for part, value in optimizer.state[parameter].items()}
        return tensors

    def snapshot(self) -> dict[str, Tensor]:
        """A contiguous copy on the CPU."""
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self._live_tensors().items()
        }
        for name, scaler in self.scalers.items():
            if saved := scaler.state_dict():
                tensors[f"scaler.{name}"] = torch.tensor([saved["scale"], saved["_growth_tracker"]], dtype=torch.float64)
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
