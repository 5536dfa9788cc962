"""Real steps: the weights, Adam's moments, the moving average and the 16-bit copies that they leave.

Two healthy runs in 16 bits drift apart within a few steps, since Adam gives a gradient of mere rounding a full step. So
no two runs are compared. Each step is restated in float64, from the state before it and the gradients that it used.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fastmcl.bench.check.finding import Finding, worst
from fastmcl.bench.check.tapped import State, TappedEngine, loss_scale
from fastmcl.engine.recipe import Adam, Phase, Recipe

UPDATES, AVERAGE, COPIES = "weight updates", "moving average", "16-bit copies"
ALLOWED = 1e-3
ADAM_EPS = 1e-8
FP32 = torch.finfo(torch.float32)
ROUNDING = 16 * FP32.eps
"""Of a few fp32 operations in a row."""
NORM_ERROR = 1e-3
"""Of an fp32 norm over millions of values."""
Error = tuple[str, float, float]


@dataclass(frozen=True)
class Update:
    """What one phase does to one network."""

    adam: Adam
    gradients: dict[str, Tensor]
    factor: float
    """Undoes the loss scale, and clips."""
    gradient_error: float
    """How far off, relatively, a sound step may have each scaled gradient."""
    lr: float


def _updates(engine: TappedEngine, phase: Phase, step: int, before: State) -> dict[str, Update]:
    """By network. There are none when fp16 overflowed."""
    tapped = engine.gradients[phase.name] | engine.orthogonalised[phase.name]
    scale = loss_scale(before, phase)
    gradients = {
        name: {key: tapped[f"{name}.{key}"].cpu() for key in engine.state.trained[name] if f"{name}.{key}" in tapped}
        for name in phase.updates
    }
    if engine.config.precision == "fp16" and not all(
        gradient.isfinite().all() for named in gradients.values() for gradient in named.values()
    ):
        return {}
    updates, adams = {}, engine.recipe.optimizers
    for name in phase.updates:
        adam, factor, error = adams[name], 1 / scale, ROUNDING
        together = [g for n in phase.updates if adams[n].clip_norm == adam.clip_norm for g in gradients[n].values()]
        if adam.clip_norm and together:
            norm = math.hypot(*(gradient.double().norm().item() for gradient in together)) / scale
            factor *= min(1, adam.clip_norm / (norm + 1e-6))
            error = NORM_ERROR + 2 * max(torch.finfo(gradient.dtype).eps for gradient in together)
        multiple = 1 if adam.schedule is None else adam.schedule(torch.tensor(step, device=engine.config.device)).item()
        updates[name] = Update(adam, gradients[name], factor, error, adam.lr * multiple)
    return updates


def _beyond(found: Tensor, expected: Tensor, slack: Tensor | float, size: Tensor) -> float:
    """The part of the error that rounding cannot explain, over the norm of `size`."""
    excess = ((found - expected).abs() - (slack + 2 * FP32.eps * expected.abs() + FP32.tiny)).clamp(min=0)
    return (excess.norm() / size.norm().clamp(min=1e-30)).nan_to_num(math.inf, math.inf).item()


def _adam_errors(network: str, key: str, updates: list[Update], before: State, after: State) -> Iterator[Error]:
    """A slack bounds each value's rounding, which outweighs the value itself wherever two terms cancel."""
    name = f"{network}.{key}"
    weight = start = before[f"network.{name}"].double()
    first, second, count = (before[f"adam.{name}.{part}"].double() for part in ("exp_avg", "exp_avg_sq", "step"))
    weight_slack = first_slack = second_slack = torch.zeros((), dtype=torch.float64)
    allowed = ALLOWED
    for update in (update for update in updates if key in update.gradients):
        (beta1, beta2), count = update.adam.betas, count + 1
        scaled, decay = update.gradients[key].double() * update.factor, update.adam.weight_decay * weight
        gradient, gradient_slack = scaled + decay, update.gradient_error * scaled.abs() + ROUNDING * decay.abs()
        first_slack = first_slack + ROUNDING * first.abs() + (1 - beta1) * gradient_slack
        second_slack = second_slack + (1 - beta2) * gradient_slack * (2 * gradient.abs() + gradient_slack)
        first, second = first.lerp(gradient, 1 - beta1), second.lerp(gradient.square(), 1 - beta2)
        gain = 1 / (1 - beta1**count) / ((second / (1 - beta2**count)).sqrt() + ADAM_EPS)
        weight = weight - update.lr * gain * first
        weight_slack = weight_slack + gain * (2 * update.lr * first_slack + ROUNDING * update.adam.lr * first.abs())
        weight_slack = weight_slack + FP32.eps * weight.abs()
        allowed = ALLOWED + FP32.eps / (1 - max(beta1, beta2))  # PyTorch may take 1 - beta in fp32.
    yield name, _beyond(after[f"network.{name}"], weight, weight_slack, weight - start), allowed
    for part, value, slack in (
        ("exp_avg", first, first_slack),
        ("exp_avg_sq", second, second_slack),
        ("step", count, 0),
    ):
        yield f"{name}'s {part}", _beyond(after[f"adam.{name}.{part}"], value, slack, value), allowed


