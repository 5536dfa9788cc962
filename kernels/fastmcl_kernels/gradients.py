"""The backward pass. A program owns a block of columns: it reads those features once and writes their gradient once.

The shares' gradient and the upstream gradient are applied here, in fp32, to the forward pass's logit gradients.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.add_groups import launch_add_groups
from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.maps import MapInputs, Saved
from fastmcl_kernels.tiles import (
    ABSENT,
    Grid,
    Rows,
    addresses,
    ceil_div,
    constant,
    dot_fp32,
    launch_grid,
    load_weight,
    locate,
    narrow,
    or_absent,
    partition_tiles,
    power_of_two,
    tile_indices,
)

FEW_ROWS = 512


class MapBackward(NamedTuple):
    """What one feature map's gradients are computed from."""

    inputs: MapInputs
    wanted: Sequence[bool]
    """Whether each of the inputs needs its gradient."""
    loss_grad: Tensor
    """0-dim, the upstream gradient of the loss."""
    log_share_grad: Tensor | None
    """`[M]`, the upstream gradient of the log share."""
    saved: Saved


class GradientsJob(NamedTuple):
    """One feature map's arguments to `gradients_kernel`. What is not given, or not wanted, is `ABSENT`."""

    grid: Grid
    """Blocks of F across, and groups of rows down."""
    ranked: Rows
    plain: Rows
    weight: Rows
    """`[M, F]`, or absent when the features are the logits."""
    ranked_grad: Rows
    plain_grad: Rows
    weight_grad: tl.tensor
    bias_grad: tl.tensor
    """These four are the outputs. The last two are `[groups, M, F]` and `[groups, M]`."""
    loss_grad: Tensor
    log_share_grad: Tensor | tl.constexpr
    logit_grads: Tensor
    log_probs: Tensor | tl.constexpr
    share_stats: Tensor
    """See `MapBackward` and `Saved` for these five."""
    plain_offset: int
    """The elements of `logit_grads` that come before its first plain row."""
    head_count: int
    width: int
    RANKED_TILES: tl.constexpr
    PLAIN_TILES: tl.constexpr
    """The row tiles of each set that a program takes."""
    BLOCK_N: tl.constexpr
    BLOCK_F: tl.constexpr
    BLOCK_M: tl.constexpr
    """A tile has `BLOCK_N` rows, `BLOCK_F` features and `BLOCK_M` heads."""


