"""Runs any recipe: precision, compilation, accumulation, freezing, reduction and graph capture."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastmcl.device import seed_device
from fastmcl.engine.compiler import compiled, compiling
from fastmcl.engine.config import DTYPES, EngineConfig
from fastmcl.engine.failures import explaining_capture
from fastmcl.engine.graphs import Capturer
from fastmcl.engine.optimizer import orthogonalise_gradients
from fastmcl.engine.orthogonal import orthogonalised
from fastmcl.engine.recipe import Phase, Recipe, passes, unfreeze_only
from fastmcl.engine.reduction import data_parallel
from fastmcl.engine.second_order import TracedLoss
from fastmcl.engine.state import TrainingState
from fastmcl.engine.tally import Tally
from fastmcl.errors import FastmclError, UserError
from fastmcl.layers.switched import Switched

Section = Callable[[str], AbstractContextManager[Any]]
"""Wraps each named part of a step, for a profiler."""
Due = tuple[Phase, ...]
GRAPH_WARM_UPS = 3


class Diverged(FastmclError):
    pass


def _close_step(
    step: Tensor,
    finite_steps: Tensor,
    sums: Tensor,
    averages: list[tuple[float, list[Tensor], list[Tensor]]],
    ramp: int,
) -> None:
    for decay, average, live in averages:
        # The window starts short and grows, so that the average soon forgets the random first weights.
        weight = (ramp / (step + (1 + ramp))).clamp(min=1 - decay)
        change = torch._foreach_sub(live, average)
        torch._foreach_mul_(change, weight)
        torch._foreach_add_(average, change)
    torch._foreach_add_([finite_steps, step], [sums.isfinite().long(), torch.ones_like(step)])  # One launch.


class Engine:
    def __init__(
        self,
        recipe: Recipe,
        config: EngineConfig,
        *,
        seed: int,
        accumulate: int = 1,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if recipe.shared is not None and accumulate > 1:
            raise UserError("a recipe with a shared pass needs train.accumulate = 1")
        self.recipe, self.config, self.accumulate, self.group = recipe, config, accumulate, group
        self.state = TrainingState(recipe, config)
        self.steps_done = 0
        self._step = torch.zeros((), dtype=torch.int64, device=config.device)
        self._read_at = 0
        self._tally = Tally(config.device)
        self._upstream = torch.full((), 1 / accumulate, device=config.device)
        averages = ((decay, *self.state.averaged_pairs(name)) for name, decay in recipe.averaged.items())
        self._averages = [(decay, average, live) for decay, average, live in averages if average]
        layers = (layer for network in recipe.networks.values() for layer in network.modules())
        self._switched = [layer for layer in layers if isinstance(layer, Switched)]
        if self.state.flat is not None and config.precision == "bf16" and accumulate == 1 and group is None:
            self.state.flat.keep_gradients_narrow()
        self._parameters = {name: list(trained.values()) for name, trained in self.state.trained.items()}

        rank, self._ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        self._first_seed = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:7]) + rank

        self._compiled = partial(compiled, config=config)
        self._losses = {phase.name: self._phase_loss(phase) for phase in recipe.phases}
        self._shared_forward = None if recipe.shared is None else self._compiled(recipe.shared.forward)
        self._close_step = self._compiled(_close_step)
        # Ranks that each tuned their own reductions would round differently, and their weights would drift apart.
        transform = self._compiled(orthogonalised, deterministic=True)
        self._orthogonalised = partial(transform, batched=True) if config.batch_orthogonal else transform
        self._capturer = Capturer(config.device) if config.cuda_graph else None
        self._replays: dict[Due, Callable[[], None]] = {}
        with self._warm_up_stream():
            trained = dict.fromkeys(phase.updates for phase in recipe.phases)
            self._reducers = {
                names: data_parallel([recipe.networks[name] for name in names], group)
                for names in trained
                if group is not None
            }

    def _phase_loss(self, phase: Phase) -> Callable[..., Any]:
        if not (self.config.compile and phase.compilable):
            return phase.loss
        if not phase.second_order:
            return self._compiled(phase.loss)
        return TracedLoss(phase.loss, [p for name in phase.updates for p in self._parameters[name]], self._compiled)

    def _warm_up_stream(self) -> AbstractContextManager[None]:
        return nullcontext() if self._capturer is None else self._capturer.side_stream()

    def prepare(self) -> None:
        """Compile, warm up and capture, then undo what that did to the state. Call it once, before the first step."""
        saved, start = self.state.snapshot(), self.steps_done
        kinds_of_step = self.recipe.kinds_of_step()
        # DDP settles its buckets after one step, and times itself with events, which cannot be captured, for ten.
        graphed, reduced = self._capturer is not None, self.group is not None
        repeats = 11 if graphed and reduced else 3 if reduced else GRAPH_WARM_UPS if graphed else 1
        with self._warm_up_stream(), compiling() if self.config.compile else nullcontext():
            self._stage()
            for due in kinds_of_step * repeats:
                self._run(due)
        if self._capturer is not None:
            with explaining_capture():
                self._replays = {due: self._capturer.capture(partial(self._run, due)) for due in kinds_of_step}
        self.restore(saved, start)

    def restore(self, tensors: Mapping[str, Tensor], steps_done: int) -> None:
        self.state.restore(tensors)
        self.steps_done = self._read_at = steps_done
        self._step.fill_(steps_done)
        self._tally.reset(steps_done)

    def step(self, section: Section | None = None) -> None:
        """Queue one step, without waiting for the device. With `section`, it is run part by part, not replayed."""
        self._stage()
        due = self.recipe.due(self.steps_done)
        if self._replays and section is None:
            self._replays[due]()
        else:
            self._run(due, section or nullcontext)
        self.steps_done += 1

    def _stage(self) -> None:
        # Noise is a function of the seed, the step and the rank: no state to save, and none for a callback to disturb.
        seed_device(self.config.device, self._first_seed + self.steps_done * self._ranks)
        self.recipe.batches.stage(self.steps_done)

    def _run(self, due: Due, section: Section = nullcontext) -> None:
        with section("shared pass") if self.recipe.shared else nullcontext():
            shared_output = self._shared_pass()
        for position, phase in enumerate(due, start=1):
            with section(f"{phase.name}: draw"):
                inputs = self.recipe.inputs(phase, self._step, shared_output)
            self.backpropagate(phase, inputs, section)
            with section(f"{phase.name}: Adam"):
                self.orthogonalise(phase)
                self.state.update(phase, self._step, due[position:])
        with section("moving average"), torch.no_grad():
            self._close_step(
                self._step, self._tally.finite_steps, self._tally.sums, self._averages, self.recipe.average_ramp
            )

    def _shared_pass(self) -> Tensor | list[Tensor] | None:
        if self.recipe.shared is None or self._shared_forward is None:
            return None
        drawn = self.recipe.shared.draw(self._step)
        unfreeze_only(self._parameters, (self.recipe.shared.network,))
        with self._fast_paths(first_order=True):
            return self._shared_forward(*drawn)

    def backpropagate(self, phase: Phase, inputs: list[Tensor], section: Section = nullcontext) -> None:
        """Leave the phase's gradients, averaged over the passes and the ranks, on the networks that it trains."""
        unfreeze_only(self._parameters, phase.updates)
        reducer, compute = self._reducers.get(phase.updates), self._losses[phase.name]
        if reducer is not None:
            compute = partial(reducer, compute)
        upstream = self.state.scalers[phase.name].scale(self._upstream)
        for index, part in enumerate(passes(inputs, self.accumulate), start=1):
            with reducer.no_sync() if reducer is not None and index < self.accumulate else nullcontext():
                with section(f"{phase.name}: forward"), self._fast_paths(phase.compilable and not phase.second_order):
                    if isinstance(self._losses[phase.name], TracedLoss):
                        root, loss, statistics = compute(upstream, self._step, *part)
                    else:
                        loss, statistics = compute(self._step, *part)
                        root = loss
                with section(f"{phase.name}: backward"):
                    root.backward(upstream.expand_as(root))
            self._tally.add(phase.name, {"loss": loss, **statistics})

    def orthogonalise(self, phase: Phase) -> None:
        orthogonalise_gradients(self.state.optimizers[phase.name], self.config.precision, self._orthogonalised)

    @contextmanager
    def _fast_paths(self, first_order: bool) -> Iterator[None]:
        """Autocast, and the layers' fast paths, of which a loss with a gradient inside it must do without some."""
        config = self.config
        dtype, flat = DTYPES[config.precision], self.state.flat
        switches = {
            "triton_norm": config.triton_norm and first_order,
            "triton_convolution": config.triton_convolution and first_order,
            "pad_channels": config.pad_channels,
            "sub_pixel": config.sub_pixel and first_order,
            "triton_filter": config.triton_filter,
            "batch_styles": config.batch_styles,
        }
        for layer in self._switched:
            vars(layer).update(switches)
        try:
            with (
                flat.copies_in_use() if flat is not None and first_order else nullcontext(),
                torch.autocast(config.device.type, dtype, dtype != torch.float32, cache_enabled=False),
            ):
                yield
        finally:
            for layer in self._switched:
                vars(layer).update(dict.fromkeys(switches, False))

    def take_statistics(self) -> dict[str, float | list[float]]:
        """Means since the last call, as "phase.name". Waits for the device; every rank must call it."""
        if divergence := self._tally.first_divergence(self.steps_done, self.group):
            step, phase, terms = divergence
            named = f", in its terms {', '.join(terms)}" if terms else ""
            raise Diverged(f"the loss is not finite at step {step}, first in the {phase} phase{named}")
        counts = {
            phase.name: self.accumulate
            * (math.ceil(self.steps_done / phase.period) - math.ceil(self._read_at / phase.period))
            for phase in self.recipe.phases
        }
        self._read_at = self.steps_done
        return self._tally.take_means(counts, self.group)

    def close(self) -> None:
        """Free the graphs. One that holds a collective would hang the process group's shutdown."""
        self._replays.clear()
