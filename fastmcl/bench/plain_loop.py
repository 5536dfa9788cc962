"""The baselines' training loop: a recipe's networks and losses, driven by plain PyTorch in place of the engine."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastmcl.device import fast_precision, has_triton, is_cuda
from fastmcl.engine.config import DTYPES
from fastmcl.engine.graphs import Capturer
from fastmcl.engine.optimizer import clip_and_schedule, orthogonalise_gradients, parameter_group
from fastmcl.engine.orthogonal import orthogonalised
from fastmcl.engine.recipe import Phase, Recipe, passes, unfreeze_only


@dataclass(frozen=True)
class Style:
    mixed: bool = False
    """16-bit autocast, channels-last and fused Adam."""
    compile_mode: str | None = None
    one_graph: bool = False


STYLES = {
    "eager fp32": Style(),
    "eager bf16": Style(mixed=True),
    "reduce-overhead": Style(mixed=True, compile_mode="reduce-overhead"),
    "one graph": Style(mixed=True, compile_mode="default", one_graph=True),
}


def baseline_precision(device: torch.device) -> str:
    """On a GPU, the type that fastmcl uses there."""
    return fast_precision(device) if is_cuda(device) else "bf16"


def _floats(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


class PlainLoop:
    def __init__(
        self, recipe: Recipe, style: Style, device: torch.device, accumulate: int, channels_last: bool
    ) -> None:
        self.recipe, self._style, self._device, self._accumulate = recipe, style, device, accumulate
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for network in recipe.networks.values():
            network.to(device, memory_format=layout)  # type: ignore[call-overload]
        self._parameters = {
            name: [p for p in network.parameters() if p.requires_grad] for name, network in recipe.networks.items()
        }
        self._optimizers = {
            name: torch.optim.Adam(
                [parameter_group(self._parameters[name], adam, device)],
                fused=style.mixed or None,
                capturable=style.one_graph,
            )
            for name, adam in recipe.optimizers.items()
            if self._parameters[name]
        }
        self.averages = {name: copy.deepcopy(recipe.networks[name]) for name in recipe.averaged}
        self._averaged = [
            (_floats(self.averages[name]), _floats(recipe.networks[name]), 1 - decay)
            for name, decay in recipe.averaged.items()
        ]
        self._precision = baseline_precision(device) if style.mixed else "fp32"
        scaled = self._precision == "fp16"
        self._scalers = {phase.name: torch.amp.GradScaler(device.type, enabled=scaled) for phase in recipe.phases}
        self._losses = {phase.name: self._loss(phase) for phase in recipe.phases}
        self._shared_forward = None if recipe.shared is None else self._compiled(recipe.shared.forward)
        self._orthogonalised = self._compiled(orthogonalised) if style.one_graph else orthogonalised
        self._step, self.steps_done = torch.zeros((), dtype=torch.int64, device=device), 0
        self._replays: dict[tuple[Phase, ...], Callable[[], None]] = {}

    def _loss(self, phase: Phase) -> Callable[..., Tensor]:
        def loss(*inputs: Any) -> Tensor:
            return phase.loss(*inputs)[0]

        return self._compiled(loss) if phase.compilable and not phase.second_order else loss

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        mode = self._style.compile_mode
        lacks_triton = is_cuda(self._device) and not has_triton(self._device)
        return function if not mode or lacks_triton else torch.compile(function, mode=mode, dynamic=False)

    def prepare(self) -> None:
        capturer = Capturer(self._device) if self._style.one_graph else None
        self.recipe.batches.stage(0)
        with nullcontext() if capturer is None else capturer.side_stream():
            for due in self.recipe.kinds_of_step() * (3 if self._style.compile_mode else 1):
                self._run(due)
        if capturer is not None:
            self._replays = {due: capturer.capture(partial(self._run, due)) for due in self.recipe.kinds_of_step()}

    def step(self) -> None:
        self.recipe.batches.stage(self.steps_done)
        due = self.recipe.due(self.steps_done)
        if self._replays:
            self._replays[due]()
        else:
            self._run(due)
        self.steps_done += 1

    def _begin_pass(self, trained: tuple[str, ...], outputs_are_free: bool) -> None:
        if self._style.compile_mode == "reduce-overhead" and outputs_are_free:
            torch.compiler.cudagraph_mark_step_begin()
        unfreeze_only(self._parameters, trained)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, DTYPES[self._precision], self._style.mixed, not self._style.one_graph)

    def _run(self, due: tuple[Phase, ...]) -> None:
        shared, shared_output = self.recipe.shared, None
        if shared is not None and self._shared_forward is not None:
            self._begin_pass((shared.network,), outputs_are_free=True)
            with self._autocast():
                shared_output = self._shared_forward(*shared.draw(self._step))
        for phase in due:
            scaler = self._scalers[phase.name]
            self._begin_pass(phase.updates, outputs_are_free=shared is None)
            for inputs in passes(self.recipe.inputs(phase, self._step, shared_output), self._accumulate):
                with self._autocast():
                    loss = self._losses[phase.name](self._step, *inputs)
                scaler.scale(loss if self._accumulate == 1 else loss / self._accumulate).backward()
            for name in (name for name in phase.updates if name in self._optimizers):
                orthogonalise_gradients(self._optimizers[name], self._precision, self._orthogonalised)
                clip_and_schedule(self._optimizers[name], scaler, self._step)
                scaler.step(self._optimizers[name])
                self._optimizers[name].zero_grad()
            scaler.update()
        # As in the engine the window starts short, except in a graph, which would keep the first weight for ever.
        ramp = self.recipe.average_ramp
        early_weight = 0 if self._style.one_graph else ramp / (self.steps_done + 1 + ramp)
        for average, live, weight in self._averaged:
            torch._foreach_lerp_(average, live, max(weight, early_weight))
        self._step += 1
