"""From logits to every term of the loss, in one pass that also leaves each logit's slope for the backward kernel.

A small batch is one program, which finishes the loss itself. A large one is many, each leaving a record of partial
sums, and a second launch adds the records in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.pointwise import expert_loss, fake_loss, soft_loss, softplus, top_heads
from fastmcl_kernels.tiles import FULL_GRID, Layout, Rows, addresses, ceil_div, power_of_two, share_tiles, tile_indices

TILE_CELLS = 1024
SINGLE_PROGRAM_CELLS = 4096

# Slots of the `terms` vector.
EXPERT, FAKE, NON_EXPERT, BALANCE, SPARSITY, LCNN_REAL, LCNN_FAKE = (tl.constexpr(slot) for slot in range(7))
TERMS = tl.constexpr(7)
SLOTS = tl.constexpr(8)
# Finite, so that the difference of two empty maxima is not NaN.
EMPTY = tl.constexpr(-3.0e38)


class Coefficients(NamedTuple):
    """Each term's weight, then the factors that turn sums into means (1.0 under `reduction="sum"`)."""

    alpha: float
    beta: float
    gamma: float
    lcnn_real: float
    lcnn_fake: float
    inverse_tau: float
    per_expert: float
    per_ranked_row: float
    per_ranked_logit: float
    per_plain_logit: float


class Outputs(NamedTuple):
    loss: Tensor
    terms: Tensor
    log_share: Tensor
    counts: Tensor
    slopes: Tensor
    """`[rows, M]`: the loss's derivative by each logit, without the balance term, which needs the whole batch."""
    log_choice: Tensor
    """`[ranked rows, M]`: log softmax(s / tau)."""
    balance: Tensor
    """`[3, M]`: each head's largest `log_choice`, 1 / Σ exp(log_choice − that), and d loss / d log_share."""


@triton.jit
def _scale(scale: tl.tensor) -> tl.tensor:
    return 1.0 if scale is None else tl.load(scale).to(tl.float32)


