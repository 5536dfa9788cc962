"""Training-mode BatchNorm and its leaky ReLU on channels-last activations, in two launches each way.

An activation is a matrix of `rows` pixels by `channels`. Its rows form one group, or two with separate statistics
(real and fake), split at `first_rows`. Each direction is a two-stage reduction: the first launch leaves partial sums,
and every program of the second adds them up for itself, in a fixed order, before it rewrites its own rows.

Forward reads the input twice and writes once. Backward keeps neither the normalised values nor the activation's mask:
it recomputes both from the input, which it reads twice beside the upstream gradient.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.tiles import ceil_div, narrow, power_of_two

SECTOR_CHANNELS = 16
"""In 16 bits, a narrower tile would use only part of each 32-byte sector that it reads."""
MOST_REGISTERS = 128
"""Two programs of eight warps then share an SM. Left to itself, ptxas spills to fit a third."""


class Split(NamedTuple):
    """How one launch deals rows to programs. No program takes rows of both groups."""

    rows: int
    first_rows: int
    """Rows of the first group; all of them when there is only one."""
    first_programs: int
    programs: int
    rows_each: int


@triton.jit
def _group_of(split: Split, group: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A group's first row, the row after its last, its first program and the program after its last."""
    return (
        group * split.first_rows,
        split.first_rows + group * (split.rows - split.first_rows),
        group * split.first_programs,
        split.first_programs + group * (split.programs - split.first_programs),
    )


@triton.jit
def _own_rows(split: Split) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's group, its first row and the row after its last."""
    program = tl.program_id(0).to(tl.int64)
    group = (program >= split.first_programs).to(tl.int64)
    group_start, group_end, first_program, _ = _group_of(split, group)
    start = group_start + (program - first_program) * split.rows_each
    return group, start, tl.minimum(start + split.rows_each, group_end)


