"""StyleGAN2's [1, 3, 3, 1] filter on channels-last activations, which may also halve or double them.

A row of an image is one run of `width × channels` values, so three channels fill a block as well as 512 do. The filter
is separable: a program walks down a strip of rows, filters each input row across once, and keeps the last few in
registers for the pass down. An output then costs about five loads, not sixteen.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.tiles import ceil_div, narrow, power_of_two


@triton.jit
def _across(
    image: tl.tensor,
    row: tl.tensor,
    cells: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DOUBLES: tl.constexpr,
) -> tl.tensor:
    """One input row, filtered across, at those `cells` of an output row. Beyond the image it is zero."""
    column, channel = cells // CHANNELS, cells % CHANNELS
    total = tl.zeros(cells.shape, tl.float32)
    for tap in tl.static_range(2 if DOUBLES else 4):
        if DOUBLES:  # The nearer input weighs 3, and the one on its other side 1.
            source, weight = column // 2 + tap * (column % 2 * 2 - 1), 3 - 2 * tap
        else:
            source, weight = column * STRIDE + (tap - PADDING), 1 + tap * (3 - tap)
        inside = (row >= 0) & (row < height) & (source >= 0) & (source < width)
        values = tl.load(image + ((row * width + source) * CHANNELS + channel), mask=inside, other=0.0)
        total += weight * values.to(tl.float32)
    return total


@triton.jit
def low_pass_kernel(
    x: tl.tensor,
    y: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    scale: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DOUBLES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program writes `BLOCK` cells of each of `ROWS` rows, an even number, of one image."""
    row_cells = out_width * CHANNELS
    blocks, strips = tl.cdiv(row_cells, BLOCK), tl.cdiv(out_height, ROWS)
    program = tl.program_id(0)
    cells = program % blocks * BLOCK + tl.arange(0, BLOCK)
    top = program // blocks % strips * ROWS
    sample = (program // (blocks * strips)).to(tl.int64)
    x += sample * height * width * CHANNELS
    y += sample * out_height * row_cells

    first = top // 2 - 1 if DOUBLES else top * STRIDE - PADDING
    a = _across(x, first, cells, height, width, CHANNELS, STRIDE, PADDING, DOUBLES)
    b = _across(x, first + 1, cells, height, width, CHANNELS, STRIDE, PADDING, DOUBLES)
    c = _across(x, first + 2, cells, height, width, CHANNELS, STRIDE, PADDING, DOUBLES)
    for row in tl.static_range(ROWS):
        # What the last row does not use is loaded by no instruction: the compiler drops it.
        if DOUBLES:
            if row % 2 == 0:
                total = a + 3 * b
            else:
                total = 3 * b + c
                a, b = b, c
                c = _across(x, first + (row // 2 + 3), cells, height, width, CHANNELS, STRIDE, PADDING, DOUBLES)
        else:
            d = _across(x, first + (row * STRIDE + 3), cells, height, width, CHANNELS, STRIDE, PADDING, DOUBLES)
            total = a + 3 * (b + c) + d
            if STRIDE == 1:
                a, b, c = b, c, d
            else:
                a, b = c, d
                c = _across(x, first + (row * STRIDE + 4), cells, height, width, CHANNELS, STRIDE, PADDING, DOUBLES)
        inside = (top + row < out_height) & (cells < row_cells)
        tl.store(y + ((top + row) * row_cells + cells), narrow(total * scale, y.dtype.element_ty), mask=inside)


def launch_low_pass(x: Tensor, y: Tensor, gain: float, stride: int, padding: int, doubles: bool) -> None:
    """Filter `x` into `y`. Both are channels-last, with under 2³¹ values in an image.

    Args:
        gain: the sum of the sixteen taps.
        stride, padding: as a convolution's. The stride is 1 or 2.
        doubles: in their place, the transposed convolution of stride 2 and padding 1.
    """
    samples, channels, out_height, out_width = y.shape
    settings = LAUNCH_SETTINGS["low_pass"]
    block, rows = min(settings["block"], power_of_two(out_width * channels)), settings["tile_rows"]
    programs = samples * ceil_div(out_height, rows) * ceil_div(out_width * channels, block)
    low_pass_kernel[(programs,)](
        x, y, *x.shape[2:], out_height, out_width, gain / 64,
        CHANNELS=channels, STRIDE=stride, PADDING=padding, DOUBLES=doubles, BLOCK=block, ROWS=rows,
        num_warps=settings["warps"],
    )  # fmt: skip
