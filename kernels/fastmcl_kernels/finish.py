"""From a map's sums over its rows to its shares, its balance and load terms and its loss."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastmcl_kernels.maps import Results
from fastmcl_kernels.tiles import ABSENT, tile_indices

# Slots of the `terms` vector.
EXPERT, FAKE, NON_EXPERT, BALANCE, SPARSITY, LCNN_REAL, LCNN_FAKE, LOAD = (tl.constexpr(slot) for slot in range(8))
SLOTS = tl.constexpr(8)
# The maximum of no values. It is finite, so that the difference of two of them is not NaN.
LOWEST = tl.constexpr(-3.0e38)


class Weights(NamedTuple):
    """Each term's weight."""

    alpha: float
    beta: float
    gamma: float
    lcnn_real: float
    lcnn_fake: float
    beta_load: float


class FinishJob(NamedTuple):
    """What finishes one feature map's loss."""

    partials: Tensor | tl.constexpr
    """`[programs, 3 * BLOCK_M + SLOTS]`: the running maxima, sums of exponentials, counts and terms of each program of
    `terms_kernel`. `ABSENT` when a single program finishes the loss itself."""
    partial_count: int
    ranked_rows: int
    head_count: int
    target: Tensor | tl.constexpr
    """`[M]`, the log of the shares that the balance term aims at. `ABSENT` means uniform."""
    out: Results
    share_stats: Tensor
    """Output; see `Saved`."""
    HAS_LOAD: tl.constexpr
    """Whether the load term applies. Otherwise it is zero."""
    TILES: tl.constexpr
    """The tiles of partial sums to add."""
    BLOCK_R: tl.constexpr
    BLOCK_M: tl.constexpr
    """A tile has `BLOCK_R` programs and `BLOCK_M` heads."""


@triton.jit
def read_scale(scale: tl.tensor) -> tl.tensor:
    """The value of a 0-dim tensor, or 1 for None."""
    return 1.0 if scale is None else tl.load(scale).to(tl.float32)


