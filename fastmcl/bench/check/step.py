"""The tuned step: its gradients against the plain fp32 step's, its updates, and its replay against a fresh run."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastmcl.bench.check.dropout import SameDropout
from fastmcl.bench.check.finding import Finding, relative_error, worst
from fastmcl.bench.check.fitting import Fit, at_the_largest_fit
from fastmcl.bench.check.tapped import Gradients, State, TappedEngine, loss_scale, release_memory, tapped_engine
from fastmcl.bench.check.updates import UPDATES, check_updates
from fastmcl.bench.workload import BATCHES
from fastmcl.config import Config
from fastmcl.config.load import toml_value, with_settings
from fastmcl.config.resolve import ABLATED
from fastmcl.device import is_cuda
from fastmcl.engine.config import EngineConfig
from fastmcl.engine.orthogonal import orthogonalised
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import engine_config_for

PLAIN: dict[str, Any] = {
    "engine.cuda_graph": False,
    **{f"engine.{switch}": False for switch in ABLATED},
    "loss.backend": "torch",
    "engine.compile": False,
}
"""Every fast path off, in the order in which they are tried as remedies."""
COMPARED_BATCHES = 3
TIMES_EAGER_ERROR = 3
LEAST_ALLOWED = 0.01
"""Even in fp32, an activation within rounding of a ReLU's kink moves a gradient by a part in a thousand."""
MOST_EAGER_ERROR = 0.3
"""Beyond this, three times eager's error would let a gradient of zero pass."""
SMALL_TENSOR = 16
REPLAY_ERROR = 0.02
"""cuDNN may add in another order from run to run."""
LEAST_BETA2 = 0.5
"""Adam must remember its second moment for a cycle of steps, since that is what holds the weights."""


def _gradients(engine: TappedEngine, start: State) -> Gradients:
    """With the weights held, so that every phase of every variant sees the same, on several batches.

    Small tensors are pooled, since one number's error is luck.
    """
    parts: dict[str, dict[str, list[Tensor]]] = {phase.name: {} for phase in engine.recipe.phases}
    for batch in range(COMPARED_BATCHES):
        engine.hold_weights(start, batch * engine.recipe.cycle)
        engine.finish_step()
        for phase in engine.recipe.phases:
            for key in (f"{network}.{key}" for network in phase.updates for key in engine.state.trained[network]):
                tapped = engine.gradients[phase.name].get(key)
                gradient = torch.zeros_like(start[f"network.{key}"]) if tapped is None else tapped.cpu().float()
                name = key if gradient.numel() >= SMALL_TENSOR else "the smallest tensors"
                parts[phase.name].setdefault(name, []).append(gradient.flatten() / loss_scale(start, phase))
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
    errors = []
    for phase in engine.recipe.phases:
        for network in phase.updates:
            decay = engine.recipe.optimizers[network].orthogonal_decay
            for key, weight in engine.state.trained[network].items():
                key = f"{network}.{key}"
                if (found := engine.orthogonalised[phase.name].get(key)) is not None:
                    gradient = engine.gradients[phase.name][key].to(weight.device)
                    (exact,) = orthogonalised([gradient.cpu().float()], [weight.data.cpu()], decay, "fp32")
                    (eager,) = orthogonalised([gradient], [weight.data], decay, engine.config.precision)
                    allowed = LEAST_ALLOWED + TIMES_EAGER_ERROR * relative_error(eager, exact)
                    errors.append((key, relative_error(found, exact), allowed))
    return worst("orthogonalising", errors)


