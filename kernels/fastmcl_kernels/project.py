"""Features times the heads' weight. One launch reads both sets of rows once and casts the weight as it loads."""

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
    power_of_two,
    tile_indices,
)

MANY_ROWS = 2048


@triton.jit
def _project_tile(
    features: tl.tensor,
    layout: Layout,
    tile: tl.tensor,
    weight: tl.tensor,
    weight_layout: Layout,
    width: tl.tensor,
    logits: tl.tensor,
    STEPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Store the partial logits of row tile number `tile` of `features`. The rest is as in `project_kernel`."""
    rows = tile_indices(tile, BLOCK_N)
    heads = tl.arange(0, BLOCK_M)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(STEPS):
        columns = tile_indices(tl.program_id(1) * STEPS + step, BLOCK_F)
        inside = (rows < layout.rows)[:, None] & (columns < width)[None, :]
        block = tl.load(addresses(features, layout, rows, columns), mask=inside, other=0.0)
        rounded = load_weight(weight, weight_layout, heads, columns, width, features.dtype.element_ty)
        total = dot_fp32(block, tl.trans(rounded), total)
    inside = (rows < layout.rows)[:, None] & (heads < weight_layout.rows)[None, :]
    tl.store(logits + rows[:, None] * weight_layout.rows + heads[None, :], total, mask=inside)


@triton.jit
def project_kernel(
    ranked: tl.tensor,
    ranked_layout: Layout,
    plain: tl.tensor,
    plain_layout: Layout,
    weight: tl.tensor,
    weight_layout: Layout,
    width: tl.tensor,
    logits: tl.tensor,
    split_stride: tl.tensor,
    plain_offset: tl.tensor,
    STEPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Multiply both sets of rows by the heads' weight: a split-K matrix product, accumulated in fp32.

    The grid is (row tiles, splits of F). Each feature is read once. The weight is cast in registers and the two sets
    are read where they lie, which saves writing and reading back a cast weight and a concatenated batch. Each split
    stores its own partial logits, which `terms_kernel` adds as it loads them, so there are no atomics.

    Args:
        ranked, plain: the features of the rows with experts and of those without. Either may be None.
        ranked_layout, plain_layout: their row counts and strides.
        weight, weight_layout: the `[M, F]` weight and its strides.
        width: F, the number of features in a row.
        logits: output, fp32 `[splits, ranked + plain rows, M]`, without the bias.
        split_stride: the elements of `logits` in one split.
        plain_offset: the elements of a split that come before its first plain row.
        STEPS: the blocks of `BLOCK_F` features in one split.
        BLOCK_N, BLOCK_F, BLOCK_M: a tile's rows, features and heads.
    """
    tile = tl.program_id(0)
    ranked_tiles = tl.cdiv(ranked_layout.rows, BLOCK_N)
    logits += tl.program_id(1).to(tl.int64) * split_stride
    # The outer tests are settled at compile time, the inner ones at run time.
    if ranked is not None:  # noqa: SIM102
        if tile < ranked_tiles:
            _project_tile(
                ranked, ranked_layout, tile, weight, weight_layout, width, logits,
                STEPS, BLOCK_N, BLOCK_F, BLOCK_M,
            )  # fmt: skip
    if plain is not None:  # noqa: SIM102
        if tile >= ranked_tiles:
            _project_tile(
                plain, plain_layout, tile - ranked_tiles, weight, weight_layout, width, logits + plain_offset,
                STEPS, BLOCK_N, BLOCK_F, BLOCK_M,
            )  # fmt: skip


def launch_project(ranked: Rows, plain: Rows, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return fp32 `[splits, ranked + plain rows, M]`, whose sum over the splits is the logits without their bias."""
    heads, width = weight.shape
    rows = ranked.layout.rows + plain.layout.rows
    block_m = max(16, power_of_two(heads))
    settings = LAUNCH_SETTINGS["project_many_rows" if rows >= MANY_ROWS else "project_few_rows"]
    block_n = settings["tile_rows"]
    # The weight tile is the largest thing in shared memory, and fp32 products unroll into scalar instructions.
    widest = 32 if dtype == torch.float32 else min(settings["tile_features"], 8192 // block_m)
    block_f = max(16, min(widest, power_of_two(width)))

    tiles = ceil_div(ranked.layout.rows, block_n) + ceil_div(plain.layout.rows, block_n)
    blocks = ceil_div(width, block_f)
    steps = ceil_div(blocks, min(settings["most_splits"], ceil_div(settings["programs"], tiles)))
    splits = ceil_div(blocks, steps)

    logits = torch.empty((splits, rows, heads), dtype=torch.float32, device=weight.device)
    project_kernel[(tiles, splits)](
        *ranked, *plain, *Rows.of(weight), width, logits, rows * heads, ranked.layout.rows * heads,
        STEPS=steps, BLOCK_N=block_n, BLOCK_F=block_f, BLOCK_M=block_m,
        num_warps=settings["warps"] if block_m <= 64 else 8, num_stages=settings["stages"],
    )  # fmt: skip
    return logits
