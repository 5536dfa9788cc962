"""From logits to every term of the loss, in one pass that also leaves each logit's gradient for the backward kernel.

One small map is one program, which finishes the loss itself. Otherwise each program stores its partial sums, and a
second launch adds them in a fixed order: a two-stage reduction.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.finish import (
    EXPERT,
    FAKE,
    LCNN_FAKE,
    LCNN_REAL,
    LOWEST,
    NON_EXPERT,
    SLOTS,
    SPARSITY,
    FinishJob,
    Weights,
    finish,
    finish_kernel,
    merge_logsumexp,
    read_scale,
    reduce_logsumexp,
    set_slot,
    store_partial,
)
from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.maps import MapInputs, Results, Saved
from fastmcl_kernels.pointwise import KINDS, expert_loss, fake_loss, soft_loss, softplus, top_heads
from fastmcl_kernels.tiles import (
    ABSENT,
    Grid,
    Layout,
    Rows,
    addresses,
    ceil_div,
    constant,
    launch_grid,
    locate,
    or_absent,
    partition_tiles,
    power_of_two,
    tile_indices,
)

FEW_CELLS = 4096


class Factors(NamedTuple):
    """What the reduction multiplies a map's sums by, and how a labelled fake's weight is split."""

    per_expert: float
    per_ranked_row: float
    per_ranked_logit: float
    per_plain_logit: float
    every_head: float
    """The weight of each logit of a labelled plain row, as a multiple of `per_plain_logit`."""
    own_head: float
    """What its expert's logit has on top of that."""


class TermsJob(NamedTuple):
    """One feature map's arguments to `terms_kernel`."""

    grid: Grid
    """Groups of rows."""
    ranked: Rows
    plain: Rows
    """These two hold logits."""
    split_stride: int
    """The elements between two splits of `project_kernel`'s partial logits."""
    bias: Tensor | tl.constexpr
    bias_stride: int
    factors: Factors
    logit_grads: Tensor
    log_probs: Tensor | tl.constexpr
    """These two are outputs; see `Saved`."""
    totals: FinishJob
    """The number of heads, a tile's `BLOCK_M` of them, and where the sums over the rows go."""
    SPLITS: tl.constexpr
    """The partial logits to add up for each logit."""
    RANKED_TILES: tl.constexpr
    PLAIN_TILES: tl.constexpr
    """The tiles of each set that a program takes."""
    BLOCK_N: tl.constexpr
    """A tile's rows."""


@triton.jit
def _load_logits(
    job: TermsJob, source: Rows, rows: tl.tensor, heads: tl.tensor, inside: tl.tensor, head_bias: tl.tensor
) -> tl.tensor:
    """Load the `[rows, heads]` tile of logits where `inside`, adding up the partial ones and the bias."""
    cells = addresses(source, rows, heads)
    s = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, job.SPLITS):
        cells += job.split_stride
        s += tl.load(cells, mask=inside, other=0.0)
    return s + head_bias[None, :]


