"""From logits to every term of the loss, in one pass that also leaves each logit's gradient for the backward kernel.

A small batch is one program, which finishes the loss itself. A large one is many, each storing its partial
sums, and a second launch adds them in a fixed order: a two-stage reduction.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.pointwise import KINDS, expert_loss, fake_loss, soft_loss, softplus, top_heads
from fastmcl_kernels.tiles import (
    Layout,
    Rows,
    addresses,
    ceil_div,
    partition_tiles,
    power_of_two,
    tile_indices,
)

FEW_CELLS = 4096

# Slots of the `terms` vector.
EXPERT, FAKE, NON_EXPERT, BALANCE, SPARSITY, LCNN_REAL, LCNN_FAKE, LOAD = (tl.constexpr(slot) for slot in range(8))
SLOTS = tl.constexpr(8)
# The maximum of no values. It is finite, so that the difference of two of them is not NaN.
LOWEST = tl.constexpr(-3.0e38)


class Coefficients(NamedTuple):
    """Each term's weight, then the factors that turn sums into means (1.0 under `reduction="sum"`)."""

    alpha: float
    beta: float
    gamma: float
    lcnn_real: float
    lcnn_fake: float
    beta_load: float
    inverse_tau: float
    per_expert: float
    per_ranked_row: float
    per_ranked_logit: float
    per_plain_logit: float
    own_head: float
    every_head: float


class Outputs(NamedTuple):
    """The loss's four results, then three tensors that only the backward kernel reads."""

    loss: Tensor
    terms: Tensor
    log_share: Tensor
    counts: Tensor
    logit_grads: Tensor
    """`[rows, M]`: d loss / d logit, without the balance and load terms, which need every row."""
    log_probs: Tensor
    """`[ranked rows, M]`: log softmax(s / tau)."""
    share_stats: Tensor
    """`[3, M]`: each head's largest `log_probs`, 1 / Σ exp(log_probs − that), and d loss / d log_share."""


@triton.jit
def _read_scale(scale: tl.tensor) -> tl.tensor:
    """The value of a 0-dim tensor, or 1 for None."""
    return 1.0 if scale is None else tl.load(scale).to(tl.float32)