@triton.jit
def _load_logits(
    source: tl.tensor,
    layout: Layout,
    rows: tl.tensor,
    heads: tl.tensor,
    inside: tl.tensor,
    offsets: tl.tensor,
    split_stride: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    cells = addresses(source, layout, rows, heads)
    s = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        cells += split_stride
        s += tl.load(cells, mask=inside, other=0.0)
    return s + offsets[None, :]


@triton.jit
def _merge(peak: tl.tensor, mass: tl.tensor, new_peak: tl.tensor, new_mass: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add two quantities that are each held as `mass * exp(peak)`."""
    top = tl.maximum(peak, new_peak)
    return top, mass * tl.exp(peak - top) + new_mass * tl.exp(new_peak - top)


@triton.jit
def _merge_rows(peak: tl.tensor, mass: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(peak, axis=0)
    return top, tl.sum(mass * tl.exp(peak - top[None, :]), axis=0)


@triton.jit
def _put(vector: tl.tensor, slot: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, SLOTS) == slot, value, vector)


@triton.jit
def _finish(
    sums: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    chosen: tl.tensor,
    ranked_rows: tl.tensor,
    head_count: tl.tensor,
    c: Coefficients,
    target: tl.tensor,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    loss: tl.tensor,
    terms: tl.tensor,
    log_share: tl.tensor,
    counts: tl.tensor,
    balance: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    heads = tl.arange(0, BLOCK_M)
    is_head = heads < head_count
    uniform = tl.zeros((BLOCK_M,), tl.float32) - tl.log(tl.cast(head_count, tl.float32))
    log_target = uniform if target is None else tl.load(target + heads, mask=is_head, other=0.0).to(tl.float32)
    wanted = tl.where(is_head, tl.exp(log_target), 0.0)

    # With no ranked rows there is nothing to balance, and the share reads as uniform.
    seen = is_head & (ranked_rows > 0)
    mass = tl.where(seen, mass, 1.0)
    share = tl.where(seen, peak + tl.log(mass / tl.maximum(tl.cast(ranked_rows, tl.float32), 1.0)), uniform)
    values = _put(sums, BALANCE, tl.sum(wanted * tl.where(wanted == 0.0, 0.0, log_target - share)))

    beta = c.beta * _scale(balance_scale)
    weights = _put(tl.full((SLOTS,), 1.0, tl.float32), NON_EXPERT, c.alpha)
    weights = _put(_put(weights, BALANCE, beta), SPARSITY, c.gamma)
    weights = _put(weights, LCNN_REAL, c.lcnn_real * _scale(lcnn_scale))
    weights = _put(weights, LCNN_FAKE, c.lcnn_fake * _scale(lcnn_scale))

    slots = tl.arange(0, SLOTS)
    tl.store(loss, tl.sum(weights * values))
    tl.store(terms + slots, values, mask=slots < TERMS)
    tl.store(log_share + heads, share, mask=is_head)
    tl.store(counts + heads, chosen.to(tl.int64), mask=is_head)
    tl.store(balance + heads, peak, mask=is_head)
    tl.store(balance + head_count + heads, 1.0 / mass, mask=is_head)
    tl.store(balance + 2 * head_count + heads, -beta * wanted, mask=is_head)


@triton.jit
def terms_kernel(
    ranked: tl.tensor,
    ranked_layout: Layout,
    plain: tl.tensor,
    plain_layout: Layout,
    split_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    labels: tl.tensor,
    experts: tl.tensor,
    slopes: tl.tensor,
    log_choice: tl.tensor,
    records: tl.tensor,
    head_count: tl.tensor,
    c: Coefficients,
    target: tl.tensor,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    loss: tl.tensor,
    terms: tl.tensor,
    log_share: tl.tensor,
    counts: tl.tensor,
    balance: tl.tensor,
    KIND: tl.constexpr,
    GENERATOR: tl.constexpr,
    SPLITS: tl.constexpr,
    RANKED_TILES: tl.constexpr,
    PLAIN_TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    heads = tl.arange(0, BLOCK_M)
    is_head = heads < head_count
    offsets = tl.zeros((BLOCK_M,), tl.float32)
    if bias is not None:
        offsets = tl.load(bias + heads.to(tl.int64) * bias_stride, mask=is_head, other=0.0).to(tl.float32)

    # Sums stay cell by cell inside the loops, so that threads exchange values once, at the end.
    zeros = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    sums = tl.zeros((SLOTS,), tl.float32)
    peak, mass, chosen = zeros + EMPTY, zeros, zeros

    if ranked is not None:
        expert_sum, soft_sum, sigmoid_sum, square_sum = zeros, zeros, zeros, zeros
        square_slope = 2.0 * c.lcnn_real * c.per_ranked_logit * _scale(lcnn_scale)
        for tile in range(RANKED_TILES):
            rows = tile_indices(program * RANKED_TILES + tile, BLOCK_N)
            is_row = rows < ranked_layout.rows
            inside = is_row[:, None] & is_head[None, :]
            s = _load_logits(ranked, ranked_layout, rows, heads, inside, offsets, split_stride, SPLITS)

            if labels is None:
                is_expert = top_heads(s, inside, experts, BLOCK_M)
            else:
                label = tl.load(labels + rows // ranked_layout.positions, mask=is_row, other=0)[:, None]
                is_expert = inside & (label == heads[None, :])
                expert_sum = tl.where((label < 0) | (label >= head_count), float("nan"), expert_sum)
            chosen += is_expert.to(tl.float32)

            expert, expert_slope = expert_loss(s, KIND, GENERATOR)
            soft, soft_slope = soft_loss(s, KIND)
            expert_sum += tl.where(is_expert, expert, 0.0)
            soft_sum += tl.where(inside & ~is_expert, soft, 0.0)
            slope = tl.where(is_expert, c.per_expert * expert_slope, c.alpha * c.per_ranked_row * soft_slope)
            if not GENERATOR:
                sigmoid = softplus(s)[1]
                sigmoid_sum += tl.where(inside, sigmoid, 0.0)
                square_sum += tl.where(inside, s * s, 0.0)
                slope += c.gamma * c.per_ranked_row * sigmoid * softplus(-s)[1] + square_slope * s

            s = tl.where(is_head[None, :], s, float("-inf"))
            shifted = (s - tl.max(s, axis=1)[:, None]) * c.inverse_tau
            choice = shifted - tl.log(tl.sum(tl.exp(shifted), axis=1))[:, None]
            peak, mass = _merge(peak, mass, tl.where(inside, choice, EMPTY), inside.to(tl.float32))

            cells = rows[:, None] * head_count + heads[None, :]
            tl.store(slopes + cells, slope, mask=inside)
            tl.store(log_choice + cells, choice, mask=inside)
        sums = _put(sums, EXPERT, tl.sum(expert_sum) * c.per_expert)
        sums = _put(sums, NON_EXPERT, tl.sum(soft_sum) * c.per_ranked_row)
        if not GENERATOR:
            sums = _put(sums, SPARSITY, tl.sum(sigmoid_sum) * c.per_ranked_row)
            sums = _put(sums, LCNN_REAL, tl.sum(square_sum) * c.per_ranked_logit)

    if plain is not None:
        fake_sum, square_sum = zeros, zeros
        square_slope = 2.0 * c.lcnn_fake * _scale(lcnn_scale)
        for tile in range(PLAIN_TILES):
            rows = tile_indices(program * PLAIN_TILES + tile, BLOCK_N)
            inside = (rows < plain_layout.rows)[:, None] & is_head[None, :]
            s = _load_logits(plain, plain_layout, rows, heads, inside, offsets, split_stride, SPLITS)
            fake, fake_slope = fake_loss(s, KIND)
            fake_sum += tl.where(inside, fake, 0.0)
            square_sum += tl.where(inside, s * s, 0.0)
            cells = (ranked_layout.rows + rows)[:, None] * head_count + heads[None, :]
            tl.store(slopes + cells, c.per_plain_logit * (fake_slope + square_slope * s), mask=inside)
        sums = _put(sums, FAKE, tl.sum(fake_sum) * c.per_plain_logit)
        sums = _put(sums, LCNN_FAKE, tl.sum(square_sum) * c.per_plain_logit)

    head_peak, head_mass = _merge_rows(peak, mass)
    head_chosen = tl.sum(chosen, axis=0)
    if records is None:
        _finish(
            sums, head_peak, head_mass, head_chosen, ranked_layout.rows, head_count, c, target,
            balance_scale, lcnn_scale, loss, terms, log_share, counts, balance, BLOCK_M,
        )  # fmt: skip
    else:
        record = records + program * (3 * BLOCK_M + SLOTS)
        tl.store(record + heads, head_peak)
        tl.store(record + BLOCK_M + heads, head_mass)
        tl.store(record + 2 * BLOCK_M + heads, head_chosen)
        tl.store(record + 3 * BLOCK_M + tl.arange(0, SLOTS), sums)


@triton.jit
def finish_kernel(
    records: tl.tensor,
    record_count: tl.tensor,
    ranked_rows: tl.tensor,
    head_count: tl.tensor,
    c: Coefficients,
    target: tl.tensor,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    loss: tl.tensor,
    terms: tl.tensor,
    log_share: tl.tensor,
    counts: tl.tensor,
    balance: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    heads = tl.arange(0, BLOCK_M)[None, :]
    sums = tl.zeros((BLOCK_R, SLOTS), tl.float32)
    mass = tl.zeros((BLOCK_R, BLOCK_M), tl.float32)
    peak = mass + EMPTY
    chosen = tl.zeros((BLOCK_R, BLOCK_M), tl.int64)
    for tile in range(TILES):
        index = (tile * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
        record, present = records + index * (3 * BLOCK_M + SLOTS), index < record_count
        new_peak = tl.load(record + heads, mask=present, other=EMPTY)
        peak, mass = _merge(peak, mass, new_peak, tl.load(record + BLOCK_M + heads, mask=present, other=0.0))
        chosen += tl.load(record + 2 * BLOCK_M + heads, mask=present, other=0.0).to(tl.int64)
        sums += tl.load(record + 3 * BLOCK_M + tl.arange(0, SLOTS)[None, :], mask=present, other=0.0)
    head_peak, head_mass = _merge_rows(peak, mass)
    _finish(
        tl.sum(sums, axis=0), head_peak, head_mass, tl.sum(chosen, axis=0), ranked_rows, head_count, c, target,
        balance_scale, lcnn_scale, loss, terms, log_share, counts, balance, BLOCK_M,
    )  # fmt: skip


def _projected(rows: Rows, logits: Tensor, first_row: int) -> Rows:
    """The part of `launch_project`'s result that came from these feature rows."""
    if rows.data is None:
        return rows
    heads, positions = logits.shape[2], rows.layout.positions
    return Rows(logits[0, first_row:], Layout(rows.layout.rows, positions, positions * heads, 1, heads))


def launch_terms(
    ranked: Rows,
    plain: Rows,
    coefficients: Coefficients,
    *,
    heads: int,
    device: torch.device,
    kind: str,
    generator: bool,
    experts: int,
    projected: Tensor | None,
    bias: Tensor | None,
    labels: Tensor | None,
    target: Tensor | None,
    balance_scale: Tensor | None,
    lcnn_scale: Tensor | None,
) -> Outputs:
    """Compute the loss of `projected`, or of the rows themselves when it is None.

    `target` is the log of the distribution that the share should match; None means uniform.
    """
    ranked_rows, rows = ranked.layout.rows, ranked.layout.rows + plain.layout.rows
    splits = 1
    if projected is not None:
        splits = projected.shape[0]
        ranked, plain = _projected(ranked, projected, 0), _projected(plain, projected, ranked_rows)

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=device)

    block_m = max(2, power_of_two(heads))
    block_n = TILE_CELLS // block_m
    most_programs = 1 if rows * block_m <= SINGLE_PROGRAM_CELLS else FULL_GRID
    programs, ranked_tiles, plain_tiles = share_tiles(ranked, plain, block_n, most_programs)
    records = empty(programs, 3 * block_m + SLOTS.value) if programs > 1 else None

    counts = torch.empty(heads, dtype=torch.int64, device=device)
    out = Outputs(
        empty(), empty(TERMS.value), empty(heads), counts,
        empty(rows, heads), empty(ranked_rows, heads), empty(3, heads),
    )  # fmt: skip
    finish_arguments = (
        heads, coefficients, None if target is None else target.contiguous(), balance_scale, lcnn_scale,
        out.loss, out.terms, out.log_share, out.counts, out.balance,
    )  # fmt: skip
    terms_kernel[(programs,)](
        *ranked, *plain, rows * heads, bias, 0 if bias is None else bias.stride(0),
        None if labels is None else labels.contiguous(), experts,
        out.slopes, out.log_choice if ranked_rows else None, records, *finish_arguments,
        KIND=kind, GENERATOR=generator, SPLITS=splits, RANKED_TILES=ranked_tiles, PLAIN_TILES=plain_tiles,
        BLOCK_N=block_n, BLOCK_M=block_m, num_warps=8,
    )  # fmt: skip
    if records is not None:
        block_r = min(FULL_GRID, 2048 // block_m)
        finish_kernel[(1,)](
            records, programs, ranked_rows, *finish_arguments,
            TILES=power_of_two(ceil_div(programs, block_r)), BLOCK_R=block_r, BLOCK_M=block_m, num_warps=8,
        )  # fmt: skip
    return out