@triton.jit
def _given_experts(
    labels: tl.tensor, layout: Layout, rows: tl.tensor, heads: tl.tensor, head_count: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Mark the head that each row's sample names. Also return the tile `total`, with NaN where there is none such."""
    label = tl.load(labels + rows // layout.positions, mask=rows < layout.rows, other=0)[:, None]
    return label == heads[None, :], tl.where((label < 0) | (label >= head_count), float("nan"), total)


@triton.jit
def _terms(
    job: TermsJob,
    program: tl.tensor,
    labels: tl.tensor,
    plain_labels: tl.tensor,
    experts: tl.tensor,
    inverse_tau: tl.tensor,
    weights: Weights,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    KIND: tl.constexpr,
    GENERATOR: tl.constexpr,
) -> None:
    head_count, factors = job.totals.head_count, job.factors
    heads = tl.arange(0, job.totals.BLOCK_M)
    is_head = heads < head_count
    head_bias = tl.zeros((job.totals.BLOCK_M,), tl.float32)
    if job.bias is not ABSENT:
        head_bias = tl.load(job.bias + heads.to(tl.int64) * job.bias_stride, mask=is_head, other=0.0).to(tl.float32)

    # Sums stay cell by cell inside the loops, so that threads exchange values once, at the end.
    zeros = tl.zeros((job.BLOCK_N, job.totals.BLOCK_M), tl.float32)
    sums = tl.zeros((SLOTS,), tl.float32)
    running_max, sum_exp, expert_counts = zeros + LOWEST, zeros, zeros

    if job.ranked.data is not ABSENT:
        expert_sum, soft_sum, sigmoid_sum, square_sum = zeros, zeros, zeros, zeros
        lcnn_factor = 2.0 * weights.lcnn_real * factors.per_ranked_logit * read_scale(lcnn_scale)
        for tile in range(job.RANKED_TILES):
            rows = tile_indices(program * job.RANKED_TILES + tile, job.BLOCK_N)
            inside = (rows < job.ranked.layout.rows)[:, None] & is_head[None, :]
            s = _load_logits(job, job.ranked, rows, heads, inside, head_bias)

            if labels is None:
                is_expert = top_heads(s, inside, experts, job.totals.BLOCK_M)
            else:
                is_expert, expert_sum = _given_experts(labels, job.ranked.layout, rows, heads, head_count, expert_sum)
                is_expert &= inside
            expert_counts += is_expert.to(tl.float32)

            expert, expert_grad = expert_loss(s, KIND, GENERATOR)
            soft, soft_grad = soft_loss(s, KIND)
            expert_sum += tl.where(is_expert, expert, 0.0)
            soft_sum += tl.where(inside & ~is_expert, soft, 0.0)
            soft_factor = weights.alpha * factors.per_ranked_row
            grad = tl.where(is_expert, factors.per_expert * expert_grad, soft_factor * soft_grad)
            if not GENERATOR:
                sigmoid = softplus(s)[1]
                sigmoid_sum += tl.where(inside, sigmoid, 0.0)
                square_sum += tl.where(inside, s * s, 0.0)
                grad += weights.gamma * factors.per_ranked_row * sigmoid * softplus(-s)[1] + lcnn_factor * s

            s = tl.where(is_head[None, :], s, float("-inf"))
            shifted = (s - tl.max(s, axis=1)[:, None]) * inverse_tau
            log_prob = shifted - tl.log(tl.sum(tl.exp(shifted), axis=1))[:, None]
            running_max, sum_exp = merge_logsumexp(
                running_max, sum_exp, tl.where(inside, log_prob, LOWEST), inside.to(tl.float32)
            )

            cells = rows[:, None] * head_count + heads[None, :]
            tl.store(job.logit_grads + cells, grad, mask=inside)
            tl.store(job.log_probs + cells, log_prob, mask=inside)
        sums = set_slot(sums, EXPERT, tl.sum(expert_sum) * factors.per_expert)
        sums = set_slot(sums, NON_EXPERT, tl.sum(soft_sum) * factors.per_ranked_row)
        if not GENERATOR:
            sums = set_slot(sums, SPARSITY, tl.sum(sigmoid_sum) * factors.per_ranked_row)
            sums = set_slot(sums, LCNN_REAL, tl.sum(square_sum) * factors.per_ranked_logit)

    if job.plain.data is not ABSENT:
        fake_sum, square_sum = zeros, zeros
        lcnn_factor = 2.0 * weights.lcnn_fake * read_scale(lcnn_scale)
        for tile in range(job.PLAIN_TILES):
            rows = tile_indices(program * job.PLAIN_TILES + tile, job.BLOCK_N)
            inside = (rows < job.plain.layout.rows)[:, None] & is_head[None, :]
            s = _load_logits(job, job.plain, rows, heads, inside, head_bias)
            fake, fake_grad = fake_loss(s, KIND)
            if plain_labels is not None:
                is_own, fake_sum = _given_experts(plain_labels, job.plain.layout, rows, heads, head_count, fake_sum)
                share = factors.every_head + tl.where(is_own, factors.own_head, 0.0)
                fake, fake_grad = share * fake, share * fake_grad
            fake_sum += tl.where(inside, fake, 0.0)
            square_sum += tl.where(inside, s * s, 0.0)
            cells = (job.ranked.layout.rows + rows)[:, None] * head_count + heads[None, :]
            tl.store(job.logit_grads + cells, factors.per_plain_logit * (fake_grad + lcnn_factor * s), mask=inside)
        sums = set_slot(sums, FAKE, tl.sum(fake_sum) * factors.per_plain_logit)
        sums = set_slot(sums, LCNN_FAKE, tl.sum(square_sum) * factors.per_plain_logit)

    head_max, head_sum_exp = reduce_logsumexp(running_max, sum_exp)
    head_counts = tl.sum(expert_counts, axis=0)
    if job.totals.partials is ABSENT:
        finish(job.totals, sums, head_max, head_sum_exp, head_counts, weights, balance_scale, lcnn_scale)
    else:
        store_partial(job.totals, program, sums, head_max, head_sum_exp, head_counts)


@triton.jit
def terms_kernel(
    jobs: tl.tuple,
    labels: tl.tensor,
    plain_labels: tl.tensor,
    experts: tl.tensor,
    inverse_tau: tl.tensor,
    weights: Weights,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
    KIND: tl.constexpr,
    GENERATOR: tl.constexpr,
) -> None:
    """Compute every term and each logit's gradient in one pass over each map's logits.

    Each logit is read once. The expert mask and the elementwise losses stay in registers, where separate ops would
    write and read back a `[rows, M]` tensor for each. The shares are an online softmax (a running maximum and sum of
    exponentials) down the rows, in log space, so a starved head does not underflow.

    Args:
        jobs: a `TermsJob` for each map.
        labels: int64, each ranked sample's expert. None chooses the top k.
        plain_labels: int64, the head that takes most of each plain sample's weight. None weighs all heads alike.
        experts: k.
        inverse_tau: 1 / the softmax's temperature.
        weights: the terms' weights.
        balance_scale, lcnn_scale: 0-dim factors of the balance and LCNN weights. None means 1.
        KIND: one of `KINDS`.
        GENERATOR: whether this is the generator's loss.
    """
    for index in tl.static_range(len(jobs)):
        is_mine, program, _ = locate(jobs[index].grid, len(jobs))
        if is_mine:
            _terms(
                jobs[index], program, labels, plain_labels, experts, inverse_tau, weights, balance_scale, lcnn_scale,
                KIND, GENERATOR,
            )  # fmt: skip


def _projected(rows: Rows, logits: Tensor, first_row: int) -> Rows:
    """The part of `launch_project`'s result that came from these feature rows."""
    if rows.data is ABSENT:
        return rows
    heads, positions = logits.shape[2], rows.layout.positions
    return Rows(logits[0, first_row:], Layout(rows.layout.rows, positions, positions * heads, 1, heads))


def _factors(ranked_rows: int, plain_rows: int, heads: int, experts: int, reduction: str, own: float) -> Factors:
    ranked_rows, plain_rows = (1, 1) if reduction == "sum" else (max(ranked_rows, 1), max(plain_rows, 1))
    if reduction != "mean":
        heads = experts = 1
    per_ranked = 1 / (ranked_rows * experts), 1 / ranked_rows, 1 / (ranked_rows * heads)
    return Factors(*per_ranked, 1 / (plain_rows * heads), 1 - own, own * heads)


def launch_terms(
    maps: Sequence[MapInputs],
    projected: Sequence[Tensor | None],
    targets: Sequence[Tensor | None],
    weights: Weights,
    *,
    kind: str,
    generator: bool,
    experts: int,
    reduction: str,
    tau: float,
    own: float,
    labels: Tensor | None,
    plain_labels: Tensor | None,
    balance_scale: Tensor | None,
    lcnn_scale: Tensor | None,
) -> tuple[list[tuple[Results, Saved]], Tensor | None]:
    """Compute each map's loss, and their sum if there are several.

    A map's logits are its `projected`, from `launch_project`, or its own rows where that is None. `terms_kernel` and
    `FinishJob` describe the other arguments.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}; got {kind!r}")
    device = maps[0].features.device

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=device)

    total = empty() if len(maps) > 1 else None
    jobs: list[TermsJob] = []
    outputs, warps = [], 0
    for inputs, logits, target in zip(maps, projected, targets, strict=True):
        ranked, plain, heads, bias = Rows.of(inputs.ranked), Rows.of(inputs.plain), inputs.heads, inputs.bias
        ranked_rows, rows = ranked.layout.rows, ranked.layout.rows + plain.layout.rows
        if logits is not None:
            ranked, plain = _projected(ranked, logits, 0), _projected(plain, logits, ranked_rows)

        block_m = max(2, power_of_two(heads))
        settings = LAUNCH_SETTINGS["terms_few_rows" if rows * block_m <= FEW_CELLS else "terms_many_rows"]
        block_n, warps = settings["tile_cells"] // block_m, max(warps, settings["warps"])
        programs, ranked_tiles, plain_tiles = partition_tiles(ranked, plain, block_n, settings["programs"])
        partials = empty(programs, 3 * block_m + SLOTS.value) if programs > 1 or total is not None else ABSENT
        block_r = min(power_of_two(settings["programs"]), LAUNCH_SETTINGS["finish"]["tile_cells"] // block_m)

        out = Results(empty(), empty(SLOTS.value), empty(heads), torch.empty(heads, dtype=torch.int64, device=device))
        saved = Saved(empty(rows, heads), empty(ranked_rows, heads), empty(3, heads))
        outputs.append((out, saved))
        has_load = ranked_rows > 0 and heads > 1 and labels is None and not generator
        totals = FinishJob(
            partials, programs, ranked_rows, heads, ABSENT if target is None else target.contiguous(),
            out, saved.share_stats,
            *map(constant, (has_load, power_of_two(ceil_div(programs, block_r)), block_r, block_m)),
        )  # fmt: skip
        job = TermsJob(
            Grid.after(jobs, programs), ranked, plain, rows * heads,
            or_absent(bias), 0 if bias is None else bias.stride(0),
            _factors(ranked_rows, plain.layout.rows, heads, experts, reduction, own),
            saved.logit_grads, saved.log_probs if ranked_rows else ABSENT, totals,
            *map(constant, (1 if logits is None else len(logits), ranked_tiles, plain_tiles, block_n)),
        )  # fmt: skip
        jobs.append(job)

    terms_kernel[launch_grid(jobs)](
        tuple(jobs), *(None if given is None else given.contiguous() for given in (labels, plain_labels)),
        experts, 1 / tau, weights, balance_scale, lcnn_scale, KIND=kind, GENERATOR=generator, num_warps=warps,
    )  # fmt: skip
    if jobs[0].totals.partials is not ABSENT:
        finish_kernel[(1,)](
            tuple(job.totals for job in jobs), weights, balance_scale, lcnn_scale, total,
            num_warps=LAUNCH_SETTINGS["finish"]["warps"],
        )  # fmt: skip
    return outputs, total
