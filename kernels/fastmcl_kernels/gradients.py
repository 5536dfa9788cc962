"""The backward pass. A program owns a block of columns: it reads those features once and writes their gradient once.

The balance term's slope and the upstream gradient are applied here, in fp32, to the slopes that the forward pass left.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.tiles import (
    FULL_GRID,
    Layout,
    Rows,
    addresses,
    ceil_div,
    load_weight,
    narrow,
    power_of_two,
    product,
    share_tiles,
    tile_indices,
)

# Up to here a program walks every row itself, which saves the launches that add partial weight gradients.
SINGLE_GROUP_ROWS = 512


class Gradients(NamedTuple):
    ranked: Tensor | None
    plain: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@triton.jit
def _two_halves(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two 16-bit tiles whose sum holds twice the digits of one, so that tensor cores lose next to nothing."""
    high = narrow(x, dtype)
    return high, narrow(x - high.to(tl.float32), dtype)


@triton.jit
def _rows_backward(
    features: tl.tensor,
    layout: Layout,
    grad: tl.tensor,
    grad_layout: Layout,
    slopes: tl.tensor,
    log_choice: tl.tensor,
    upstream: tl.tensor,
    peak: tl.tensor,
    pull: tl.tensor,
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

        slope = upstream * tl.load(slopes + cells, mask=is_logit, other=0.0)
        if log_choice is not None:
            choice = tl.where(is_logit, tl.load(log_choice + cells, mask=is_logit, other=0.0), float("-inf"))
            # A row's part of a head's share never underflows, however small the share is.
            pulled = pull[None, :] * tl.exp(choice - peak[None, :])
            slope += pulled - tl.exp(choice) * tl.sum(pulled, axis=1)[:, None]
        bias_sum += slope

        if weight is None:
            tl.store(addresses(grad, grad_layout, rows, heads), narrow(slope, dtype), mask=is_logit)
        else:
            if dtype == tl.float32:
                high = slope
            elif dtype == tl.bfloat16:
                high, low = _two_halves(slope, dtype)
            else:
                # Slopes of a large batch lie under fp16's range, so the tile is scaled up for its products.
                unit = tl.maximum(tl.max(tl.abs(slope)), 1e-30) / 1024.0
                high, low = _two_halves(slope / unit, dtype)

            if grad is not None:
                block_grad = product(high, rounded_weight, tl.zeros((BLOCK_N, BLOCK_F), tl.float32))
                if dtype != tl.float32:
                    block_grad = product(low, rounded_weight, block_grad)
                if dtype == tl.float16:
                    block_grad *= unit
                tl.store(addresses(grad, grad_layout, rows, columns), narrow(block_grad, dtype), mask=is_feature)

            if WEIGHT_GRAD:
                block = tl.trans(tl.load(addresses(features, layout, rows, columns), mask=is_feature, other=0.0))
                if dtype == tl.float32:
                    weight_sum = product(block, high, weight_sum)
                elif dtype == tl.bfloat16:
                    weight_sum = product(block, low, product(block, high, weight_sum))
                else:
                    scaled = product(block, high, tl.zeros((BLOCK_F, BLOCK_M), tl.float32))
                    weight_sum += product(block, low, scaled) * unit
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
    share_grad: tl.tensor,
    slopes: tl.tensor,
    plain_offset: tl.tensor,
    log_choice: tl.tensor,
    balance: tl.tensor,
    inverse_tau: tl.tensor,
    head_count: tl.tensor,
    width: tl.tensor,
    RANKED_TILES: tl.constexpr,
    PLAIN_TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    heads = tl.arange(0, BLOCK_M)
    is_head = heads < head_count
    columns = tile_indices(tl.program_id(0), BLOCK_F)

    upstream = tl.load(loss_grad)
    peak = tl.load(balance + heads, mask=is_head, other=0.0)
    pull = upstream * tl.load(balance + 2 * head_count + heads, mask=is_head, other=0.0)
    if share_grad is not None:
        pull += tl.load(share_grad + heads, mask=is_head, other=0.0)
    pull *= inverse_tau * tl.load(balance + head_count + heads, mask=is_head, other=0.0)

    weight_sum = tl.zeros((BLOCK_F, BLOCK_M), tl.float32)
    bias_sum = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if ranked is not None:
        weight_sum, bias_sum = _rows_backward(
            ranked, ranked_layout, ranked_grad, ranked_grad_layout, slopes, log_choice, upstream, peak, pull,
            weight, weight_layout, weight_sum, bias_sum, head_count, width,
            weight_grad is not None, RANKED_TILES, BLOCK_N, BLOCK_F, BLOCK_M,
        )  # fmt: skip
    if plain is not None:
        weight_sum, bias_sum = _rows_backward(
            plain, plain_layout, plain_grad, plain_grad_layout, slopes + plain_offset, None, upstream, peak, pull,
            weight, weight_layout, weight_sum, bias_sum, head_count, width,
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
    share_grad: Tensor | None,
    slopes: Tensor,
    log_choice: Tensor,
    balance: Tensor,
    inverse_tau: float,
) -> Gradients:
    """Compute the gradients that `wanted` marks, in the order of `Gradients`."""
    rows, heads = slopes.shape
    ranked_grad, plain_grad = (
        torch.empty_like(source.data) if source.data is not None and want else None
        for source, want in ((ranked, wanted[0]), (plain, wanted[1]))
    )
    plain_offset = ranked.layout.rows * heads
    if not (wanted[2] or wanted[3]):
        ranked, plain = (ranked if wanted[0] else Rows.of(None)), (plain if wanted[1] else Rows.of(None))

    # Tiles shrink as M grows, to keep the accumulators in registers: bench/kernel_resources.py shows the spills.
    block_m = max(16, power_of_two(heads))
    block_n = max(16, (512 if dtype == torch.float32 else 1024) // block_m)
    width = 1 if weight is None else weight.shape[1]
    widest = 128 if rows > SINGLE_GROUP_ROWS and dtype != torch.float32 else 64
    block_f = max(16, min(widest, (4096 if dtype == torch.float32 else 8192) // block_m, power_of_two(width)))
    blocks = ceil_div(width, block_f)
    most_groups = 1 if rows <= SINGLE_GROUP_ROWS else ceil_div(FULL_GRID, blocks)
    groups, ranked_tiles, plain_tiles = share_tiles(ranked, plain, block_n, most_groups)

    weight_grad, bias_grad = _group_buffer(weight, wanted[2], groups), _group_buffer(bias, wanted[3], groups)
    gradients_kernel[(blocks, groups)](
        *ranked, *plain, *Rows.of(ranked_grad), *Rows.of(plain_grad), *Rows.of(weight), weight_grad, bias_grad,
        loss_grad, None if share_grad is None else share_grad.contiguous(),
        slopes, plain_offset, None if ranked.data is None else log_choice, balance, inverse_tau, heads, width,
        RANKED_TILES=ranked_tiles, PLAIN_TILES=plain_tiles, BLOCK_N=block_n, BLOCK_F=block_f, BLOCK_M=block_m,
        num_warps=4 if block_m <= 32 and block_f <= 64 else 8, num_stages=2,
    )  # fmt: skip
    return Gradients(
        ranked_grad, plain_grad, _add_groups(weight_grad, weight, groups), _add_groups(bias_grad, bias, groups)
    )
