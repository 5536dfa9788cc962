"""Adam, the moving average and the 16-bit weights in one launch. `torch.optim.Adam` is its plain reference."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastmcl.device import as_current
from fastmcl.errors import UserError

AUTOCAST_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


class _SixteenBit(torch.autograd.Function):
    """A cast whose result is already at hand."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad


def _axes_in_memory(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


class FlatWeights:
    """Moves the networks' parameters and their averages into the kernel's flat buffers, as views of them."""

    def __init__(
        self, networks: Mapping[str, nn.Module], averages: Mapping[str, nn.Module], copy_dtype: torch.dtype | None
    ) -> None:
        """With a `copy_dtype`, each weight that autocast would cast to it is kept in that type as well."""
        from fastmcl_kernels import adam
        from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS

        self._block = LAUNCH_SETTINGS["adam"]["block"]
        layers = (layer for network in networks.values() for layer in network.modules())
        cast: list[Any] = [layer for layer in layers if copy_dtype and type(layer) in AUTOCAST_LAYERS]
        self._copied = [layer for layer in cast if isinstance(layer.weight, nn.Parameter) and _is_trained(layer.weight)]
        copied = {layer.weight for layer in self._copied}

        self.slots: dict[Tensor, adam.Slot] = {}
        blocks = averaged_blocks = 0
        for name in sorted(networks, key=lambda name: name not in averages):  # So that `averages` can be short.
            for parameter in filter(_is_trained, networks[name].parameters()):
                self.slots[parameter] = adam.Slot(blocks, parameter.numel(), name in averages, parameter in copied)
                blocks += -(-parameter.numel() // self._block)
            averaged_blocks = blocks if name in averages else averaged_blocks

        def zeros(count: int, dtype: torch.dtype | None = torch.float32) -> Tensor:
            return torch.zeros(count, dtype=dtype, device=next(iter(self.slots)).device)

        size = blocks * self._block
        self.buffers = adam.FlatState(
            weights=zeros(size),
            exp_avg=zeros(size),
            exp_avg_sq=zeros(size),
            steps=zeros(blocks),
            averages=zeros(averaged_blocks * self._block) if averaged_blocks else None,
            copies=zeros(size, copy_dtype) if copied else None,
        )
        for weight in self.slots:
            weight.data = self._view(self.buffers.weights, weight).copy_(weight.data)
        for name, average in averages.items():
            for parameter, mean in zip(networks[name].parameters(), average.parameters(), strict=True):
                if _is_trained(parameter):
                    mean.data = self._view(self.buffers.averages, parameter).copy_(mean.data)
        self._copies = [self._view(self.buffers.copies, layer.weight) for layer in self._copied]
        self.refresh_copies()

    def _view(self, buffer: Any, parameter: Tensor) -> Tensor:
        return buffer.as_strided(parameter.shape, parameter.stride(), self.slots[parameter].first_block * self._block)

    def moments(self, parameter: Tensor) -> dict[str, Tensor]:
        """As `torch.optim.Adam` names them. The step is there once for each block."""
        slot = self.slots[parameter]
        return {
            "step": self.buffers.steps.narrow(0, slot.first_block, -(-slot.size // self._block)),
            "exp_avg": self._view(self.buffers.exp_avg, parameter),
            "exp_avg_sq": self._view(self.buffers.exp_avg_sq, parameter),
        }

    def check_in_place(self, parameter: Tensor) -> None:
        """The kernel trusts that a weight is still its view of the buffer, and that its gradient is laid out alike."""
        weights, gradient = self.buffers.weights, parameter.grad
        address = weights.data_ptr() + self.slots[parameter].first_block * self._block * weights.itemsize
        if parameter.data_ptr() != address or (
            gradient is not None and _axes_in_memory(gradient) != _axes_in_memory(parameter)
        ):
            raise UserError(
                "a network has replaced the memory of a parameter or of its gradient, as an RNN's flatten_parameters "
                "does; set engine.triton_adam = false"
            )

    def refresh_copies(self) -> None:
        """Call this after anything but the optimiser has changed a weight."""
        if self.buffers.copies is not None:
            self.buffers.copies.copy_(self.buffers.weights)

    def keep_gradients_narrow(self) -> None:
        """Leave the copied weights' gradients in 16 bits, as the layers make them. Nothing may add to them then."""
        for layer in self._copied:
            layer.weight.grad_dtype = None

    @contextmanager
    def copies_in_use(self) -> Iterator[None]:
        """The layers read their 16-bit copies, and the gradients go to the fp32 weights."""
        weights = [layer.weight for layer in self._copied]
        for layer, weight, copy in zip(self._copied, weights, self._copies, strict=True):
            layer._parameters["weight"] = _SixteenBit.apply(weight, copy)
        try:
            yield
        finally:
            for layer, weight in zip(self._copied, weights, strict=True):
                layer._parameters["weight"] = weight


class TritonAdam(torch.optim.Optimizer):
    """A launch for each parameter group. A group's `networks` names the network of each of its parameters."""

    _step_supports_amp_scaling = True  # GradScaler then leaves `grad_scale` and `found_inf` to the step.

    def __init__(self, groups: list[dict[str, Any]], flat: FlatWeights) -> None:
        super().__init__(groups, {"eps": 1e-8, "weight_decay": 0.0, "average_decay": 0.0, "average_ramp": 1.0})
        self._flat = flat

    def step(self, train_step: Tensor, averaged: Collection[str]) -> None:  # type: ignore[override]
        """`averaged` names the networks whose moving average follows this update."""
        from fastmcl_kernels import adam

        for group in self.param_groups:
            parameters = group["params"]
            for parameter in parameters:
                self._flat.check_in_place(parameter)
            lr, lr_tensor = (1.0, group["lr"]) if isinstance(group["lr"], Tensor) else (group["lr"], None)
            pairs = zip(parameters, group["networks"], strict=True)
            with as_current(train_step.device):
                adam.launch_adam(
                    self._flat.buffers,
                    [self._flat.slots[p]._replace(averaged=name in averaged) for p, name in pairs],
                    [p.grad for p in parameters],
                    adam.Hyperparameters.of(lr, group["betas"], group["eps"], group["weight_decay"]),
                    train_step=train_step,
                    average_decay=group["average_decay"],
                    average_ramp=group["average_ramp"],
                    lr_scale=lr_tensor,
                    grad_scale=getattr(self, "grad_scale", None),
                    found_inf=getattr(self, "found_inf", None),
                )
