"""An engine on random data whose gradients can be read after a step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastmcl.bench.random_data import random_samples
from fastmcl.config import Config
from fastmcl.engine.engine import Engine
from fastmcl.engine.recipe import Phase
from fastmcl.training.assemble import small_set_recipe
from fastmcl.training.tuning import decide_tuning

Gradients = dict[str, dict[str, Tensor]]
"""By phase, and then by parameter."""

FP16_SCALE = 128.0


class TappedEngine(Engine):
    """Copies each phase's gradients aside before Adam drops them. The copies are captured with the rest."""

    gradients: Gradients
    orthogonalised: Gradients

    def orthogonalise(self, phase: Phase) -> None:
        self._copy(phase, self.gradients)
        super().orthogonalise(phase)
        self._copy(phase, self.orthogonalised)

    def _copy(self, phase: Phase, into: Gradients) -> None:
        kept = into.setdefault(phase.name, {})
        for name in phase.updates:
            for key, parameter in self.state.trained[name].items():
                key = f"{name}.{key}"
                if key not in kept:
                    kept[key] = torch.zeros_like(parameter.data)
                if parameter.grad is not None:
                    kept[key].copy_(parameter.grad)


@contextmanager
def tapped_engine(config: Config, device: torch.device) -> Iterator[TappedEngine]:
    from torch._inductor import config as inductor

    tuning = decide_tuning(config, device)
    # Compiled code then draws the random numbers that eager code does.
    with tuning.applied(), inductor.patch(fallback_random=True):
        recipe = small_set_recipe(config, random_samples(config), tuning)
        engine = TappedEngine(recipe, tuning, seed=config.train.seed, accumulate=config.train.accumulate)
        engine.gradients, engine.orthogonalised = {}, {}
        scales = {f"scaler.{phase.name}": torch.tensor([FP16_SCALE, 0]) for phase in recipe.phases}
        engine.restore(engine.state.snapshot() | scales, 0)  # Training lowers its scale until nothing overflows.
        try:
            engine.prepare()
            yield engine
        finally:
            engine.close()
            torch.compiler.reset()
