"""The Triton kernels as PyTorch custom ops. Triton and Dynamo, both slow to load, are imported at the first call.

An op takes and gives flat lists, which hold a fixed number of entries for each feature map in turn.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmcl.device import as_current, check_triton
from fastmcl.loss.config import DISCRIMINATOR_TERMS, GENERATOR_TERMS, LossConfig
from fastmcl.loss.maps import FeatureMap, LossOutput, SharedInputs, SummedLoss, summed

MOST_MAPS = 8
"""In one launch. The kernels are unrolled over their maps, and CUDA limits the size of a kernel's arguments."""
INPUTS = len(FeatureMap._fields)
DIFFERENTIABLE = 4
"""The first of a map's inputs: ranked, plain, weight and bias."""
OUTPUTS = 7
"""For each map: loss, terms, log share and counts, then three tensors that only the backward op reads."""
BACKWARD_INPUTS = 9
"""For each map: its differentiable inputs, the gradients of its loss and log share, and those three tensors."""


def _by_map(values: Sequence[Any], each: int) -> list[Sequence[Any]]:
    return [values[start : start + each] for start in range(0, len(values) - each + 1, each)]


def _with_gaps(values: Iterable[Any], present: Sequence[bool]) -> list[Any]:
    """`values` at the places that `present` marks, and None at the rest."""
    remaining = iter(values)
    return [next(remaining) if here else None for here in present]


def _maps(tensors: list[Tensor], present: list[bool]) -> list[FeatureMap]:
    return [FeatureMap(*inputs) for inputs in _by_map(_with_gaps(tensors, present), INPUTS)]


def run_forward(
    tensors: list[Tensor],
    present: list[bool],
    labels: Tensor | None,
    plain_labels: Tensor | None,
    balance_scale: Tensor | None,
    lcnn_scale: Tensor | None,
    kind: str,
    generator: bool,
    experts: int,
    reduction: str,
    own: float,
    tau: float,
    term_weights: list[float],
) -> list[Tensor]:
    """Return each map's `OUTPUTS`, and last, if there are several maps, the sum of their losses.

    `tensors` holds those fields of each `FeatureMap` that `present` marks, since autograd ignores a list with a None.
    The rows are `[N, F]` or `[N, F, positions]`. `term_weights` is alpha, beta, gamma, lcnn_real, lcnn_fake and
    beta_load. The losses and the log shares are differentiable.
    """
    device = tensors[0].device
    check_triton(device)
    from fastmcl_kernels import MapInputs, Weights, launch_project, launch_terms

    maps = _maps(tensors, present)
    inputs = [MapInputs(*one[:DIFFERENTIABLE]) for one in maps]
    with as_current(device):
        outputs, total = launch_terms(
            inputs,
            launch_project(inputs),
            [one.target for one in maps],
            Weights._make(term_weights),
            kind=kind,
            generator=generator,
            experts=experts,
            reduction=reduction,
            tau=tau,
            own=own,
            labels=labels,
            plain_labels=plain_labels,
            balance_scale=balance_scale,
            lcnn_scale=lcnn_scale,
        )
    flat = [tensor for results, saved in outputs for tensor in (*results, *saved)]
    return flat if total is None else [*flat, total]


loss_op = torch.library.custom_op("fastmcl::loss", run_forward, mutates_args=())