@triton.jit
def _tile(
    start: tl.tensor, end: tl.tensor, columns: tl.tensor, channels: tl.tensor, BLOCK_R: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of BLOCK_R rows from `start`, and their mask."""
    rows = (start + tl.arange(0, BLOCK_R))[:, None]
    return rows * channels + columns[None, :], (rows < end) & (columns < channels)[None, :]


@triton.jit
def _load_partials(
    partials: tl.tensor, split: Split, group: tl.tensor, columns: tl.tensor, channels: tl.tensor, BLOCK_P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The two `[parts, columns]` tiles that the first launch left for a group, and each part's row count."""
    group_start, group_end, first_part, end_part = _group_of(split, group)
    index = tl.arange(0, BLOCK_P)[:, None]
    inside = (first_part + index < end_part) & (columns < channels)[None, :]
    cells = partials + (first_part + index) * 2 * channels + columns[None, :]
    rows_left = group_end - group_start - index.to(tl.int64) * split.rows_each
    counts = tl.minimum(tl.maximum(rows_left, 0), split.rows_each).to(tl.float32)
    return tl.load(cells, mask=inside, other=0.0), tl.load(cells + channels, mask=inside, other=0.0), counts


@triton.jit
def _moments(
    partials: tl.tensor, split: Split, group: tl.tensor, columns: tl.tensor, channels: tl.tensor, BLOCK_P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A group's mean, biased variance and row count, by Chan's parallel formula."""
    means, squares, counts = _load_partials(partials, split, group, columns, channels, BLOCK_P)
    count = tl.sum(counts)
    mean = tl.sum(means * counts, axis=0) / count
    gaps = means - mean[None, :]
    return mean, tl.sum(squares + counts * gaps * gaps, axis=0) / count, count


@triton.jit
def norm_moments_kernel(
    x: tl.tensor,
    partials: tl.tensor,
    split: Split,
    channels: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Write each program's mean and sum of squared deviations to `partials`, fp32 `[programs, 2, channels]`."""
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    _, start, end = _own_rows(split)
    # Sums are taken about the first tile's mean, so that a large mean does not cancel the variance's digits.
    cells, inside = _tile(start, end, columns, channels, BLOCK_R)
    first = tl.load(x + cells, mask=inside, other=0.0).to(tl.float32)
    shift = tl.sum(first, axis=0) / tl.minimum(end - start, BLOCK_R).to(tl.float32)
    sums = tl.where(inside, first - shift[None, :], 0.0)
    squares = sums * sums
    for tile in range(1, TILES):
        cells, inside = _tile(start + tile * BLOCK_R, end, columns, channels, BLOCK_R)
        shifted = tl.where(inside, tl.load(x + cells, mask=inside, other=0.0).to(tl.float32) - shift[None, :], 0.0)
        sums += shifted
        squares += shifted * shifted
    total, count = tl.sum(sums, axis=0), (end - start).to(tl.float32)
    record = partials + tl.program_id(0) * 2 * channels + columns
    tl.store(record, shift + total / count, mask=columns < channels)
    tl.store(record + channels, tl.sum(squares, axis=0) - total * total / count, mask=columns < channels)


@triton.jit
def norm_forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_tracked: tl.tensor,
    reduced: Split,
    split: Split,
    channels: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    negative_slope: tl.tensor,
    GROUPS: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Normalise, scale, shift and activate `x` into `y`.

    Args:
        partials, reduced: what `norm_moments_kernel` wrote, and how it dealt its rows.
        statistics: receives each group's mean and inverse standard deviation, fp32 `[GROUPS, 2, channels]`.
        running_mean, running_var, batches_tracked: updated in place, group by group, as by separate calls.
        split: how this launch deals its rows, TILES tiles of BLOCK_R to a program.
    """
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    is_channel = columns < channels
    group, start, end = _own_rows(split)
    mean, variance, _ = _moments(partials, reduced, group, columns, channels, BLOCK_P)
    inverse_std = 1.0 / tl.sqrt(variance + eps)
    gain = tl.load(weight + columns, mask=is_channel, other=0.0)
    offset = tl.load(bias + columns, mask=is_channel, other=0.0)
    for tile in range(TILES):
        cells, inside = _tile(start + tile * BLOCK_R, end, columns, channels, BLOCK_R)
        normalised = (tl.load(x + cells, mask=inside, other=0.0).to(tl.float32) - mean[None, :]) * inverse_std[None, :]
        linear = normalised * gain[None, :] + offset[None, :]
        tl.store(y + cells, narrow(tl.where(linear > 0, linear, linear * negative_slope), y.dtype.element_ty), inside)

    if tl.program_id(0) == 0:
        kept_mean = tl.load(running_mean + columns, mask=is_channel, other=0.0)
        kept_var = tl.load(running_var + columns, mask=is_channel, other=0.0)
        for index in tl.static_range(GROUPS):
            group_mean, group_variance, count = _moments(partials, reduced, index, columns, channels, BLOCK_P)
            saved = statistics + 2 * index * channels + columns
            tl.store(saved, group_mean, mask=is_channel)
            tl.store(saved + channels, 1.0 / tl.sqrt(group_variance + eps), mask=is_channel)
            kept_mean += momentum * (group_mean - kept_mean)
            kept_var += momentum * (group_variance * count / (count - 1.0) - kept_var)
        # Several threads hold each value, and all must have read it before one writes.
        tracked = tl.load(batches_tracked, mask=tl.program_id(1) == 0, other=0)
        tl.debug_barrier()
        tl.store(running_mean + columns, kept_mean, mask=is_channel)
        tl.store(running_var + columns, kept_var, mask=is_channel)
        tl.store(batches_tracked, tracked + GROUPS, mask=tl.program_id(1) == 0)


@triton.jit
def _channel_constants(
    weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, group: tl.tensor, columns: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The mean, inverse standard deviation, weight and bias, each `[1, columns]`."""
    is_channel, saved = columns < channels, statistics + 2 * group * channels + columns
    return (
        tl.load(saved, mask=is_channel, other=0.0)[None, :],
        tl.load(saved + channels, mask=is_channel, other=0.0)[None, :],
        tl.load(weight + columns, mask=is_channel, other=0.0)[None, :],
        tl.load(bias + columns, mask=is_channel, other=0.0)[None, :],
    )


@triton.jit
def _through_activation(
    x: tl.tensor,
    grad_y: tl.tensor,
    cells: tl.tensor,
    inside: tl.tensor,
    mean: tl.tensor,
    inverse_std: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    negative_slope: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's normalised input, and the gradient at the activation's input, which is zero outside the mask."""
    normalised = (tl.load(x + cells, mask=inside, other=0.0).to(tl.float32) - mean) * inverse_std
    upstream = tl.load(grad_y + cells, mask=inside, other=0.0).to(tl.float32)
    return normalised, tl.where(normalised * gain + offset > 0, upstream, upstream * negative_slope)


@triton.jit
def norm_sums_kernel(
    x: tl.tensor,
    grad_y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    split: Split,
    channels: tl.tensor,
    negative_slope: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Write each program's part of the bias's and the weight's gradients to `partials`, `[programs, 2, channels]`."""
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    group, start, end = _own_rows(split)
    mean, inverse_std, gain, offset = _channel_constants(weight, bias, statistics, group, columns, channels)
    bias_sums = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    weight_sums = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for tile in range(TILES):
        cells, inside = _tile(start + tile * BLOCK_R, end, columns, channels, BLOCK_R)
        normalised, grad = _through_activation(
            x, grad_y, cells, inside, mean, inverse_std, gain, offset, negative_slope
        )
        bias_sums += grad
        weight_sums += grad * normalised
    record = partials + tl.program_id(0) * 2 * channels + columns
    tl.store(record, tl.sum(bias_sums, axis=0), mask=columns < channels)
    tl.store(record + channels, tl.sum(weight_sums, axis=0), mask=columns < channels)


@triton.jit
def norm_backward_kernel(
    x: tl.tensor,
    grad_y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    reduced: Split,
    split: Split,
    channels: tl.tensor,
    negative_slope: tl.tensor,
    GROUPS: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Write the three gradients. `partials` and `reduced` are `norm_sums_kernel`'s; the rest is as in the forward."""
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    group, start, end = _own_rows(split)
    mean, inverse_std, gain, offset = _channel_constants(weight, bias, statistics, group, columns, channels)
    bias_parts, weight_parts, counts = _load_partials(partials, reduced, group, columns, channels, BLOCK_P)
    mean_grad = tl.sum(bias_parts, axis=0)[None, :] / tl.sum(counts)
    mean_product = tl.sum(weight_parts, axis=0)[None, :] / tl.sum(counts)
    for tile in range(TILES):
        cells, inside = _tile(start + tile * BLOCK_R, end, columns, channels, BLOCK_R)
        normalised, grad = _through_activation(
            x, grad_y, cells, inside, mean, inverse_std, gain, offset, negative_slope
        )
        result = gain * inverse_std * (grad - mean_grad - normalised * mean_product)
        tl.store(grad_x + cells, narrow(result, grad_x.dtype.element_ty), mask=inside)

    if tl.program_id(0) == 0:
        if GROUPS == 2:
            second_bias, second_weight, _ = _load_partials(partials, reduced, 1, columns, channels, BLOCK_P)
            bias_parts += second_bias
            weight_parts += second_weight
        tl.store(grad_bias + columns, tl.sum(bias_parts, axis=0), mask=columns < channels)
        tl.store(grad_weight + columns, tl.sum(weight_parts, axis=0), mask=columns < channels)


class _Plan:
    """The tiles and grids for one `[N, C, H, W]` activation whose first `first_samples` form a group."""

    def __init__(self, x: Tensor, first_samples: int, settings: dict[str, int]) -> None:
        samples, self.channels, height, width = x.shape
        self.rows, self.first_rows = samples * height * width, first_samples * height * width
        self.groups = 1 if first_samples == samples else 2
        self.warps = settings["warps"]
        # Every program of the second launch reads all of its group's partial sums, so a block of channels has few
        # parts. It takes two blocks to fill a GPU.
        padded = max(2, power_of_two(self.channels))
        self.block_c = min(settings["tile_channels"], padded, max(SECTOR_CHANNELS, padded // 2))
        self.block_r = settings["tile_cells"] // self.block_c
        self.channel_blocks = ceil_div(self.channels, self.block_c)
        self.reducing = self._split(settings["reducing_programs"], settings["partial_cells"] // self.block_c)
        self.rewriting = self._split(settings["rewriting_programs"], self.rows)
        first_parts = self.reducing.first_programs
        self.block_p = max(2, power_of_two(max(first_parts, self.reducing.programs - first_parts)))

    def _split(self, grid_size: int, most_in_a_group: int) -> Split:
        tiles = [ceil_div(size, self.block_r) for size in (self.first_rows, self.rows - self.first_rows)]
        programs = max(1, grid_size // self.channel_blocks)
        tiles_each = max(ceil_div(sum(tiles), programs), ceil_div(max(tiles), most_in_a_group))
        first, second = (ceil_div(count, tiles_each) for count in tiles)
        return Split(self.rows, self.first_rows, first, first + second, tiles_each * self.block_r)

    def grid(self, split: Split) -> tuple[int, int]:
        return split.programs, self.channel_blocks

    def options(self, split: Split) -> dict[str, int]:
        tiles = split.rows_each // self.block_r
        return {"TILES": tiles, "BLOCK_R": self.block_r, "BLOCK_C": self.block_c, "num_warps": self.warps}

    def partials(self, x: Tensor) -> Tensor:
        return x.new_empty((self.reducing.programs, 2, self.channels), dtype=torch.float32)


def launch_norm_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches_tracked: Tensor,
    first_samples: int,
    momentum: float,
    eps: float,
    negative_slope: float,
) -> tuple[Tensor, Tensor]:
    """Return the output and the statistics that the backward needs. `x` is channels-last, and the rest contiguous."""
    plan = _Plan(x, first_samples, LAUNCH_SETTINGS["norm_forward"])
    y, partials = torch.empty_like(x, memory_format=torch.channels_last), plan.partials(x)
    statistics = x.new_empty((plan.groups, 2, plan.channels), dtype=torch.float32)
    norm_moments_kernel[plan.grid(plan.reducing)](
        x, partials, plan.reducing, plan.channels, **plan.options(plan.reducing)
    )
    norm_forward_kernel[plan.grid(plan.rewriting)](
        x, y, weight, bias, partials, statistics, running_mean, running_var, batches_tracked,
        plan.reducing, plan.rewriting, plan.channels, momentum, eps, negative_slope,
        GROUPS=plan.groups, BLOCK_P=plan.block_p, maxnreg=MOST_REGISTERS, **plan.options(plan.rewriting),
    )  # fmt: skip
    return y, statistics


def launch_norm_backward(
    x: Tensor,
    grad_y: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    first_samples: int,
    negative_slope: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input, the weight and the bias. `x` and `grad_y` are channels-last."""
    plan = _Plan(x, first_samples, LAUNCH_SETTINGS["norm_backward"])
    partials, grad_x = plan.partials(x), torch.empty_like(x, memory_format=torch.channels_last)
    grad_weight, grad_bias = torch.empty_like(weight), torch.empty_like(bias)
    inputs = x, grad_y, weight, bias, statistics, partials
    norm_sums_kernel[plan.grid(plan.reducing)](
        *inputs, plan.reducing, plan.channels, negative_slope, **plan.options(plan.reducing)
    )
    norm_backward_kernel[plan.grid(plan.rewriting)](
        *inputs, grad_x, grad_weight, grad_bias, plan.reducing, plan.rewriting, plan.channels, negative_slope,
        GROUPS=plan.groups, BLOCK_P=plan.block_p, **plan.options(plan.rewriting),
    )  # fmt: skip
    return grad_x, grad_weight, grad_bias