@triton.jit
def _load_logits(
    source: tl.tensor,
    layout: Layout,
    rows: tl.tensor,
    heads: tl.tensor,
    inside: tl.tensor,
    head_bias: tl.tensor,
    split_stride: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Load the `[rows, heads]` tile of logits where `inside`, adding up the `SPLITS` partial ones and the bias."""
    cells = addresses(source, layout, rows, heads)
    s = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        cells += split_stride
        s += tl.load(cells, mask=inside, other=0.0)
    return s + head_bias[None, :]


@triton.jit
def _merge_logsumexp(
    running_max: tl.tensor, sum_exp: tl.tensor, new_max: tl.tensor, new_sum_exp: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The online softmax update: add two sums of exponentials, each held as `sum_exp * exp(running_max)`."""
    merged_max = tl.maximum(running_max, new_max)
    return merged_max, sum_exp * tl.exp(running_max - merged_max) + new_sum_exp * tl.exp(new_max - merged_max)


@triton.jit
def _reduce_logsumexp(running_max: tl.tensor, sum_exp: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge a tile's sums of exponentials down its rows, to one maximum and one sum for each head."""
    merged_max = tl.max(running_max, axis=0)
    return merged_max, tl.sum(sum_exp * tl.exp(running_max - merged_max[None, :]), axis=0)


@triton.jit
def _set_slot(vector: tl.tensor, slot: tl.constexpr, value: tl.tensor) -> tl.tensor:
    """`vector` with `value` at index `slot`, since a Triton tensor cannot be assigned to by index."""
    return tl.where(tl.arange(0, SLOTS) == slot, value, vector)


@triton.jit
def _finish(
    sums: tl.tensor,
    running_max: tl.tensor,
    sum_exp: tl.tensor,
    expert_counts: tl.tensor,
    ranked_rows: tl.tensor,
    head_count: tl.tensor,
    coef: Coefficients,
    target: tl.tensor,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    loss: tl.tensor,
    terms: tl.tensor,
    log_share: tl.tensor,
    counts: tl.tensor,
    share_stats: tl.tensor,
    HAS_LOAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Turn the whole batch's totals into the shares, the balance and load terms and the loss, and store them.

    `sums` holds the terms by slot. For each head, `sum_exp * exp(running_max)` is its softmax summed over the
    `ranked_rows`, and `expert_counts` the rows that chose it. The rest is as in `terms_kernel`.
    """
    heads = tl.arange(0, BLOCK_M)
    is_head = heads < head_count
    uniform = tl.zeros((BLOCK_M,), tl.float32) - tl.log(tl.cast(head_count, tl.float32))
    log_target = uniform if target is None else tl.load(target + heads, mask=is_head, other=0.0).to(tl.float32)
    target_share = tl.where(is_head, tl.exp(log_target), 0.0)

    # With no ranked rows there is nothing to balance, and the share reads as uniform.
    seen = is_head & (ranked_rows > 0)
    sum_exp = tl.where(seen, sum_exp, 1.0)
    log_mean = tl.where(
        seen, running_max + tl.log(sum_exp / tl.maximum(tl.cast(ranked_rows, tl.float32), 1.0)), uniform
    )
    values = _set_slot(sums, BALANCE, tl.sum(target_share * tl.where(target_share == 0.0, 0.0, log_target - log_mean)))

    beta = coef.beta * _read_scale(balance_scale)
    weights = _set_slot(tl.full((SLOTS,), 1.0, tl.float32), NON_EXPERT, coef.alpha)
    weights = _set_slot(_set_slot(weights, BALANCE, beta), SPARSITY, coef.gamma)
    weights = _set_slot(weights, LCNN_REAL, coef.lcnn_real * _read_scale(lcnn_scale))
    weights = _set_slot(weights, LCNN_FAKE, coef.lcnn_fake * _read_scale(lcnn_scale))
    weights = _set_slot(weights, LOAD, coef.beta_load)

    log_share_grad = -beta * target_share
    if HAS_LOAD:
        # The load term is M Σ f q − 1 with f constant, so each summand is its own derivative by log q.
        choices = expert_counts.to(tl.float32)
        head_load = tl.cast(head_count, tl.float32) * choices * tl.exp(log_mean) / tl.sum(choices)
        values = _set_slot(values, LOAD, tl.sum(head_load) - 1.0)
        log_share_grad += coef.beta_load * head_load

    tl.store(loss, tl.sum(weights * values))
    tl.store(terms + tl.arange(0, SLOTS), values)
    tl.store(log_share + heads, log_mean, mask=is_head)
    tl.store(counts + heads, expert_counts.to(tl.int64), mask=is_head)
    tl.store(share_stats + heads, running_max, mask=is_head)
    tl.store(share_stats + head_count + heads, 1.0 / sum_exp, mask=is_head)
    tl.store(share_stats + 2 * head_count + heads, log_share_grad, mask=is_head)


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
    plain_labels: tl.tensor,
    experts: tl.tensor,
    logit_grads: tl.tensor,
    log_probs: tl.tensor,
    partials: tl.tensor,
    head_count: tl.tensor,
    coef: Coefficients,
    target: tl.tensor,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    loss: tl.tensor,
    terms: tl.tensor,
    log_share: tl.tensor,
    counts: tl.tensor,
    share_stats: tl.tensor,
    KIND: tl.constexpr,
    GENERATOR: tl.constexpr,
    HAS_LOAD: tl.constexpr,
    SPLITS: tl.constexpr,
    RANKED_TILES: tl.constexpr,
    PLAIN_TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Compute every term and each logit's gradient in one pass over the logits.

    Each logit is read once. The expert mask and the elementwise losses stay in registers, where separate ops would
    write and read back a `[rows, M]` tensor for each. The shares are an online softmax (a running maximum and sum of
    exponentials) down the rows, in log space, so a starved head does not underflow. The grid is (groups of rows,).

    Args:
        ranked, plain: the logits of the rows with experts and of those without. Either may be None.
        ranked_layout, plain_layout: their row counts and strides.
        split_stride: the elements between two splits of `project_kernel`'s partial logits.
        bias, bias_stride: the `[M]` bias, or None, and its stride.
        labels: int64, each ranked sample's expert. None chooses the top k.
        experts: k.
        logit_grads, log_probs: outputs for the backward kernel; see `Outputs`.
        partials: output, `[programs, 3 * BLOCK_M + SLOTS]`: each program's running maxima, sums of exponentials,
            counts and terms, for `finish_kernel`. None when a single program finishes the loss itself.
        head_count: M.
        coef: the terms' weights and divisors.
        target: `[M]`, the log of the shares that the balance term aims at. None means uniform.
        balance_scale, lcnn_scale: 0-dim factors of the balance and LCNN weights. None means 1.
        loss, terms, log_share, counts, share_stats: outputs, written only without `partials`; see `Outputs`.
        KIND: one of `KINDS`.
        GENERATOR: whether this is the generator's loss.
        HAS_LOAD: whether the load term applies. Otherwise it is zero.
        SPLITS: the partial logits to add up for each logit.
        RANKED_TILES, PLAIN_TILES: the row tiles of each set that a program takes.
        BLOCK_N, BLOCK_M: a tile's rows and heads.
    """
    program = tl.program_id(0)
    heads = tl.arange(0, BLOCK_M)
    is_head = heads < head_count
    head_bias = tl.zeros((BLOCK_M,), tl.float32)
    if bias is not None:
        head_bias = tl.load(bias + heads.to(tl.int64) * bias_stride, mask=is_head, other=0.0).to(tl.float32)

    # Sums stay cell by cell inside the loops, so that threads exchange values once, at the end.
    zeros = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    sums = tl.zeros((SLOTS,), tl.float32)
    running_max, sum_exp, expert_counts = zeros + LOWEST, zeros, zeros

    if ranked is not None:
        expert_sum, soft_sum, sigmoid_sum, square_sum = zeros, zeros, zeros, zeros
        lcnn_factor = 2.0 * coef.lcnn_real * coef.per_ranked_logit * _read_scale(lcnn_scale)
        for tile in range(RANKED_TILES):
            rows = tile_indices(program * RANKED_TILES + tile, BLOCK_N)
            is_row = rows < ranked_layout.rows
            inside = is_row[:, None] & is_head[None, :]
            s = _load_logits(ranked, ranked_layout, rows, heads, inside, head_bias, split_stride, SPLITS)

            if labels is None:
                is_expert = top_heads(s, inside, experts, BLOCK_M)
            else:
                label = tl.load(labels + rows // ranked_layout.positions, mask=is_row, other=0)[:, None]
                is_expert = inside & (label == heads[None, :])
                expert_sum = tl.where((label < 0) | (label >= head_count), float("nan"), expert_sum)
            expert_counts += is_expert.to(tl.float32)

            expert, expert_grad = expert_loss(s, KIND, GENERATOR)
            soft, soft_grad = soft_loss(s, KIND)
            expert_sum += tl.where(is_expert, expert, 0.0)
            soft_sum += tl.where(inside & ~is_expert, soft, 0.0)
            grad = tl.where(is_expert, coef.per_expert * expert_grad, coef.alpha * coef.per_ranked_row * soft_grad)
            if not GENERATOR:
                sigmoid = softplus(s)[1]
                sigmoid_sum += tl.where(inside, sigmoid, 0.0)
                square_sum += tl.where(inside, s * s, 0.0)
                grad += coef.gamma * coef.per_ranked_row * sigmoid * softplus(-s)[1] + lcnn_factor * s

            s = tl.where(is_head[None, :], s, float("-inf"))
            shifted = (s - tl.max(s, axis=1)[:, None]) * coef.inverse_tau
            log_prob = shifted - tl.log(tl.sum(tl.exp(shifted), axis=1))[:, None]
            running_max, sum_exp = _merge_logsumexp(
                running_max, sum_exp, tl.where(inside, log_prob, LOWEST), inside.to(tl.float32)
            )

            cells = rows[:, None] * head_count + heads[None, :]
            tl.store(logit_grads + cells, grad, mask=inside)
            tl.store(log_probs + cells, log_prob, mask=inside)
        sums = _set_slot(sums, EXPERT, tl.sum(expert_sum) * coef.per_expert)
        sums = _set_slot(sums, NON_EXPERT, tl.sum(soft_sum) * coef.per_ranked_row)
        if not GENERATOR:
            sums = _set_slot(sums, SPARSITY, tl.sum(sigmoid_sum) * coef.per_ranked_row)
            sums = _set_slot(sums, LCNN_REAL, tl.sum(square_sum) * coef.per_ranked_logit)

    if plain is not None:
        fake_sum, square_sum = zeros, zeros
        lcnn_factor = 2.0 * coef.lcnn_fake * _read_scale(lcnn_scale)
        for tile in range(PLAIN_TILES):
            rows = tile_indices(program * PLAIN_TILES + tile, BLOCK_N)
            inside = (rows < plain_layout.rows)[:, None] & is_head[None, :]
            s = _load_logits(plain, plain_layout, rows, heads, inside, head_bias, split_stride, SPLITS)
            fake, fake_grad = fake_loss(s, KIND)
            if plain_labels is not None:
                label = tl.load(plain_labels + rows // plain_layout.positions, mask=rows < plain_layout.rows, other=0)[
                    :, None
                ]
                weight = coef.every_head + tl.where(label == heads[None, :], coef.own_head, 0.0)
                fake, fake_grad = weight * fake, weight * fake_grad
                fake_sum = tl.where((label < 0) | (label >= head_count), float("nan"), fake_sum)
            fake_sum += tl.where(inside, fake, 0.0)
            square_sum += tl.where(inside, s * s, 0.0)
            cells = (ranked_layout.rows + rows)[:, None] * head_count + heads[None, :]
            tl.store(logit_grads + cells, coef.per_plain_logit * (fake_grad + lcnn_factor * s), mask=inside)
        sums = _set_slot(sums, FAKE, tl.sum(fake_sum) * coef.per_plain_logit)
        sums = _set_slot(sums, LCNN_FAKE, tl.sum(square_sum) * coef.per_plain_logit)

    head_max, head_sum_exp = _reduce_logsumexp(running_max, sum_exp)
    head_counts = tl.sum(expert_counts, axis=0)
    if partials is None:
        _finish(
            sums, head_max, head_sum_exp, head_counts, ranked_layout.rows, head_count, coef, target,
            balance_scale, lcnn_scale, loss, terms, log_share, counts, share_stats, HAS_LOAD, BLOCK_M,
        )  # fmt: skip
    else:
        partial = partials + program * (3 * BLOCK_M + SLOTS)
        tl.store(partial + heads, head_max)
        tl.store(partial + BLOCK_M + heads, head_sum_exp)
        tl.store(partial + 2 * BLOCK_M + heads, head_counts)
        tl.store(partial + 3 * BLOCK_M + tl.arange(0, SLOTS), sums)


@triton.jit
def finish_kernel(
    partials: tl.tensor,
    partial_count: tl.tensor,
    ranked_rows: tl.tensor,
    head_count: tl.tensor,
    coef: Coefficients,
    target: tl.tensor,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    loss: tl.tensor,
    terms: tl.tensor,
    log_share: tl.tensor,
    counts: tl.tensor,
    share_stats: tl.tensor,
    HAS_LOAD: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The second stage of the reduction: one program adds `terms_kernel`'s partial sums and finishes the loss.

    It reads a few values a head from each program, and no logits. The fixed order makes the result repeatable.

    Args:
        partials, partial_count: what `terms_kernel` stored, and from how many programs.
        ranked_rows: the number of rows with experts.
        head_count, coef, target, balance_scale, lcnn_scale, HAS_LOAD: as in `terms_kernel`.
        loss, terms, log_share, counts, share_stats: outputs; see `Outputs`.
        TILES: the tiles of `BLOCK_R` programs' partial sums to add.
        BLOCK_R, BLOCK_M: a tile's programs and heads.
    """
    heads = tl.arange(0, BLOCK_M)[None, :]
    sums = tl.zeros((BLOCK_R, SLOTS), tl.float32)
    sum_exp = tl.zeros((BLOCK_R, BLOCK_M), tl.float32)
    running_max = sum_exp + LOWEST
    expert_counts = tl.zeros((BLOCK_R, BLOCK_M), tl.int64)
    for tile in range(TILES):
        index = (tile * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
        partial, present = partials + index * (3 * BLOCK_M + SLOTS), index < partial_count
        new_max = tl.load(partial + heads, mask=present, other=LOWEST)
        new_sum_exp = tl.load(partial + BLOCK_M + heads, mask=present, other=0.0)
        running_max, sum_exp = _merge_logsumexp(running_max, sum_exp, new_max, new_sum_exp)
        expert_counts += tl.load(partial + 2 * BLOCK_M + heads, mask=present, other=0.0).to(tl.int64)
        sums += tl.load(partial + 3 * BLOCK_M + tl.arange(0, SLOTS)[None, :], mask=present, other=0.0)
    head_max, head_sum_exp = _reduce_logsumexp(running_max, sum_exp)
    _finish(
        tl.sum(sums, axis=0), head_max, head_sum_exp, tl.sum(expert_counts, axis=0), ranked_rows, head_count, coef,
        target, balance_scale, lcnn_scale, loss, terms, log_share, counts, share_stats, HAS_LOAD, BLOCK_M,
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
    plain_labels: Tensor | None,
    target: Tensor | None,
    balance_scale: Tensor | None,
    lcnn_scale: Tensor | None,
) -> Outputs:
    """Compute the loss of `projected`, which is `launch_project`'s result, or of the rows themselves when it is None.

    `terms_kernel` describes the other arguments.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}; got {kind!r}")
    ranked_rows, rows = ranked.layout.rows, ranked.layout.rows + plain.layout.rows
    splits = 1
    if projected is not None:
        splits = projected.shape[0]
        ranked, plain = _projected(ranked, projected, 0), _projected(plain, projected, ranked_rows)

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=device)

    block_m = max(2, power_of_two(heads))
    settings = LAUNCH_SETTINGS["terms_few_rows" if rows * block_m <= FEW_CELLS else "terms_many_rows"]
    block_n = settings["tile_cells"] // block_m
    programs, ranked_tiles, plain_tiles = partition_tiles(ranked, plain, block_n, settings["programs"])
    partials = empty(programs, 3 * block_m + SLOTS.value) if programs > 1 else None

    counts = torch.empty(heads, dtype=torch.int64, device=device)
    out = Outputs(
        empty(), empty(SLOTS.value), empty(heads), counts,
        empty(rows, heads), empty(ranked_rows, heads), empty(3, heads),
    )  # fmt: skip
    has_load = ranked_rows > 0 and heads > 1 and labels is None and not generator
    finish_arguments = (
        heads, coefficients, None if target is None else target.contiguous(), balance_scale, lcnn_scale,
        out.loss, out.terms, out.log_share, out.counts, out.share_stats,
    )  # fmt: skip
    terms_kernel[(programs,)](
        *ranked, *plain, rows * heads, bias, 0 if bias is None else bias.stride(0),
        None if labels is None else labels.contiguous(),
        None if plain_labels is None else plain_labels.contiguous(), experts,
        out.logit_grads, out.log_probs if ranked_rows else None, partials, *finish_arguments,
        KIND=kind, GENERATOR=generator, HAS_LOAD=has_load, SPLITS=splits,
        RANKED_TILES=ranked_tiles, PLAIN_TILES=plain_tiles, BLOCK_N=block_n, BLOCK_M=block_m,
        num_warps=settings["warps"],
    )  # fmt: skip
    if partials is not None:
        finish = LAUNCH_SETTINGS["finish"]
        block_r = min(power_of_two(settings["programs"]), finish["tile_cells"] // block_m)
        finish_kernel[(1,)](
            partials, programs, ranked_rows, *finish_arguments, HAS_LOAD=has_load,
            TILES=power_of_two(ceil_div(programs, block_r)), BLOCK_R=block_r, BLOCK_M=block_m,
            num_warps=finish["warps"],
        )  # fmt: skip
    return out