@triton.jit
def merge_logsumexp(
    running_max: tl.tensor, sum_exp: tl.tensor, new_max: tl.tensor, new_sum_exp: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The online softmax update: add two sums of exponentials, each held as `sum_exp * exp(running_max)`."""
    merged_max = tl.maximum(running_max, new_max)
    return merged_max, sum_exp * tl.exp(running_max - merged_max) + new_sum_exp * tl.exp(new_max - merged_max)


@triton.jit
def reduce_logsumexp(running_max: tl.tensor, sum_exp: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge a tile's sums of exponentials down its rows, to one maximum and one sum for each head."""
    merged_max = tl.max(running_max, axis=0)
    return merged_max, tl.sum(sum_exp * tl.exp(running_max - merged_max[None, :]), axis=0)


@triton.jit
def set_slot(vector: tl.tensor, slot: tl.constexpr, value: tl.tensor) -> tl.tensor:
    """`vector` with `value` at index `slot`, since a Triton tensor cannot be assigned to by index."""
    return tl.where(tl.arange(0, SLOTS) == slot, value, vector)


@triton.jit
def finish(
    job: FinishJob,
    sums: tl.tensor,
    running_max: tl.tensor,
    sum_exp: tl.tensor,
    expert_counts: tl.tensor,
    weights: Weights,
    balance_scale: tl.tensor,
    lcnn_scale: tl.tensor,
) -> tl.tensor:
    """Turn a map's totals into the shares, the balance and load terms and the loss. Store them, and return the loss.

    `sums` holds the terms by slot. For each head, `sum_exp * exp(running_max)` is its softmax summed over the ranked
    rows, and `expert_counts` the rows that chose it. The rest is as in `finish_kernel`.
    """
    heads = tl.arange(0, job.BLOCK_M)
    is_head = heads < job.head_count
    uniform = tl.zeros((job.BLOCK_M,), tl.float32) - tl.log(tl.cast(job.head_count, tl.float32))
    log_target = uniform
    if job.target is not ABSENT:
        log_target = tl.load(job.target + heads, mask=is_head, other=0.0).to(tl.float32)
    target_share = tl.where(is_head, tl.exp(log_target), 0.0)

    # With no ranked rows there is nothing to balance, and the share reads as uniform.
    seen = is_head & (job.ranked_rows > 0)
    sum_exp = tl.where(seen, sum_exp, 1.0)
    rows = tl.maximum(tl.cast(job.ranked_rows, tl.float32), 1.0)
    log_mean = tl.where(seen, running_max + tl.log(sum_exp / rows), uniform)
    values = set_slot(sums, BALANCE, tl.sum(target_share * tl.where(target_share == 0.0, 0.0, log_target - log_mean)))

    beta = weights.beta * read_scale(balance_scale)
    factors = set_slot(tl.full((SLOTS,), 1.0, tl.float32), NON_EXPERT, weights.alpha)
    factors = set_slot(set_slot(factors, BALANCE, beta), SPARSITY, weights.gamma)
    factors = set_slot(factors, LCNN_REAL, weights.lcnn_real * read_scale(lcnn_scale))
    factors = set_slot(factors, LCNN_FAKE, weights.lcnn_fake * read_scale(lcnn_scale))
    factors = set_slot(factors, LOAD, weights.beta_load)

    log_share_grad = -beta * target_share
    if job.HAS_LOAD:
        # The load term is M Σ f q − 1 with f constant, so each summand is its own derivative by log q.
        choices = expert_counts.to(tl.float32)
        head_load = tl.cast(job.head_count, tl.float32) * choices * tl.exp(log_mean) / tl.sum(choices)
        values = set_slot(values, LOAD, tl.sum(head_load) - 1.0)
        log_share_grad += weights.beta_load * head_load

    loss = tl.sum(factors * values)
    tl.store(job.out.loss, loss)
    tl.store(job.out.terms + tl.arange(0, SLOTS), values)
    tl.store(job.out.log_share + heads, log_mean, mask=is_head)
    tl.store(job.out.counts + heads, expert_counts.to(tl.int64), mask=is_head)
    tl.store(job.share_stats + heads, running_max, mask=is_head)
    tl.store(job.share_stats + job.head_count + heads, 1.0 / sum_exp, mask=is_head)
    tl.store(job.share_stats + 2 * job.head_count + heads, log_share_grad, mask=is_head)
    return loss


@triton.jit
def store_partial(
    job: FinishJob, program: tl.tensor, sums: tl.tensor, head_max: tl.tensor, sum_exp: tl.tensor, counts: tl.tensor
) -> None:
    """Leave one program's part of the totals that `finish` takes."""
    heads = tl.arange(0, job.BLOCK_M)
    partial = job.partials + program * (3 * job.BLOCK_M + SLOTS)
    tl.store(partial + heads, head_max)
    tl.store(partial + job.BLOCK_M + heads, sum_exp)
    tl.store(partial + 2 * job.BLOCK_M + heads, counts)
    tl.store(partial + 3 * job.BLOCK_M + tl.arange(0, SLOTS), sums)


@triton.jit
def _finish_partials(job: FinishJob, weights: Weights, balance_scale: tl.tensor, lcnn_scale: tl.tensor) -> tl.tensor:
    """Add up what `store_partial` left, and `finish`."""
    heads = tl.arange(0, job.BLOCK_M)[None, :]
    sums = tl.zeros((job.BLOCK_R, SLOTS), tl.float32)
    sum_exp = tl.zeros((job.BLOCK_R, job.BLOCK_M), tl.float32)
    running_max = sum_exp + LOWEST
    expert_counts = tl.zeros((job.BLOCK_R, job.BLOCK_M), tl.int64)
    for tile in range(job.TILES):
        index = tile_indices(tile, job.BLOCK_R)[:, None]
        partial, present = job.partials + index * (3 * job.BLOCK_M + SLOTS), index < job.partial_count
        new_max = tl.load(partial + heads, mask=present, other=LOWEST)
        new_sum_exp = tl.load(partial + job.BLOCK_M + heads, mask=present, other=0.0)
        running_max, sum_exp = merge_logsumexp(running_max, sum_exp, new_max, new_sum_exp)
        expert_counts += tl.load(partial + 2 * job.BLOCK_M + heads, mask=present, other=0.0).to(tl.int64)
        sums += tl.load(partial + 3 * job.BLOCK_M + tl.arange(0, SLOTS)[None, :], mask=present, other=0.0)
    head_max, head_sum_exp = reduce_logsumexp(running_max, sum_exp)
    head_counts = tl.sum(expert_counts, axis=0)
    return finish(job, tl.sum(sums, axis=0), head_max, head_sum_exp, head_counts, weights, balance_scale, lcnn_scale)


@triton.jit
def finish_kernel(
    jobs: tl.tuple, weights: Weights, balance_scale: tl.tensor, lcnn_scale: tl.tensor, total: tl.tensor
) -> None:
    """The second stage of the reduction: one program adds `terms_kernel`'s partial sums and finishes each map's loss.

    It reads a few values a head from each program, and no logits. The fixed order makes the result repeatable.

    Args:
        jobs: a `FinishJob` for each map.
        weights: the terms' weights.
        balance_scale, lcnn_scale: 0-dim factors of the balance and LCNN weights. None means 1.
        total: output, the sum of the maps' losses, or None.
    """
    losses = 0.0
    for index in tl.static_range(len(jobs)):
        losses += _finish_partials(jobs[index], weights, balance_scale, lcnn_scale)
    if total is not None:
        tl.store(total, losses)