def _update_errors(engine: TappedEngine, step: int, before: State, after: State) -> Iterator[Error]:
    by_phase = [_updates(engine, phase, step, before) for phase in engine.recipe.due(step)]
    for network in engine.recipe.optimizers:
        updates = [updates[network] for updates in by_phase if network in updates]
        for key in engine.state.trained[network]:
            yield from _adam_errors(network, key, updates, before, after)


def _average_errors(recipe: Recipe, step: int, before: State, after: State) -> Iterator[Error]:
    for network, decay in recipe.averaged.items():
        share = max(1 - decay, recipe.average_ramp / (step + 1 + recipe.average_ramp))
        for key, old in before.items():
            if key.startswith(f"average.{network}.") and old.is_floating_point():
                name = key.removeprefix("average.")
                change = share * (after[f"network.{name}"].double() - old)
                yield name, _beyond(after[key], old + change, 2 * FP32.eps * old.abs(), change), ALLOWED


def _copy_errors(engine: TappedEngine, after: State) -> list[Error]:
    """The fraction of each copy's values that are not exactly their weight, rounded."""
    if engine.state.flat is None:
        return []
    with engine.state.flat.copies_in_use():
        read = {
            f"{name}.{key}": value.detach()
            for name, network in engine.recipe.networks.items()
            for key, value in network.named_parameters()
        }
    return [
        (name, (copy.cpu() != weight.to(copy.dtype)).float().mean().item(), 0)
        for name, copy in read.items()
        if (weight := after[f"network.{name}"]).dtype != copy.dtype
    ]


def _steps_to_take(recipe: Recipe, schedule_steps: int) -> list[int]:
    """Two in a row, one of each graph, and one at which the schedules have moved and the average has slowed."""
    firsts = {recipe.due(step): step for step in reversed(range(recipe.cycle))}
    return sorted({0, 1, *firsts.values(), schedule_steps * 9 // 10})


def check_updates(engine: TappedEngine, start: State, schedule_steps: int) -> list[Finding]:
    """Leaves the engine with the weights that the steps gave it."""
    errors: dict[str, list[Error]] = {UPDATES: [], AVERAGE: [], COPIES: []}
    engine.restore(start, 0)
    before = start
    for step in _steps_to_take(engine.recipe, schedule_steps):
        if step != engine.steps_done:
            engine.restore(before, step)
        engine.finish_step()
        after = engine.state.snapshot()
        for name, found in (
            (UPDATES, _update_errors(engine, step, before, after)),
            (AVERAGE, _average_errors(engine.recipe, step, before, after)),
            (COPIES, _copy_errors(engine, after)),
        ):
            errors[name] += ((f"{place} at step {step + 1}", error, allowed) for place, error, allowed in found)
        before = after
    return [worst(name, found) for name, found in errors.items()]