def _replay(engine: TappedEngine) -> Finding:
    """Enough steps in a row to replay every graph, and the first one twice. It leaves the engine without its graphs."""
    name = "replay against no replay"
    if not engine.config.cuda_graph:
        return Finding(name, remark="no CUDA graph")
    start = engine.state.snapshot()

    def end_state() -> State:
        engine.hold_weights(start, 0)
        for _ in range(engine.recipe.cycle + 2):
            engine.step()
        groups: dict[str, list[Tensor]] = {}
        for key, tensor in engine.state.snapshot().items():
            parts = key.split(".")
            groups.setdefault(f"{parts[0]}.{parts[1]}.*.{parts[-1]}", []).append(tensor.flatten())
        return {key: torch.cat(tensors) for key, tensors in groups.items()}

    replayed = end_state()
    engine.close()
    release_memory(engine.config.device)  # The graphs' memory and a fresh step's would be twice what training needs.
    fresh = end_state()
    moved = (key for key, value in fresh.items() if not value.double().abs().max() < 1e-9)
    return worst(name, ((key, relative_error(replayed[key], fresh[key]), REPLAY_ERROR) for key in moved))


def _fast_paths_in_use(engine_config: EngineConfig) -> list[str]:
    return [
        key for key in PLAIN if getattr(engine_config, "triton" if key == "loss.backend" else key.partition(".")[2])
    ]


def _switched_off(keys: list[str]) -> str:
    return " ".join(f"{key}={toml_value(PLAIN.get(key, False))}" for key in keys).replace('"', "")


def _findings(fit: Fit, device: torch.device, note: Callable[[str], None]) -> list[Finding]:
    engine_config, networks = engine_config_for(fit.config, device), State()

    def common_start(engine: TappedEngine) -> State:
        """With the first engine's networks: what a recipe measures on the data, as clusters, varies by rounding."""
        own = engine.state.snapshot()
        if not networks:
            networks.update({key: value for key, value in own.items() if key.startswith(("network.", "average."))})
        return own | networks

    dropout = SameDropout()

    def reference(changes: dict[str, Any]) -> Gradients:
        with (
            torch.autograd.graph.save_on_cpu() if fit.offloaded else nullcontext(),
            tapped_engine(with_settings(fit.config, PLAIN | changes), device, fit.offloaded) as engine,
            dropout,
        ):
            return _gradients(engine, common_start(engine))

    def examine(changes: dict[str, Any]) -> dict[str, Finding]:
        with tapped_engine(with_settings(fit.config, changes), device, fit.offloaded) as engine:
            start = common_start(engine)
            tuned = _gradients(engine, start)
            found = [*(_compare(phase, tuned, eager, exact) for phase in exact), _orthogonalising(engine)]
            # The replay starts from moved weights, so that a graph which still reads the first ones is caught.
            found += [*check_updates(engine, start, fit.config.schedule.steps), _replay(engine)]
        return {finding.name: finding for finding in found}

    note("taking the plain step's gradients")
    exact = eager = reference({})
    if is_cuda(device) or engine_config.precision != "fp32":
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = reference({"engine.precision": "fp32"})
    note("compiling and checking the tuned step" if engine_config.compile else "checking the tuned step")
    findings, in_use = examine({}), _fast_paths_in_use(engine_config)
    for key in in_use:
        if unexplained := [name for name, finding in findings.items() if finding.failed and not finding.remedy]:
            note(f"a mismatch; trying {_switched_off([key])}")
            without = examine({key: PLAIN[key]})
            for name in (name for name in unexplained if not without[name].failed):
                findings[name] = dataclasses.replace(findings[name], remedy=_switched_off([key]))
    last_resorts = dict.fromkeys(findings, in_use) | {UPDATES: [*in_use, "engine.fused_adam"]}
    return [dataclasses.replace(f, remedy=f.remedy or _switched_off(last_resorts[f.name])) for f in findings.values()]


def check_step(config: Config, device: torch.device, ranks: int, note: Callable[[str], None]) -> Iterator[Finding]:
    settings = {key: config.flat()[key] // ranks for key in BATCHES}
    settings["optimizer.beta2"] = max(config.optimizer.beta2, LEAST_BETA2)
    if task_for(config).heads and not config.train.assign_by_label:
        settings["loss.experts"] = config.model.heads  # Rounding could choose another expert, and so another gradient.
    whole = with_settings(config, settings)
    fit, findings = at_the_largest_fit(whole, lambda fit: _findings(fit, device, note), note)
    yield from findings
    if fit.config != whole:
        yield Finding("the step at the whole batch", remark=f"for lack of memory it was checked with {fit.describe()}")
