"""Adam, the weights' moving average and their 16-bit copy, for many tensors in one launch.

Separate launches would read the new weights twice more. All state lives in flat buffers, in which each tensor starts on
a block boundary, and a program updates one block. Only the gradients, which autograd allocates, come as a tuple.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.tiles import ceil_div, narrow


class FlatState(NamedTuple):
    """The buffers. The last two are None where nothing uses them, and may end after the last block that does."""

    weights: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    steps: Tensor
    """Adam's step count, once for each block: a shared one would be written while other programs still read it."""
    averages: Tensor | None
    copies: Tensor | None


class Slot(NamedTuple):
    """One tensor's place in the buffers, and what a launch does for it beside Adam."""

    first_block: int
    size: int
    averaged: bool
    copied: bool


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    one_minus_beta1: float
    one_minus_beta2: float
    log_beta1: float
    log_beta2: float
    eps: float
    weight_decay: float
    """An L2 term added to the gradient, as in `torch.optim.Adam`."""

    @staticmethod
    def of(lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> "Hyperparameters":
        """What would lose digits in fp32 is worked out here, in float64."""
        logs = (math.log(max(beta, 1e-30)) for beta in betas)
        return Hyperparameters._make([lr, *betas, *(1 - beta for beta in betas), *logs, eps, weight_decay])


@triton.jit
def _bias_correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 - beta ** step. Near zero the subtraction would cancel, so there it is the series of expm1."""
    x = log_beta * step
    series = -x * (1.0 + x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0))))
    return tl.where(x > -0.1, series, 1.0 - tl.exp(x))


@triton.jit
def adam_kernel(
    gradients: tl.tuple,
    weights: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    steps: tl.tensor,
    averages: tl.tensor,
    copies: tl.tensor,
    adam: Hyperparameters,
    lr_scale: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    train_step: tl.tensor,
    average_ramp: tl.tensor,
    least_average_weight: tl.tensor,
    FIRST_PROGRAMS: tl.constexpr,
    FIRST_BLOCKS: tl.constexpr,
    SIZES: tl.constexpr,
    TRAINED: tl.constexpr,
    AVERAGED: tl.constexpr,
    COPIED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Update one block.

    Args:
        gradients: one for each tensor, of any float type, laid out as its weights are.
        weights, exp_avg, exp_avg_sq, steps, averages, copies: see `FlatState`.
        lr_scale: multiplies the learning rate, for a schedule. Like the next two it is a scalar in memory, or None.
        grad_scale: divides the gradients, for loss scaling and clipping.
        found_inf: if it is not zero, only the average moves.
        train_step, average_ramp: the new weights' share of the average is ramp / (train_step + 1 + ramp),
        least_average_weight: or this if it is more.
        FIRST_PROGRAMS: each tensor's first program, and then the size of the grid.
        TRAINED: whether each tensor has a gradient. One that has none is left to the average.
        FIRST_BLOCKS, SIZES, AVERAGED, COPIED: each tensor's `Slot`.
    """
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    gradient = tl.zeros((BLOCK,), tl.float32)
    block, trained, averaged, copied = 0, 0, 0, 0
    for index in tl.static_range(len(gradients)):
        if (program >= FIRST_PROGRAMS[index]) & (program < FIRST_PROGRAMS[index + 1]):
            block = program - FIRST_PROGRAMS[index] + FIRST_BLOCKS[index]
            averaged += AVERAGED[index]
            copied += COPIED[index]
            if TRAINED[index]:
                within = (program - FIRST_PROGRAMS[index]).to(tl.int64) * BLOCK + lanes
                gradient = tl.load(gradients[index] + within, mask=within < SIZES[index], other=0.0).to(tl.float32)
                trained += 1
    if found_inf is not None:
        trained = tl.where(tl.load(found_inf) == 0, trained, 0)

    # The padding after a tensor has no gradient and stays zero, so the buffers need no mask.
    cells = tl.cast(block, tl.int64) * BLOCK + lanes
    weight = tl.load(weights + cells)
    if trained:
        step = tl.load(steps + block) + 1.0
        if grad_scale is not None:
            gradient /= tl.load(grad_scale)
        gradient += adam.weight_decay * weight
        first = adam.beta1 * tl.load(exp_avg + cells) + adam.one_minus_beta1 * gradient
        second = adam.beta2 * tl.load(exp_avg_sq + cells) + adam.one_minus_beta2 * gradient * gradient
        step_size = adam.lr / _bias_correction(adam.log_beta1, step)
        if lr_scale is not None:
            step_size *= tl.load(lr_scale)
        weight -= step_size * first / (tl.sqrt(second / _bias_correction(adam.log_beta2, step)) + adam.eps)
        tl.store(weights + cells, weight)
        tl.store(exp_avg + cells, first)
        tl.store(exp_avg_sq + cells, second)
        if copies is not None:  # noqa: SIM102
            if copied:
                tl.store(copies + cells, narrow(weight, copies.dtype.element_ty))
        tl.debug_barrier()  # Every thread has read the count before one writes it.
        tl.store(steps + block, step)
    if averages is not None:  # noqa: SIM102
        if averaged:
            early_share = average_ramp / ((tl.load(train_step) + 1).to(tl.float32) + average_ramp)
            share = tl.maximum(early_share, least_average_weight)
            average = tl.load(averages + cells)
            tl.store(averages + cells, average + share * (weight - average))


def launch_adam(
    state: FlatState,
    slots: list[Slot],
    gradients: list[Tensor | None],
    adam: Hyperparameters,
    *,
    train_step: Tensor,
    average_decay: float,
    average_ramp: float,
    lr_scale: Tensor | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Update the tensors in `slots` in place. `adam_kernel` explains the arguments."""
    block, first_programs = len(state.weights) // len(state.steps), [0]
    for slot in slots:
        first_programs.append(first_programs[-1] + ceil_div(slot.size, block))
    first_blocks, sizes, averaged, copied = (tuple(map(int, column)) for column in zip(*slots, strict=True))
    trained = tuple(int(gradient is not None) for gradient in gradients)
    # Triton 3.6 cannot compile a tuple that holds None, so a tensor that is never read stands in.
    pointers = tuple(state.steps if gradient is None else gradient for gradient in gradients)
    adam_kernel[(first_programs[-1],)](
        pointers, *state, adam, lr_scale, grad_scale, found_inf, train_step, float(average_ramp), 1.0 - average_decay,
        FIRST_PROGRAMS=tuple(first_programs), FIRST_BLOCKS=first_blocks, SIZES=sizes, AVERAGED=averaged, COPIED=copied,
        TRAINED=trained, BLOCK=block, num_warps=LAUNCH_SETTINGS["adam"]["warps"],
    )  # fmt: skip