@triton.jit
def _split_high_low(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Split fp32 `x` into two 16-bit tiles, its rounding and the rest, whose sum has twice the digits of one."""
    high = narrow(x, dtype)
    return high, narrow(x - high.to(tl.float32), dtype)


@triton.jit
def _rows_backward(
    job: GradientsJob,
    columns: tl.tensor,
    group: tl.tensor,
    features: Rows,
    grad: Rows,
    logit_grads: tl.tensor,
    upstream: tl.tensor,
    head_max: tl.tensor,
    share_factor: tl.tensor,
    weight_sum: tl.tensor,
    bias_sum: tl.tensor,
    RANKED: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store `grad`, the gradient of one set's `features`, and return `weight_sum` and `bias_sum` with its rows added.

    `upstream` is the loss's gradient. Only `RANKED` rows have a part in the shares: there a log probability's gradient,
    over tau, is its head's `share_factor` times `exp(log_prob - head_max)`. `TILES` is the row tiles to take.
    """
    dtype: tl.constexpr = features.data.dtype.element_ty
    heads = tl.arange(0, job.BLOCK_M)
    if job.weight.data is not ABSENT:
        rounded_weight = load_weight(job.weight, heads, columns, job.width, dtype)
    for tile in range(TILES):
        rows = tile_indices(group * TILES + tile, job.BLOCK_N)
        is_row = (rows < features.layout.rows)[:, None]
        is_logit, is_feature = is_row & (heads < job.head_count)[None, :], is_row & (columns < job.width)[None, :]
        cells = rows[:, None] * job.head_count + heads[None, :]

        logit_grad = upstream * tl.load(logit_grads + cells, mask=is_logit, other=0.0)
        if RANKED:
            log_prob = tl.where(is_logit, tl.load(job.log_probs + cells, mask=is_logit, other=0.0), float("-inf"))
            # Backward through logsumexp down the rows, then log softmax along them. With the head's maximum
            # subtracted, the first does not underflow however small the share is.
            log_prob_grad = share_factor[None, :] * tl.exp(log_prob - head_max[None, :])
            logit_grad += log_prob_grad - tl.exp(log_prob) * tl.sum(log_prob_grad, axis=1)[:, None]
        bias_sum += logit_grad

        if job.weight.data is ABSENT:
            tl.store(addresses(grad, rows, heads), narrow(logit_grad, dtype), mask=is_logit)
        else:
            if dtype == tl.float32:
                high = logit_grad
            elif dtype == tl.bfloat16:
                high, low = _split_high_low(logit_grad, dtype)
            else:
                # The gradients of a large batch lie under fp16's range, so the products use a scaled tile.
                fp16_scale = tl.maximum(tl.max(tl.abs(logit_grad)), 1e-30) / 1024.0
                high, low = _split_high_low(logit_grad / fp16_scale, dtype)

            if grad.data is not ABSENT:
                block_grad = dot_fp32(high, rounded_weight, tl.zeros((job.BLOCK_N, job.BLOCK_F), tl.float32))
                if dtype != tl.float32:
                    block_grad = dot_fp32(low, rounded_weight, block_grad)
                if dtype == tl.float16:
                    block_grad *= fp16_scale
                tl.store(addresses(grad, rows, columns), narrow(block_grad, dtype), mask=is_feature)

            if job.weight_grad is not ABSENT:
                block = tl.trans(tl.load(addresses(features, rows, columns), mask=is_feature, other=0.0))
                if dtype == tl.float32:
                    weight_sum = dot_fp32(block, high, weight_sum)
                elif dtype == tl.bfloat16:
                    weight_sum = dot_fp32(block, low, dot_fp32(block, high, weight_sum))
                else:
                    scaled = dot_fp32(block, high, tl.zeros((job.BLOCK_F, job.BLOCK_M), tl.float32))
                    weight_sum += dot_fp32(block, low, scaled) * fp16_scale
    return weight_sum, bias_sum


@triton.jit
def _gradients(job: GradientsJob, column_block: tl.tensor, group: tl.tensor, inverse_tau: tl.tensor) -> None:
    heads = tl.arange(0, job.BLOCK_M)
    is_head = heads < job.head_count
    columns = tile_indices(column_block, job.BLOCK_F)

    upstream = tl.load(job.loss_grad)
    head_max = tl.load(job.share_stats + heads, mask=is_head, other=0.0)
    share_factor = upstream * tl.load(job.share_stats + 2 * job.head_count + heads, mask=is_head, other=0.0)
    if job.log_share_grad is not ABSENT:
        share_factor += tl.load(job.log_share_grad + heads, mask=is_head, other=0.0)
    share_factor *= inverse_tau * tl.load(job.share_stats + job.head_count + heads, mask=is_head, other=0.0)

    weight_sum = tl.zeros((job.BLOCK_F, job.BLOCK_M), tl.float32)
    bias_sum = tl.zeros((job.BLOCK_N, job.BLOCK_M), tl.float32)
    if job.ranked.data is not ABSENT:
        weight_sum, bias_sum = _rows_backward(
            job, columns, group, job.ranked, job.ranked_grad, job.logit_grads,
            upstream, head_max, share_factor, weight_sum, bias_sum, True, job.RANKED_TILES,
        )  # fmt: skip
    if job.plain.data is not ABSENT:
        weight_sum, bias_sum = _rows_backward(
            job, columns, group, job.plain, job.plain_grad, job.logit_grads + job.plain_offset,
            upstream, head_max, share_factor, weight_sum, bias_sum, False, job.PLAIN_TILES,
        )  # fmt: skip

    outputs = group.to(tl.int64) * job.head_count + heads
    if job.weight_grad is not ABSENT:
        inside = (columns < job.width)[:, None] & is_head[None, :]
        cells = job.weight_grad + outputs[None, :] * job.width + columns[:, None]
        tl.store(cells, narrow(weight_sum, job.weight_grad.dtype.element_ty), mask=inside)
    if job.bias_grad is not ABSENT:
        total = narrow(tl.sum(bias_sum, axis=0), job.bias_grad.dtype.element_ty)
        tl.store(job.bias_grad + outputs, total, mask=is_head & (column_block == 0))


@triton.jit
def gradients_kernel(jobs: tl.tuple, inverse_tau: tl.tensor) -> None:
    """Compute the gradients of each map's features, weight and bias in one fused backward pass.

    Each feature is read once and its gradient written once. The complete logit gradient is recomputed in registers and
    feeds both matrix products, so it is never stored, and no cast copy of it or of the weight is made. For 16-bit
    features it is split into a high and a low part, which keeps close to fp32's accuracy on tensor cores. Each group of
    rows stores its own weight gradient, so there are no atomics.

    Args:
        jobs: a `GradientsJob` for each map.
        inverse_tau: 1 / the softmax's temperature.
    """
    for index in tl.static_range(len(jobs)):
        is_mine, column_block, group = locate(jobs[index].grid, len(jobs))
        if is_mine:
            _gradients(jobs[index], column_block, group, inverse_tau)


def _group_buffer(parameter: Tensor | None, wanted: bool, groups: int) -> Tensor | None:
    """Where a parameter's gradient goes: straight to its own type, or to one fp32 partial per group of rows."""
    if parameter is None or not wanted:
        return None
    if groups == 1:
        return parameter.new_empty(parameter.shape)
    return parameter.new_empty((groups, *parameter.shape), dtype=torch.float32)


def _add_groups(partials: list[Tensor], parameters: list[Tensor], maps: int) -> list[Tensor]:
    """Each parameter's gradient from its partials. One map keeps torch's order of sums, on which runs' bits depend."""
    if maps > 1 and partials:
        return launch_add_groups(partials, parameters)
    return [partial.sum(0).to(parameter.dtype) for partial, parameter in zip(partials, parameters, strict=True)]


def launch_gradients(maps: Sequence[MapBackward], tau: float) -> list[Tensor]:
    """Compute the wanted gradients, map by map and in the order of `MapInputs`. Each map must want at least one."""
    jobs: list[GradientsJob] = []
    gradients: list[Tensor] = []
    grouped: dict[int, Tensor] = {}  # The parameter of each of `gradients` that still has a partial for each group.
    warps = stages = 0
    for inputs, wanted, loss_grad, log_share_grad, saved in maps:
        ranked, plain, is_fp32 = Rows.of(inputs.ranked), Rows.of(inputs.plain), inputs.features.dtype == torch.float32
        rows, heads = saved.logit_grads.shape
        ranked_grad = torch.empty_like(ranked.data) if wanted[0] else None
        plain_grad = torch.empty_like(plain.data) if wanted[1] else None
        gradients += [gradient for gradient in (ranked_grad, plain_grad) if gradient is not None]
        plain_offset = ranked.layout.rows * heads
        if not (wanted[2] or wanted[3]):
            ranked, plain = (ranked if wanted[0] else Rows.of(None)), (plain if wanted[1] else Rows.of(None))

        # Tiles shrink as M grows, to keep the accumulators in registers: bench/kernel_resources.py shows the spills.
        block_m = max(16, power_of_two(heads))
        settings = LAUNCH_SETTINGS["gradients_few_rows" if rows <= FEW_ROWS else "gradients_many_rows"]
        block_n = max(16, min(settings["tile_rows"], settings["tile_cells"] // block_m) // (2 if is_fp32 else 1))
        width = 1 if inputs.weight is None else inputs.weight.shape[1]
        widest = min(64, 4096 // block_m) if is_fp32 else 8192 // block_m
        block_f = max(16, min(settings["tile_features"], widest, power_of_two(width)))
        blocks = ceil_div(width, block_f)
        most_groups = ceil_div(settings["programs"], blocks)
        groups, ranked_tiles, plain_tiles = partition_tiles(ranked, plain, block_n, most_groups)

        buffers = _group_buffer(inputs.weight, wanted[2], groups), _group_buffer(inputs.bias, wanted[3], groups)
        for buffer, parameter in zip(buffers, (inputs.weight, inputs.bias), strict=True):
            if buffer is not None and parameter is not None:
                if groups > 1:
                    grouped[len(gradients)] = parameter
                gradients.append(buffer)
        job = GradientsJob(
            Grid.after(jobs, blocks, groups), ranked, plain, Rows.of(inputs.weight),
            Rows.of(ranked_grad), Rows.of(plain_grad), or_absent(buffers[0]), or_absent(buffers[1]),
            loss_grad, ABSENT if log_share_grad is None else log_share_grad.contiguous(),
            saved.logit_grads, ABSENT if ranked.data is ABSENT else saved.log_probs, saved.share_stats,
            plain_offset, heads, width, *map(constant, (ranked_tiles, plain_tiles, block_n, block_f, block_m)),
        )  # fmt: skip
        jobs.append(job)
        warps = max(warps, settings["warps"] if block_m <= 32 else 8)
        stages = min(stages or settings["stages"], settings["stages"])  # The fewest, which every map has room for.

    gradients_kernel[launch_grid(jobs)](tuple(jobs), 1 / tau, num_warps=warps, num_stages=stages)
    totals = _add_groups([gradients[index] for index in grouped], list(grouped.values()), len(maps))
    for index, total in zip(grouped, totals, strict=True):
        gradients[index] = total
    return gradients
