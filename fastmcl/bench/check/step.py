"""The tuned step's gradients against the plain fp32 step's, and a replayed step against the same step run afresh."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastmcl.bench.check.finding import Finding, relative_error, worst
from fastmcl.bench.check.tapped import FP16_SCALE, Gradients, TappedEngine, tapped_engine
from fastmcl.config import Config
from fastmcl.config_files import build_config, toml_value
from fastmcl.engine.orthogonal import is_orthogonalised, orthogonalised
from fastmcl.engine.tuning import Tuning
from fastmcl.tasks.task import task_for
from fastmcl.training.tuning import ABLATED, decide_tuning

PLAIN: dict[str, Any] = {
    "engine.cuda_graph": False,
    **{f"engine.{switch}": False for switch in ABLATED},
    "loss.backend": "torch",
    "engine.compile": False,
}
"""Every fast path off, in the order in which they are tried as remedies."""
BATCHES = 3
TIMES_EAGER_ERROR = 3
LEAST_ALLOWED = 0.01
"""Even in fp32, an activation within rounding of a ReLU's kink moves a gradient by a part in a thousand."""
MOST_EAGER_ERROR = 0.3
"""Beyond this, three times eager's error would let a gradient of zero pass."""
SMALL_TENSOR = 16
REPLAY_ERROR = 0.02
"""cuDNN may add in another order from run to run."""


def _gradients(engine: TappedEngine) -> Gradients:
    """From the first weights, on several batches. Small tensors are pooled, since one number's error is luck."""
    start, scale = engine.state.snapshot(), FP16_SCALE if engine.tuning.precision == "fp16" else 1.0
    parts: dict[str, dict[str, list[Tensor]]] = {}
    for batch in range(BATCHES):
        engine.restore(start, batch * engine.recipe.cycle)
        engine.step()
        for phase, gradients in engine.gradients.items():
            for key, gradient in gradients.items():
                name = key if gradient.numel() >= SMALL_TENSOR else "the smallest tensors"
                parts.setdefault(phase, {}).setdefault(name, []).append(gradient.flatten().cpu() / scale)
    engine.restore(start, 0)
    return {phase: {name: torch.cat(found) for name, found in named.items()} for phase, named in parts.items()}


def _compare(phase: str, tuned: Gradients, eager: Gradients, exact: Gradients) -> Finding:
    name, expected = f"{phase} gradients", exact[phase]
    whole = torch.cat([*expected.values()])
    typical = relative_error(torch.cat([*eager[phase].values()]), whole)
    if typical > MOST_EAGER_ERROR:
        return Finding(name, typical, MOST_EAGER_ERROR, "even with no fast path", "engine.precision=fp32")
    errors = []
    for key, value in expected.items():
        # A gradient that should be zero, such as a bias's before a normalisation, is measured against the others.
        size = max(value.norm().item(), 1e-3 * whole.square().mean().sqrt().item() * len(value) ** 0.5, 1e-30)
        error, eager_error = (
            (x[phase][key] - value).norm().nan_to_num(torch.inf).item() / size for x in (tuned, eager)
        )
        errors.append((key, error, LEAST_ALLOWED + TIMES_EAGER_ERROR * max(eager_error, typical)))
    return worst(name, errors)


def _orthogonalising(engine: TappedEngine) -> Finding:
    """The last step's. Both sides start from the tuned step's own gradients, whose rounding the iteration magnifies."""
    name, errors = "orthogonalising", []
    for phase in engine.recipe.phases:
        for network in phase.updates:
            adam = engine.recipe.optimizers[network]
            for key, weight in engine.state.trained[network].items():
                if engine.tuning.compile and is_orthogonalised(weight, adam.orthogonalise):
                    key = f"{network}.{key}"
                    gradient, found = engine.gradients[phase.name][key], engine.orthogonalised[phase.name][key]
                    (exact,) = orthogonalised([gradient.cpu()], [weight.data.cpu()], adam.orthogonal_decay, "fp32")
                    (eager,) = orthogonalised([gradient], [weight.data], adam.orthogonal_decay, engine.tuning.precision)
                    allowed = LEAST_ALLOWED + TIMES_EAGER_ERROR * relative_error(eager, exact)
                    errors.append((key, relative_error(found, exact), allowed))
    return (
        worst(name, errors, "engine.compile=false") if errors else Finding(name, remark="not compiled, or not in use")
    )


def _replay(engine: TappedEngine) -> Finding:
    """Enough steps in a row to replay every graph, and the first one twice."""
    name = "replay against no replay"
    if not engine.tuning.cuda_graph:
        return Finding(name, remark="no CUDA graph")
    start, ends = engine.state.snapshot(), []
    for section in (None, nullcontext):
        engine.restore(start, 0)
        for _ in range(engine.recipe.cycle + 2):
            engine.step(section)
        groups: dict[str, list[Tensor]] = {}
        for key, tensor in engine.state.snapshot().items():
            parts = key.split(".")
            groups.setdefault(f"{parts[0]}.{parts[1]}.*.{parts[-1]}", []).append(tensor.flatten().double())
        ends.append({key: torch.cat(tensors) for key, tensors in groups.items()})
    moved = (key for key, value in ends[1].items() if not value.abs().max() < 1e-9)
    errors = ((key, relative_error(ends[0][key], ends[1][key]), REPLAY_ERROR) for key in moved)
    return worst(name, errors, "engine.cuda_graph=false")


def _fast_paths_in_use(tuning: Tuning) -> list[str]:
    return [key for key in PLAIN if getattr(tuning, "triton" if key == "loss.backend" else key.partition(".")[2])]


def check_step(config: Config, device: torch.device, ranks: int, note: Callable[[str], None]) -> Iterator[Finding]:
    settings = config.flat()
    settings |= {key: settings[key] // ranks for key in ("train.batch", "train.latent_batch")}
    settings |= {
        "generator.lr": 1e-20,
        "discriminator.lr": 1e-20,
    }  # Every phase then sees the same weights in every variant.
    if task_for(config).heads and not config.train.assign_by_label:
        settings["loss.experts"] = config.model.heads  # Rounding could choose another expert, and so another gradient.

    def gradients(changes: dict[str, Any]) -> Gradients:
        with tapped_engine(build_config(settings | changes), device) as engine:
            return _gradients(engine)

    note("taking the plain step's gradients")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = gradients(PLAIN | {"engine.precision": "fp32"})
    tuning = decide_tuning(config, device)
    eager = exact if device.type == "cpu" and tuning.precision == "fp32" else gradients(PLAIN)
    note("compiling and checking the tuned step" if tuning.compile else "checking the tuned step")
    with tapped_engine(build_config(settings), device) as engine:
        tuned, orthogonalising, replay = _gradients(engine), _orthogonalising(engine), _replay(engine)
    del engine

    findings = {phase: _compare(phase, tuned, eager, exact) for phase in exact}
    for key in _fast_paths_in_use(tuning):
        if unexplained := [phase for phase, finding in findings.items() if finding.failed and not finding.remedy]:
            remedy = f"{key}={toml_value(PLAIN[key])}".replace('"', "")
            note(f"a mismatch; trying {remedy}")
            without = gradients({key: PLAIN[key]})
            for phase in unexplained:
                if not _compare(phase, without, eager, exact).failed:
                    findings[phase] = dataclasses.replace(findings[phase], remedy=remedy)
    all_off = " ".join(f"{key}={toml_value(PLAIN[key])}" for key in _fast_paths_in_use(tuning)).replace('"', "")
    yield from (dataclasses.replace(finding, remedy=finding.remedy or all_off) for finding in findings.values())
    yield orthogonalising
    yield replay
