"""Each kind's loss of one logit with its slope, and the choice of a row's experts."""

import triton
import triton.language as tl


@triton.jit
def softplus(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """softplus(x) and sigmoid(x), both with small relative error far into the tails."""
    small = tl.exp(-tl.abs(x))
    whole = 1.0 + small
    kept = whole - 1.0
    # log1p without libdevice, which the interpreter lacks: rescale by how much of `small` survived the addition.
    log1p = tl.where(kept == 0.0, small, tl.log(whole) * small / tl.where(kept == 0.0, 1.0, kept))
    return tl.maximum(x, 0.0) + log1p, tl.where(x >= 0.0, 1.0, small) / whole


@triton.jit
def fake_loss(s: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if KIND == "bce":
        value, slope = softplus(s)
    elif KIND == "lsgan":
        value, slope = s * s, 2.0 * s
    else:
        # Not tl.maximum, which would drop a NaN.
        value, slope = tl.where(s <= -1.0, 0.0, 1.0 + s), tl.where(s <= -1.0, 0.0, 1.0)
    return value, slope


@triton.jit
def expert_loss(s: tl.tensor, KIND: tl.constexpr, GENERATOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if KIND == "lsgan":
        value, slope = fake_loss(1.0 - s, KIND)
    elif KIND == "hinge" and GENERATOR:
        value, slope = -s, tl.full(s.shape, 1.0, tl.float32)
    else:
        value, slope = fake_loss(-s, KIND)
    return value, -slope


@triton.jit
def soft_loss(s: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if KIND == "lsgan":
        value, slope = fake_loss(s - 0.5, KIND)
    else:
        up, up_slope = softplus(s)
        down, down_slope = softplus(-s)
        value, slope = 0.5 * (up + down), 0.5 * (up_slope - down_slope)
    return value, slope


@triton.jit
def top_heads(s: tl.tensor, inside: tl.tensor, experts: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Mark each row's `experts` highest logits. A tie goes to the lower index."""
    heads = tl.arange(0, BLOCK_M)[None, :]
    free = inside
    taken = 0
    while taken < experts:
        best = tl.max(tl.where(free, s, float("-inf")), axis=1)
        first = tl.min(tl.where(free & (s == best[:, None]), heads, BLOCK_M), axis=1)
        free = free & (heads != first[:, None])
        taken += 1
    return inside & ~free
