"""How the kernels share out their programs, and address, round and multiply tiles of rows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
_EMULATE_BF16 = tl.constexpr(INTERPRETED)
ABSENT = tl.constexpr(False)
"""In place of a tensor inside a tuple, where Triton 3.6 cannot compile None."""
constant = functools.lru_cache(maxsize=None, typed=True)(lambda value: tl.constexpr(value))
"""A compile-time value inside a tuple. Equal ones are one object, which Triton's cache of builds compares quickly."""


class Layout(NamedTuple):
    """The shape and strides of a set of rows. Row `r` is position `r % positions` of sample `r // positions`."""

    rows: int
    positions: int
    sample_stride: int
    column_stride: int
    position_stride: int


class Rows(NamedTuple):
    """A set of rows as a kernel sees it. An absent set has no rows, and its data is `ABSENT`."""

    data: tl.tensor
    layout: Layout

    @staticmethod
    def of(tensor: Tensor | None) -> "Rows":
        """Describe `[N, C]` or `[N, C, positions]`, with any strides."""
        if tensor is None:
            return Rows(ABSENT, Layout(0, 1, 0, 0, 0))
        if tensor.ndim == 2:
            return Rows(tensor, Layout(tensor.shape[0], 1, tensor.stride(0), tensor.stride(1), 0))
        samples, _, positions = tensor.shape
        return Rows(tensor, Layout(samples * positions, positions, *tensor.stride()))


class Grid(NamedTuple):
    """The programs of a launch that work on one feature map: `first` to `end - 1`, in rows of `across`."""

    first: int
    end: int
    across: int

    @staticmethod
    def after(earlier: Sequence[Any], across: int, down: int = 1) -> "Grid":
        """The `across × down` programs that follow those of the `earlier` jobs, each of which has a `grid`."""
        first = earlier[-1].grid.end if earlier else 0
        return Grid(first, first + across * down, across)


def launch_grid(jobs: Sequence[Any]) -> tuple[int, ...]:
    """Several jobs' programs lie end to end. A single job keeps its two axes, which spares it `locate`'s division."""
    grid = jobs[-1].grid
    return (grid.across, grid.end // grid.across) if len(jobs) == 1 else (grid.end,)


def or_absent(tensor: Tensor | None) -> Tensor | tl.constexpr:
    return ABSENT if tensor is None else tensor


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(count: int, size: int) -> int:
    """Divide, rounding up."""
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    """The smallest power of two that is not below `at_least`."""
    return 1 << max(at_least - 1, 0).bit_length()


def partition_tiles(ranked: Rows, plain: Rows, block_rows: int, programs: int) -> tuple[int, int, int]:
    """Divide the row tiles among at most `programs`: (programs used, ranked tiles each, plain tiles each).

    The tile counts are compile-time loop bounds, so they are rounded to powers of two to keep recompiles rare.
    """
    tiles = [ceil_div(rows.layout.rows, block_rows) for rows in (ranked, plain)]
    each = [power_of_two(ceil_div(count, programs)) for count in tiles]
    return max(ceil_div(tiles[0], each[0]), ceil_div(tiles[1], each[1])), each[0], each[1]


@triton.jit
def locate(grid: Grid, JOBS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether this program, of a launch for `JOBS` jobs, is one of `grid`'s, and then its place across and down."""
    if JOBS == 1:
        inside, across, down = True, tl.program_id(0), tl.program_id(1)
    else:
        program = tl.program_id(0) - grid.first
        inside, across, down = (
            (program >= 0) & (tl.program_id(0) < grid.end),
            program % grid.across,
            program // grid.across,
        )
    return inside, across, down


@triton.jit
def tile_indices(tile: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The `BLOCK` indices that tile number `tile` covers, as int64 for offsets past 2**31."""
    return tl.cast(tile, tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def addresses(source: Rows, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers to the `[rows, columns]` tile of `source`."""
    samples, positions = rows // source.layout.positions, rows % source.layout.positions
    starts = samples * source.layout.sample_stride + positions * source.layout.position_stride
    return source.data + starts[:, None] + columns.to(tl.int64)[None, :] * source.layout.column_stride


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 `x` to the nearest `dtype`, ties to even.

    The interpreter would truncate to bf16, so there the bits are rounded by hand.
    """
    if _EMULATE_BF16 and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def dot_fp32(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, accumulated in fp32 and never through TF32."""
    if _EMULATE_BF16:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load_weight(weight: Rows, heads: tl.tensor, columns: tl.tensor, width: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Load the `[heads, columns]` tile of the `[M, width]` weight, rounded to `dtype` and zero past its edges."""
    inside = (heads < weight.layout.rows)[:, None] & (columns < width)[None, :]
    tile = tl.load(addresses(weight, heads.to(tl.int64), columns), mask=inside, other=0.0)
    return narrow(tile.to(tl.float32), dtype)
