"""4×4 convolutions of stride 2 and padding 1 in channels-last, in the forms that cuDNN is slow at.

The small side has H×W pixels of F features, the large side 2H×2W pixels of C channels, and the weight is laid out as
`[F, 4, 4, C]`. Small pixel (i, j) meets large pixel (2i − 1 + u, 2j − 1 + v) at tap (u, v).

    double          small -> large: a transposed convolution, or a convolution's input gradient
    halve           large -> small, when the large side is an image, which cuDNN would pad and copy first
    image_gradient  both sides -> the weight's gradient, likewise
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.add_groups import launch_add_groups
from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.tiles import ceil_div, dot_fp32, narrow, power_of_two

IMAGE_CHANNELS = 4
"""An image has at most this many, so that its 4×4 patch is one row of 64 values."""
SMALLEST_TILE = 16


@triton.jit
def _pixels(tile: tl.tensor, H: tl.constexpr, W: tl.constexpr, BLOCK_P: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sample, row and column of a tile's pixels, each `[BLOCK_P, 1]`."""
    pixels = (tile * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    return (pixels // (H * W)).to(tl.int64), pixels // W % H, pixels % W


@triton.jit
def double_kernel(
    small: tl.tensor,
    weight: tl.tensor,
    large: tl.tensor,
    samples: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Large rows 2i − 1 and 2i both come from small rows i − 1 and i, so a 2×2 block of pixels shares four inputs.

    A program takes one corner of its blocks. An image's channels would leave the tile empty, so it takes all four.
    """
    columns = tl.arange(0, BLOCK_C)[None, :]
    if C <= 4:
        down, right, c = columns // 8, columns // 4 % 2, columns % 4
        n, i, j = _pixels(tl.program_id(0), H + 1, W + 1, BLOCK_P)
    else:
        parts: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
        corner, c = tl.program_id(0) // parts % 4, tl.program_id(0) % parts * BLOCK_C + columns
        down, right = corner // 2, corner % 2
        n, i, j = _pixels(tl.program_id(0) // (4 * parts), H, W, BLOCK_P)
        i, j = i + 1 - down, j + 1 - right
    features = tl.arange(0, BLOCK_F)
    inputs = small + ((n * H + i) * W + j) * F + features[None, :]
    taps = weight + features[:, None] * 16 * C + (down * 4 + right) * C + c
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for step in range(4 * ((F + BLOCK_F - 1) // BLOCK_F)):
        up, left, first = step // 2 % 2, step % 2, step // 4 * BLOCK_F
        inside = (n < samples) & (i >= up) & (i < H + up) & (j >= left) & (j < W + left)
        is_feature = first + features < F
        x = tl.load(inputs + (first - (up * W + left) * F), mask=inside & is_feature[None, :], other=0.0)
        w = tl.load(taps + (first * 16 + up * 8 + left * 2) * C, mask=is_feature[:, None] & (c < C), other=0.0)
        total = dot_fp32(x, w, total)
    row, column = 2 * i - 1 + down, 2 * j - 1 + right
    inside = (n < samples) & (row >= 0) & (row < 2 * H) & (column >= 0) & (column < 2 * W) & (c < C)
    tl.store(large + ((n * 2 * H + row) * 2 * W + column) * C + c, narrow(total, large.dtype.element_ty), mask=inside)


@triton.jit
def _patches(
    image: tl.tensor,
    tile: tl.tensor,
    samples: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    """`[BLOCK_P, 64]`: the 4×4 patch of four channels under each small pixel, with zeros for what is absent."""
    n, i, j = _pixels(tile, H, W, BLOCK_P)
    cells = tl.arange(0, 64)[None, :]
    u, v, c = cells // 16 - 1, cells // 4 % 4 - 1, cells % 4
    inside = (n < samples) & (c < C) & (2 * i + u >= 0) & (2 * i + u < 2 * H) & (2 * j + v >= 0) & (2 * j + v < 2 * W)
    corners = image + ((n * 2 * H + 2 * i) * 2 * W + 2 * j) * C
    return tl.load(corners + ((u * 2 * W + v) * C + c), mask=inside, other=0.0)


@triton.jit
def halve_kernel(
    image: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    small: tl.tensor,
    samples: tl.tensor,
    negative_slope: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_F: tl.constexpr,
) -> None:
    """The convolution, its bias unless that is None, and a leaky ReLU."""
    features, cells = (tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F))[None, :], tl.arange(0, 64)[:, None]
    w = tl.load(weight + (features * 16 + cells // 4) * C + cells % 4, mask=(features < F) & (cells % 4 < C), other=0.0)
    x = _patches(image, tl.program_id(0), samples, H, W, C, BLOCK_P)
    total = dot_fp32(x, w, tl.zeros((BLOCK_P, BLOCK_F), tl.float32))
    if bias is not None:
        total += tl.load(bias + features, mask=features < F, other=0.0).to(tl.float32)
    total = tl.where(total > 0, total, total * tl.cast(negative_slope, tl.float32))
    pixels = (tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    inside = (pixels < samples * H * W) & (features < F)
    tl.store(small + pixels.to(tl.int64) * F + features, narrow(total, small.dtype.element_ty), mask=inside)


@triton.jit
def image_gradient_kernel(
    image: tl.tensor,
    small: tl.tensor,
    partials: tl.tensor,
    samples: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_F: tl.constexpr,
) -> None:
    """Write each program's part of the weight's gradient to `partials`, fp32 `[programs, F, 4, 4, C]`."""
    features = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    total = tl.zeros((BLOCK_F, 64), tl.float32)
    for index in range(TILES):
        tile = tl.program_id(0) * TILES + index
        pixels = (tile * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
        inside = (pixels < samples * H * W) & (features < F)[None, :]
        x = tl.load(small + pixels.to(tl.int64) * F + features[None, :], mask=inside, other=0.0)
        total = dot_fp32(tl.trans(x), _patches(image, tile, samples, H, W, C, BLOCK_P), total)
    cells = tl.arange(0, 64)[None, :]
    own = partials + ((tl.program_id(0) * F + features[:, None]) * 16 + cells // 4) * C + cells % 4
    tl.store(own, total, mask=(features < F)[:, None] & (cells % 4 < C))


def _sizes(small: Tensor, large: Tensor) -> dict[str, int]:
    samples, features, height, width = small.shape
    if samples * (height + 1) * (width + 1) >= 2**30:
        raise ValueError(f"the Triton convolutions take fewer than 2³⁰ pixels; got {list(small.shape)}")
    return {"samples": samples, "H": height, "W": width, "F": features, "C": large.shape[1]}


def _tiles(name: str, small: Tensor) -> dict[str, int]:
    """A tile of features keeps its bytes in fp32, so that it fits the same shared memory."""
    settings = LAUNCH_SETTINGS[name]
    features = min(settings["tile_features"] * 2 // small.itemsize, power_of_two(small.shape[1]))
    blocks = {"BLOCK_P": settings["tile_rows"], "BLOCK_F": max(SMALLEST_TILE, features)}
    return blocks | {"num_warps": settings["warps"], "num_stages": settings["stages"]}


def launch_double(small: Tensor, weight: Tensor, large: Tensor) -> None:
    """Fill `large`. All three are channels-last, and of one type."""
    (samples, _, height, width), channels = small.shape, large.shape[1]
    if channels <= IMAGE_CHANNELS:
        tiles, block_c = _tiles("double_image", small), 4 * IMAGE_CHANNELS
        programs = ceil_div(samples * (height + 1) * (width + 1), tiles["BLOCK_P"])
    else:
        name = "double_wide" if channels >= LAUNCH_SETTINGS["double_wide"]["tile_channels"] else "double_narrow"
        tiles = _tiles(name, small)
        block_c = max(SMALLEST_TILE, min(LAUNCH_SETTINGS[name]["tile_channels"], power_of_two(channels)))
        programs = ceil_div(samples * height * width, tiles["BLOCK_P"]) * 4 * ceil_div(channels, block_c)
    double_kernel[(programs,)](small, weight, large, **_sizes(small, large), **tiles, BLOCK_C=block_c)


def launch_halve(image: Tensor, weight: Tensor, bias: Tensor | None, small: Tensor, negative_slope: float) -> None:
    """Fill `small`."""
    tiles, features = _tiles("halve_image", small), small.shape[1]
    grid = ceil_div(small.numel() // features, tiles["BLOCK_P"]), ceil_div(features, tiles["BLOCK_F"])
    halve_kernel[grid](image, weight, bias, small, negative_slope=negative_slope, **_sizes(small, image), **tiles)


def launch_image_gradient(image: Tensor, small: Tensor) -> Tensor:
    """The weight's gradient, `[F, C, 4, 4]` in channels-last."""
    tiles, features = _tiles("image_gradient", small), small.shape[1]
    count = ceil_div(small.numel() // features, tiles["BLOCK_P"])
    each = ceil_div(count, LAUNCH_SETTINGS["image_gradient"]["programs"])
    grid, shape = (ceil_div(count, each), ceil_div(features, tiles["BLOCK_F"])), (features, 4, 4, image.shape[1])
    partials = small.new_empty((grid[0], *shape), dtype=torch.float32)
    image_gradient_kernel[grid](image, small, partials, **_sizes(small, image), TILES=each, **tiles)
    return launch_add_groups([partials], [small.new_empty(shape)])[0].permute(0, 3, 1, 2)
