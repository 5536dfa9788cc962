"""The backward pass. A program owns a block of columns: it reads those features once and writes their gradient once.

The shares' gradient and the upstream gradient are applied here, in fp32, to the forward pass's logit gradients.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.tiles import (
    Layout,
    Rows,
    addresses,
    ceil_div,
    dot_fp32,
    load_weight,
    narrow,
    partition_tiles,
    power_of_two,
    tile_indices,
)

FEW_ROWS = 512


class Gradients(NamedTuple):
    """The gradient of each input, or None where it was not asked for."""

    ranked: Tensor | None
    plain: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@triton.jit
def _split_high_low(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Split fp32 `x` into two 16-bit tiles, its rounding and the rest, whose sum has twice the digits of one."""
    high = narrow(x, dtype)
    return high, narrow(x - high.to(tl.float32), dtype)


@triton.jit
def _rows_backward(
    features: tl.tensor,
    layout: Layout,
    grad: tl.tensor,
    grad_layout: Layout,
    logit_grads: tl.tensor,
    log_probs: tl.tensor,
    upstream: tl.tensor,
    head_max: tl.tensor,
    share_factor: tl.tensor,
    weight: tl.tensor,
    weight_layout: Layout,
    weight_sum: tl.tensor,
    bias_sum: tl.tensor,
    head_count: tl.tensor,
    width: tl.tensor,
    WEIGHT_GRAD: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store `grad`, the gradient of one set's `features`, and return `weight_sum` and `bias_sum` with its rows added.

    `upstream` is the loss's gradient. A log probability's gradient, over tau, is its head's `share_factor` times
    `exp(log_prob - head_max)`; `log_probs` is None for rows that have no part in the shares. `WEIGHT_GRAD` says
    whether the weight's gradient is wanted, and `TILES` is the row tiles to take. The rest is as in `gradients_kernel`.
    """
    dtype: tl.constexpr = features.dtype.element_ty
    heads = tl.arange(0, BLOCK_M)
    columns = tile_indices(tl.program_id(0), BLOCK_F)
    if weight is not None:
        rounded_weight = load_weight(weight, weight_layout, heads, columns, width, dtype)
    for tile in range(TILES):
        rows = tile_indices(tl.program_id(1) * TILES + tile, BLOCK_N)
        is_row = (rows < layout.rows)[:, None]
        is_logit, is_feature = is_row & (heads < head_count)[None, :], is_row & (columns < width)[None, :]
        cells = rows[:, None] * head_count + heads[None, :]

        logit_grad = upstream * tl.load(logit_grads + cells, mask=is_logit, other=0.0)
        if log_probs is not None:
            log_prob = tl.where(is_logit, tl.load(log_probs + cells, mask=is_logit, other=0.0), float("-inf"))
            # Backward through logsumexp down the rows, then log softmax along them. With the head's maximum
            # subtracted, the first does not underflow however small the share is.
            log_prob_grad = share_factor[None, :] * tl.exp(log_prob - head_max[None, :])
            logit_grad += log_prob_grad - tl.exp(log_prob) * tl.sum(log_prob_grad, axis=1)[:, None]
        bias_sum += logit_grad

        if weight is None:
            tl.store(addresses(grad, grad_layout, rows, heads), narrow(logit_grad, dtype), mask=is_logit)
        else:
            if dtype == tl.float32:
                high = logit_grad
            elif dtype == tl.bfloat16:
                high, low = _split_high_low(logit_grad, dtype)
            else:
                # The gradients of a large batch lie under fp16's range, so the products use a scaled tile.
                fp16_scale = tl.maximum(tl.max(tl.abs(logit_grad)), 1e-30) / 1024.0
                high, low = _split_high_low(logit_grad / fp16_scale, dtype)

            if grad is not None:
                block_grad = dot_fp32(high, rounded_weight, tl.zeros((BLOCK_N, BLOCK_F), tl.float32))
                if dtype != tl.float32:
                    block_grad = dot_fp32(low, rounded_weight, block_grad)
                if dtype == tl.float16:
                    block_grad *= fp16_scale
                tl.store(addresses(grad, grad_layout, rows, columns), narrow(block_grad, dtype), mask=is_feature)

            if WEIGHT_GRAD:
                block = tl.trans(tl.load(addresses(features, layout, rows, columns), mask=is_feature, other=0.0))
                if dtype == tl.float32:
                    weight_sum = dot_fp32(block, high, weight_sum)
                elif dtype == tl.bfloat16:
                    weight_sum = dot_fp32(block, low, dot_fp32(block, high, weight_sum))
                else:
                    scaled = dot_fp32(block, high, tl.zeros((BLOCK_F, BLOCK_M), tl.float32))
                    weight_sum += dot_fp32(block, low, scaled) * fp16_scale
    return weight_sum, bias_sum


@triton.jit
def gradients_kernel(
    ranked: tl.tensor,
    ranked_layout: Layout,
    plain: tl.tensor,
    plain_layout: Layout,
    ranked_grad: tl.tensor,
    ranked_grad_layout: Layout,
    plain_grad: tl.tensor,
    plain_grad_layout: Layout,
    weight: tl.tensor,
    weight_layout: Layout,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    loss_grad: tl.tensor,
    log_share_grad: tl.tensor,
    logit_grads: tl.tensor,
    plain_offset: tl.tensor,
    log_probs: tl.tensor,
    share_stats: tl.tensor,
    inverse_tau: tl.tensor,
    head_count: tl.tensor,
    width: tl.tensor,
    RANKED_TILES: tl.constexpr,
    PLAIN_TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Compute the features', weight's and bias's gradients in one fused backward pass.

    The grid is (blocks of F, groups of rows). Each feature is read once and its gradient written once. The complete
    logit gradient is recomputed in registers and feeds both matrix products, so it is never stored, and no cast copy
    of it or of the weight is made. For 16-bit features it is split into a high and a low part, which keeps close to
    fp32's accuracy on tensor cores. Each group stores its own weight gradient, so there are no atomics.

    Args:
        ranked, plain: the features of the rows with experts and of those without. None skips a set.
        ranked_grad, plain_grad: outputs, their gradients. None where one is not wanted.
        weight: `[M, F]`, or None when the features are the logits.
        ranked_layout, plain_layout, ranked_grad_layout, plain_grad_layout, weight_layout: row counts and strides.
        weight_grad, bias_grad: outputs, `[groups, M, F]` and `[groups, M]`. None where one is not wanted.
        loss_grad: 0-dim, the upstream gradient of the loss.
        log_share_grad: `[M]`, the upstream gradient of the log share, or None.
        logit_grads, log_probs, share_stats: what the forward pass saved; see `terms.Outputs`.
        plain_offset: the elements of `logit_grads` that come before its first plain row.
        inverse_tau: 1 / the softmax's temperature.
        head_count, width: M and F.
        RANKED_TILES, PLAIN_TILES: the row tiles of each set that a program takes.
        BLOCK_N, BLOCK_F, BLOCK_M: a tile's rows, features and heads.
    """
    heads = tl.arange(0, BLOCK_M)
    is_head = heads < head_count
    columns = tile_indices(tl.program_id(0), BLOCK_F)

    upstream = tl.load(loss_grad)
    head_max = tl.load(share_stats + heads, mask=is_head, other=0.0)
    share_factor = upstream * tl.load(share_stats + 2 * head_count + heads, mask=is_head, other=0.0)
    if log_share_grad is not None:
        share_factor += tl.load(log_share_grad + heads, mask=is_head, other=0.0)
    share_factor *= inverse_tau * tl.load(share_stats + head_count + heads, mask=is_head, other=0.0)

    weight_sum = tl.zeros((BLOCK_F, BLOCK_M), tl.float32)
    bias_sum = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if ranked is not None:
        weight_sum, bias_sum = _rows_backward(
            ranked, ranked_layout, ranked_grad, ranked_grad_layout, logit_grads, log_probs,
            upstream, head_max, share_factor, weight, weight_layout, weight_sum, bias_sum, head_count, width,
            weight_grad is not None, RANKED_TILES, BLOCK_N, BLOCK_F, BLOCK_M,
        )  # fmt: skip
    if plain is not None:
        weight_sum, bias_sum = _rows_backward(
            plain, plain_layout, plain_grad, plain_grad_layout, logit_grads + plain_offset, None,
            upstream, head_max, share_factor, weight, weight_layout, weight_sum, bias_sum, head_count, width,
            weight_grad is not None, PLAIN_TILES, BLOCK_N, BLOCK_F, BLOCK_M,
        )  # fmt: skip

    outputs = tl.program_id(1).to(tl.int64) * head_count + heads
    if weight_grad is not None:
        inside = (columns < width)[:, None] & is_head[None, :]
        cells = weight_grad + outputs[None, :] * width + columns[:, None]
        tl.store(cells, narrow(weight_sum, weight_grad.dtype.element_ty), mask=inside)
    if bias_grad is not None:
        total = narrow(tl.sum(bias_sum, axis=0), bias_grad.dtype.element_ty)
        tl.store(bias_grad + outputs, total, mask=is_head & (tl.program_id(0) == 0))


def _group_buffer(parameter: Tensor | None, wanted: bool, groups: int) -> Tensor | None:
    """Where a parameter's gradient goes: straight to its own type, or to one fp32 partial per group of rows."""
    if parameter is None or not wanted:
        return None
    if groups == 1:
        return parameter.new_empty(parameter.shape)
    return parameter.new_empty((groups, *parameter.shape), dtype=torch.float32)


def _add_groups(buffer: Tensor | None, parameter: Tensor | None, groups: int) -> Tensor | None:
    """The second stage of the reduction: add the groups' partial gradients, and cast to the parameter's type."""
    if buffer is None or parameter is None or groups == 1:
        return buffer
    return buffer.sum(0).to(parameter.dtype)


def launch_gradients(
    ranked: Rows,
    plain: Rows,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
    *,
    dtype: torch.dtype,
    loss_grad: Tensor,
    log_share_grad: Tensor | None,
    logit_grads: Tensor,
    log_probs: Tensor,
    share_stats: Tensor,
    inverse_tau: float,
) -> Gradients:
    """Compute the gradients that `wanted` marks, in the order of `Gradients`, for features of type `dtype`.

    `gradients_kernel` describes the other arguments.
    """
    rows, heads = logit_grads.shape
    ranked_grad, plain_grad = (
        torch.empty_like(source.data) if source.data is not None and want else None
        for source, want in ((ranked, wanted[0]), (plain, wanted[1]))
    )
    plain_offset = ranked.layout.rows * heads
    if not (wanted[2] or wanted[3]):
        ranked, plain = (ranked if wanted[0] else Rows.of(None)), (plain if wanted[1] else Rows.of(None))

    # Tiles shrink as M grows, to keep the accumulators in registers: bench/kernel_resources.py shows the spills.
    block_m = max(16, power_of_two(heads))
    settings = LAUNCH_SETTINGS["gradients_few_rows" if rows <= FEW_ROWS else "gradients_many_rows"]
    block_n = max(16, settings["tile_cells"] // (2 if dtype == torch.float32 else 1) // block_m)
    width = 1 if weight is None else weight.shape[1]
    widest = min(64, 4096 // block_m) if dtype == torch.float32 else 8192 // block_m
    block_f = max(16, min(settings["tile_features"], widest, power_of_two(width)))
    blocks = ceil_div(width, block_f)
    most_groups = ceil_div(settings["programs"], blocks)
    groups, ranked_tiles, plain_tiles = partition_tiles(ranked, plain, block_n, most_groups)

    weight_grad, bias_grad = _group_buffer(weight, wanted[2], groups), _group_buffer(bias, wanted[3], groups)
    gradients_kernel[(blocks, groups)](
        *ranked, *plain, *Rows.of(ranked_grad), *Rows.of(plain_grad), *Rows.of(weight), weight_grad, bias_grad,
        loss_grad, None if log_share_grad is None else log_share_grad.contiguous(),
        logit_grads, plain_offset, None if ranked.data is None else log_probs, share_stats,
        inverse_tau, heads, width,
        RANKED_TILES=ranked_tiles, PLAIN_TILES=plain_tiles, BLOCK_N=block_n, BLOCK_F=block_f, BLOCK_M=block_m,
        num_warps=settings["warps"] if block_m <= 32 else 8, num_stages=settings["stages"],
    )  # fmt: skip
    return Gradients(
        ranked_grad, plain_grad, _add_groups(weight_grad, weight, groups), _add_groups(bias_grad, bias, groups)
    )
