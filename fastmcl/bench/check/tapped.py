"""An engine on random data whose gradients can be read after a step."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from fastmcl.bench.workload import random_dataset
from fastmcl.config import Config
from fastmcl.device import is_cuda, reset_peak_memory, synchronize
from fastmcl.engine.engine import Engine
from fastmcl.engine.orthogonal import is_orthogonalised
from fastmcl.engine.recipe import Phase, Recipe
from fastmcl.training.assemble import engine_config_for, small_set_recipe

Gradients = dict[str, dict[str, Tensor]]
"""By phase, and then by parameter."""
State = dict[str, Tensor]
"""A snapshot of the engine's."""

MOST_BACKOFFS = 24
HEADROOM = 4
HOLDING_MOMENT = 1e30


class TappedEngine(Engine):
    """Copies each phase's gradients aside before Adam drops them. The copies are captured with the rest."""

    gradients: Gradients
    """As the backward pass left them, with any loss scale. A parameter that got none is absent."""
    orthogonalised: Gradients
    """What then replaced some of them."""
    taps_on_host: bool

    def orthogonalise(self, phase: Phase) -> None:
        self._tap(phase, self.gradients, only_orthogonalised=False)
        super().orthogonalise(phase)
        self._tap(phase, self.orthogonalised, only_orthogonalised=True)

    def _tap(self, phase: Phase, into: Gradients, only_orthogonalised: bool) -> None:
        kept = into.setdefault(phase.name, {})
        for name in phase.updates:
            layers = self.recipe.optimizers[name].orthogonalise
            for key, weight in self.state.trained[name].items():
                key, gradient = f"{name}.{key}", weight.grad
                if gradient is None or (only_orthogonalised and not is_orthogonalised(weight, layers)):
                    continue
                if key not in kept:  # A graph can copy to the host only if the memory is pinned.
                    place = "cpu" if self.taps_on_host else gradient.device
                    kept[key] = torch.empty_like(gradient, device=place, pin_memory=self.taps_on_host)
                kept[key].copy_(gradient, non_blocking=True)

    def finish_step(self) -> None:
        self.step()
        synchronize(self.config.device)

    def hold_weights(self, state: Mapping[str, Tensor], steps_done: int) -> None:
        """Restore `state`, but with second moments so large that Adam moves nothing. The step's code is unchanged."""
        moments = (key for key in state if key.startswith("adam.") and key.endswith(".exp_avg_sq"))
        self.restore({**state, **dict.fromkeys(moments, torch.tensor(HOLDING_MOMENT))}, steps_done)

    def settle_loss_scales(self) -> None:
        """Lower each phase's until nothing overflows, as training does, and then a little more for other batches."""
        start = self.state.snapshot()
        scales = {key: value for key, value in start.items() if key.startswith("scaler.")}
        for _ in range(MOST_BACKOFFS):
            self.hold_weights(start | scales, 0)
            self.step()
            tried, ended = scales, self.state.snapshot()
            scales = {key: ended[key] for key in tried}
            if all(scales[key][0] == tried[key][0] for key in tried):
                break
        self.restore(start | {key: torch.tensor([value[0] / HEADROOM, 0]) for key, value in scales.items()}, 0)


def loss_scale(state: State, phase: Phase) -> float:
    key = f"scaler.{phase.name}"
    return state[key][0].item() if key in state else 1.0


def release_memory(device: torch.device) -> None:
    if is_cuda(device):
        gc.collect()
        reset_peak_memory(device)


def _fill_zero_layers(recipe: Recipe) -> None:
    """A layer that starts at zero passes no gradient back, so nothing before it would be checked."""
    random = torch.Generator().manual_seed(0)
    for weight in (weight for name in recipe.optimizers for weight in recipe.networks[name].parameters()):
        if weight.ndim > 1 and not weight.any():
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=random) / weight[0].numel() ** 0.5)


@contextmanager
def tapped_engine(config: Config, device: torch.device, taps_on_host: bool) -> Iterator[TappedEngine]:
    from torch._inductor import config as inductor

    release_memory(device)
    engine_config = engine_config_for(config, device)
    # Compiled code then draws the random numbers that eager code does, in the same order.
    with engine_config.applied(), inductor.patch(fallback_random=True, reorder_for_peak_memory=False):
        # For a reference's few steps, cuDNN's search for each convolution's algorithm would take minutes.
        torch.backends.cudnn.benchmark &= engine_config.compile or engine_config.cuda_graph
        recipe = small_set_recipe(config, random_dataset(config), engine_config)
        _fill_zero_layers(recipe)
        engine = TappedEngine(recipe, engine_config, seed=config.train.seed, accumulate=config.train.accumulate)
        engine.gradients, engine.orthogonalised = {}, {}
        engine.taps_on_host = taps_on_host and is_cuda(device)
        try:
            engine.prepare()
            if engine_config.precision == "fp16":
                engine.settle_loss_scales()
            yield engine
        finally:
            engine.close()
            torch.compiler.reset()
