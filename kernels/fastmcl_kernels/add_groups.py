"""The second stage of the weights' and biases' gradients: add up what each group of rows gave."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.tiles import Grid, ceil_div, launch_grid, locate, narrow, tile_indices

BLOCK = 64


class AddJob(NamedTuple):
    """One parameter's arguments to `add_groups_kernel`."""

    grid: Grid
    """Blocks of its values."""
    partials: Tensor
    """fp32 `[groups, size]`."""
    groups: int
    size: int
    total: tl.tensor
    """Output, `[size]`."""


@triton.jit
def _add_groups(job: AddJob, block: tl.tensor, BLOCK_G: tl.constexpr, BLOCK: tl.constexpr) -> None:
    values = tile_indices(block, BLOCK)
    sums = tl.zeros((BLOCK_G, BLOCK), tl.float32)
    tile = 0
    while tile * BLOCK_G < job.groups:
        groups = tile_indices(tile, BLOCK_G)[:, None]
        inside = (groups < job.groups) & (values < job.size)[None, :]
        sums += tl.load(job.partials + groups * job.size + values[None, :], mask=inside, other=0.0)
        tile += 1
    tl.store(job.total + values, narrow(tl.sum(sums, axis=0), job.total.dtype.element_ty), mask=values < job.size)


@triton.jit
def add_groups_kernel(jobs: tl.tuple, BLOCK_G: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Sum each `AddJob`'s partials over their groups, in fp32 and in a fixed order, in `[BLOCK_G, BLOCK]` tiles."""
    for index in tl.static_range(len(jobs)):
        is_mine, block, _ = locate(jobs[index].grid, len(jobs))
        if is_mine:
            _add_groups(jobs[index], block, BLOCK_G, BLOCK)


def launch_add_groups(partials: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each parameter's gradient in its own type, from its contiguous fp32 `[groups, *shape]` partials."""
    jobs: list[AddJob] = []
    for partial, parameter in zip(partials, parameters, strict=True):
        size = parameter.numel()
        grid = Grid.after(jobs, ceil_div(size, BLOCK))
        jobs.append(AddJob(grid, partial, len(partial), size, parameter.new_empty(parameter.shape)))
    settings = LAUNCH_SETTINGS["finish"]
    add_groups_kernel[launch_grid(jobs)](
        tuple(jobs), BLOCK_G=settings["tile_cells"] // BLOCK, BLOCK=BLOCK, num_warps=settings["warps"]
    )
    return [job.total for job in jobs]
