"""Features times the heads' weight. One launch reads every set of rows once and casts the weights as it loads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.maps import MapInputs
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
    power_of_two,
    tile_indices,
)

MANY_ROWS = 2048


class ProjectJob(NamedTuple):
    """One feature map's arguments to `project_kernel`."""

    grid: Grid
    """Row tiles across, and splits of F down."""
    ranked: Rows
    plain: Rows
    weight: Rows
    width: int
    """F, the number of features in a row."""
    logits: Tensor
    """Output, fp32 `[splits, ranked + plain rows, M]`, without the bias."""
    split_stride: int
    """The elements of `logits` in one split."""
    plain_offset: int
    """The elements of a split that come before its first plain row."""
    STEPS: tl.constexpr
    """The blocks of `BLOCK_F` features in one split."""
    BLOCK_N: tl.constexpr
    BLOCK_F: tl.constexpr
    BLOCK_M: tl.constexpr
    """A tile has `BLOCK_N` rows, `BLOCK_F` features and `BLOCK_M` heads."""


@triton.jit
def _project_tile(job: ProjectJob, features: Rows, tile: tl.tensor, split: tl.tensor, logits: tl.tensor) -> None:
    """Store at `logits` one split's partial logits, for row tile number `tile` of `features`."""
    rows = tile_indices(tile, job.BLOCK_N)
    heads = tl.arange(0, job.BLOCK_M)
    is_row = (rows < features.layout.rows)[:, None]
    total = tl.zeros((job.BLOCK_N, job.BLOCK_M), tl.float32)
    for step in range(job.STEPS):
        columns = tile_indices(split * job.STEPS + step, job.BLOCK_F)
        block = tl.load(addresses(features, rows, columns), mask=is_row & (columns < job.width)[None, :], other=0.0)
        rounded = load_weight(job.weight, heads, columns, job.width, features.data.dtype.element_ty)
        total = dot_fp32(block, tl.trans(rounded), total)
    inside = is_row & (heads < job.weight.layout.rows)[None, :]
    tl.store(logits + rows[:, None] * job.weight.layout.rows + heads[None, :], total, mask=inside)


@triton.jit
def _project(job: ProjectJob, tile: tl.tensor, split: tl.tensor) -> None:
    ranked_tiles = tl.cdiv(job.ranked.layout.rows, job.BLOCK_N)
    logits = job.logits + split.to(tl.int64) * job.split_stride
    # The outer tests are settled at compile time, the inner ones at run time.
    if job.ranked.data is not ABSENT:  # noqa: SIM102
        if tile < ranked_tiles:
            _project_tile(job, job.ranked, tile, split, logits)
    if job.plain.data is not ABSENT:  # noqa: SIM102
        if tile >= ranked_tiles:
            _project_tile(job, job.plain, tile - ranked_tiles, split, logits + job.plain_offset)


@triton.jit
def project_kernel(jobs: tl.tuple) -> None:
    """Multiply each map's rows by its heads' weight: a split-K matrix product, accumulated in fp32.

    `jobs` has a `ProjectJob` for each map.

    Each feature is read once. The weight is cast in registers and the two sets of rows are read where they lie, which
    saves writing and reading back a cast weight and a concatenated batch. Each split stores its own partial logits,
    which `terms_kernel` adds as it loads them, so there are no atomics.
    """
    for index in tl.static_range(len(jobs)):
        is_mine, tile, split = locate(jobs[index].grid, len(jobs))
        if is_mine:
            _project(jobs[index], tile, split)


def launch_project(maps: Sequence[MapInputs]) -> list[Tensor | None]:
    """For each map, fp32 `[splits, ranked + plain rows, M]`, whose sum over the splits is the logits without bias.

    A map with no weight gives None.
    """
    jobs: list[ProjectJob] = []
    results: list[Tensor | None] = []
    warps = stages = 0
    for inputs in maps:
        if inputs.weight is None:
            results.append(None)
            continue
        ranked, plain = Rows.of(inputs.ranked), Rows.of(inputs.plain)
        heads, width = inputs.weight.shape
        rows = ranked.layout.rows + plain.layout.rows
        block_m = max(16, power_of_two(heads))
        settings = LAUNCH_SETTINGS["project_many_rows" if rows >= MANY_ROWS else "project_few_rows"]
        block_n = settings["tile_rows"]
        # The weight tile is the largest thing in shared memory, and fp32 products unroll into scalar instructions.
        widest = 32 if inputs.features.dtype == torch.float32 else min(settings["tile_features"], 8192 // block_m)
        block_f = max(16, min(widest, power_of_two(width)))

        tiles = ceil_div(ranked.layout.rows, block_n) + ceil_div(plain.layout.rows, block_n)
        blocks = ceil_div(width, block_f)
        steps = ceil_div(blocks, min(settings["most_splits"], ceil_div(settings["programs"], tiles)))
        splits = ceil_div(blocks, steps)

        logits = torch.empty((splits, rows, heads), dtype=torch.float32, device=inputs.weight.device)
        results.append(logits)
        job = ProjectJob(
            Grid.after(jobs, tiles, splits), ranked, plain, Rows.of(inputs.weight), width, logits, rows * heads,
            ranked.layout.rows * heads, *map(constant, (steps, block_n, block_f, block_m)),
        )  # fmt: skip
        jobs.append(job)
        warps = max(warps, settings["warps"] if block_m <= 64 else 8)
        stages = min(stages or settings["stages"], settings["stages"])  # The fewest, which every map has room for.
    if jobs:
        project_kernel[launch_grid(jobs)](tuple(jobs), num_warps=warps, num_stages=stages)
    return results