@loss_op.register_fake
def _loss_shapes(tensors: list[Tensor], present: list[bool], *_: Any) -> list[Tensor]:
    def empty(*shape: int) -> Tensor:
        return tensors[0].new_empty(shape, dtype=torch.float32)

    maps, outputs = _maps(tensors, present), []
    for ranked, plain, weight, _bias, _target in maps:
        heads = next(x.shape[1] for x in (ranked, plain) if x is not None) if weight is None else weight.shape[0]
        n_ranked, n_plain = (0 if rows is None else rows.numel() // rows.shape[1] for rows in (ranked, plain))
        counts = tensors[0].new_empty(heads, dtype=torch.int64)
        saved = empty(n_ranked + n_plain, heads), empty(n_ranked, heads), empty(3, heads)
        outputs += [empty(), empty(len(DISCRIMINATOR_TERMS)), empty(heads), counts, *saved]
    return outputs if len(maps) == 1 else [*outputs, empty()]


def run_backward(tensors: list[Tensor | None], wanted: list[bool], tau: float) -> list[Tensor]:
    """From each map's `BACKWARD_INPUTS`, return the gradients of the differentiable inputs that `wanted` marks."""
    from fastmcl_kernels import MapBackward, MapInputs, Saved, launch_gradients

    maps = [
        MapBackward(MapInputs(*inputs), wants, loss_grad, log_share_grad, Saved(logit_grads, log_probs, share_stats))
        for (*inputs, loss_grad, log_share_grad, logit_grads, log_probs, share_stats), wants in zip(
            _by_map(tensors, BACKWARD_INPUTS), _by_map(wanted, DIFFERENTIABLE), strict=True
        )
    ]
    with as_current(maps[0].loss_grad.device):
        return launch_gradients(maps, tau)


loss_backward_op = torch.library.custom_op("fastmcl::loss_backward", run_backward, mutates_args=())


@loss_backward_op.register_fake
def _gradient_shapes(tensors: list[Tensor | None], wanted: list[bool], tau: float) -> list[Tensor]:
    gradients = []
    for inputs, wants in zip(_by_map(tensors, BACKWARD_INPUTS), _by_map(wanted, DIFFERENTIABLE), strict=True):
        gradients += [torch.empty_like(x) for x, want in zip(inputs[:2], wants[:2], strict=True) if want]
        gradients += [x.new_empty(x.shape) for x, want in zip(inputs[2:4], wants[2:], strict=True) if want]
    return gradients


_UNTRACED: dict[Callable[..., Any], Callable[..., Any]] = {}


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` hidden from Dynamo, which may skip a caller and still try to trace what it calls."""
    if function not in _UNTRACED:  # Wrapped at first use, because `disable` imports Dynamo.
        _UNTRACED[function] = torch.compiler.disable(function)
    return _UNTRACED[function]


def _is_plain_eager(tensor: Tensor) -> bool:
    """Whether nothing traces or intercepts this call, so that it may skip the dispatcher."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return False
    return not torch.utils._python_dispatch.is_in_torch_dispatch_mode()  # torch has no public way to ask.


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.present, *_, ctx.tau, _ = inputs
    ctx.arguments = len(inputs)
    kept, constant = [], []
    for one, (_, terms, _, counts, *saved) in zip(_maps(tensors, ctx.present), _by_map(output, OUTPUTS), strict=True):
        # The scales and the target are already folded into `saved`, so the caller may overwrite them before backward.
        kept += [*one[:DIFFERENTIABLE], *saved]
        constant += [terms, counts, *saved]
    ctx.save_for_backward(*kept)
    ctx.mark_non_differentiable(*constant)
    ctx.set_materialize_grads(False)  # Each zero gradient would cost a launch.


def _gradients(ctx: Any, needed: Sequence[bool], upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradient of each of the op's `tensors` that is `needed`, from those of its outputs."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "backend 'triton' has no second derivative: use backend 'torch' with create_graph=True, "
            "or MCLHead.score for a gradient penalty"
        )
    needs, outputs = _by_map(_with_gaps(needed, ctx.present), INPUTS), _by_map(upstream, OUTPUTS)
    total_grad, kept = upstream[-1] if len(outputs) > 1 else None, ctx.saved_tensors
    arguments, wanted, computed = [], [], []
    for (*inputs, logit_grads, log_probs, share_stats), need, (loss_grad, _, log_share_grad, *_) in zip(
        _by_map(kept, len(kept) // len(outputs)), needs, outputs, strict=True
    ):
        if total_grad is not None:
            loss_grad = total_grad if loss_grad is None else loss_grad + total_grad
        is_used = loss_grad is not None or log_share_grad is not None
        wants = [is_used and bool(flag) for flag in need[:DIFFERENTIABLE]]
        computed += [*wants, False]
        if any(wants):
            loss_grad = logit_grads.new_zeros(()) if loss_grad is None else loss_grad
            arguments += [*inputs, loss_grad, log_share_grad, logit_grads, log_probs, share_stats]
            wanted += wants
    if not wanted:
        return [None] * len(needed)
    backward = _untraced(run_backward) if _is_plain_eager(arguments[DIFFERENTIABLE]) else loss_backward_op
    gradients = _with_gaps(backward(arguments, wanted, ctx.tau), computed)
    return [gradient for gradient, here in zip(gradients, ctx.present, strict=True) if here]


def _backward(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    return _gradients(ctx, ctx.needs_input_grad[0], upstream), *[None] * (ctx.arguments - 1)


loss_op.register_autograd(_backward, setup_context=_save_for_backward)


class _EagerLoss(torch.autograd.Function):
    """`loss_op` without the dispatcher, whose Python costs about as much as all the rest of a small call."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        output = _untraced(run_forward)(tensors, *settings)
        _save_for_backward(ctx, (tensors, *settings), output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], upstream)


def _kernel_inputs(one: FeatureMap, generator: bool) -> list[Tensor | None]:
    for name, tensor in (("fake" if generator else "real", one.ranked), ("fake", one.plain), ("weight", one.weight)):
        if tensor is not None and tensor.dtype == torch.float64:
            raise ValueError(f"{name} is float64, which only backend 'torch' takes")
    rows = [x if x is None or x.ndim <= 3 else x.flatten(2) for x in (one.ranked, one.plain)]
    return [*rows, one.weight, one.bias, one.target]


def fused_loss(
    maps: Sequence[FeatureMap], config: LossConfig, shared: SharedInputs, beta: float, beta_load: float
) -> SummedLoss:
    """Each map's loss on this process's rows, with a log share that is differentiable, and their sum."""
    if len(maps) > MOST_MAPS:
        first, rest = (
            fused_loss(part, config, shared, beta, beta_load) for part in (maps[:MOST_MAPS], maps[MOST_MAPS:])
        )
        return SummedLoss(first.loss + rest.loss, first.maps + rest.maps)
    generator, labels, fake_labels, balance_scale, lcnn_scale = shared
    # A tensor scale is read by the kernel, and a float is folded into the weights, so neither costs a launch.
    balance_tensor, balance_float = (balance_scale, 1.0) if isinstance(balance_scale, Tensor) else (None, balance_scale)
    lcnn_tensor, lcnn_float = (lcnn_scale, 1.0) if isinstance(lcnn_scale, Tensor) else (None, lcnn_scale)
    lcnn = [config.lcnn_real * lcnn_float, config.lcnn_fake * lcnn_float]
    inputs = [x for one in maps for x in _kernel_inputs(one, generator)]
    tensors = [x for x in inputs if x is not None]
    settings = (
        [x is not None for x in inputs], labels, fake_labels, balance_tensor, lcnn_tensor,
        config.kind, generator, config.experts, config.reduction, config.own, config.tau,
        [config.alpha, beta * balance_float, config.gamma, *lcnn, beta_load],
    )  # fmt: skip
    flat = _EagerLoss.apply(settings, *tensors) if _is_plain_eager(tensors[0]) else loss_op(tensors, *settings)

    outputs = []
    for loss, values, log_share, counts, *_ in _by_map(flat, OUTPUTS):
        terms = dict(zip(DISCRIMINATOR_TERMS, values.unbind(), strict=True))
        terms = {name: terms[name] for name in GENERATOR_TERMS} if generator else terms
        outputs.append(LossOutput(loss, terms, log_share, counts))
    return summed(outputs) if len(maps) == 1 else SummedLoss(flat[-1], outputs)
