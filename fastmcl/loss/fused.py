"""The Triton kernels as PyTorch custom ops. Triton and Dynamo, both slow to load, are imported at the first call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastmcl.device import as_current, check_triton
from fastmcl.loss.config import DISCRIMINATOR_TERMS, GENERATOR_TERMS, LossConfig
from fastmcl.loss.reference import Terms


def _first_present(ranked: Tensor | None, plain: Tensor | None) -> Tensor:
    features = ranked if ranked is not None else plain
    assert features is not None
    return features


def run_forward(
    ranked: Tensor | None,
    plain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor | None,
    target: Tensor | None,
    balance_scale: Tensor | None,
    lcnn_scale: Tensor | None,
    kind: str,
    generator: bool,
    experts: int,
    mean: bool,
    tau: float,
    term_weights: list[float],
    plain_labels: Tensor | None = None,
    own: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return loss, terms, log share and counts, then three tensors that only the backward op reads.

    `ranked` and `plain` are `[N, F]` or `[N, F, positions]`; `fastmcl_kernels` explains the names. `term_weights` is
    alpha, beta, gamma, lcnn_real, lcnn_fake and beta_load. The loss and the log share are differentiable.
    """
    features = _first_present(ranked, plain)
    check_triton(features.device)
    from fastmcl_kernels import Coefficients, Rows, launch_project, launch_terms

    ranked_rows, plain_rows = Rows.of(ranked), Rows.of(plain)
    heads = features.shape[1] if weight is None else weight.shape[0]
    n_ranked, n_plain = max(ranked_rows.layout.rows, 1), max(plain_rows.layout.rows, 1)
    divisors = (n_ranked * experts, n_ranked, n_ranked * heads, n_plain * heads) if mean else (1, 1, 1, 1)
    with as_current(features.device):
        outputs = launch_terms(
            ranked_rows,
            plain_rows,
            Coefficients._make(
                [*term_weights, 1 / tau, *(1 / d for d in divisors), own * (heads if mean else 1), 1 - own]
            ),
            heads=heads,
            device=features.device,
            kind=kind,
            generator=generator,
            experts=experts,
            projected=None if weight is None else launch_project(ranked_rows, plain_rows, weight, features.dtype),
            bias=bias,
            labels=labels,
            plain_labels=plain_labels,
            target=target,
            balance_scale=balance_scale,
            lcnn_scale=lcnn_scale,
        )
    return (*outputs,)


loss_op = torch.library.custom_op("fastmcl::loss", run_forward, mutates_args=())


@loss_op.register_fake
def _loss_shapes(ranked: Tensor | None, plain: Tensor | None, weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    features = _first_present(ranked, plain)
    heads = features.shape[1] if weight is None else weight.shape[0]
    n_ranked, n_plain = (0 if rows is None else rows.numel() // rows.shape[1] for rows in (ranked, plain))

    def empty(*shape: int) -> Tensor:
        return features.new_empty(shape, dtype=torch.float32)

    counts = features.new_empty(heads, dtype=torch.int64)
    saved = empty(n_ranked + n_plain, heads), empty(n_ranked, heads), empty(3, heads)
    return empty(), empty(len(DISCRIMINATOR_TERMS)), empty(heads), counts, *saved


def run_backward(
    ranked: Tensor | None,
    plain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
    loss_grad: Tensor,
    log_share_grad: Tensor | None,
    logit_grads: Tensor,
    log_probs: Tensor,
    share_stats: Tensor,
    tau: float,
) -> list[Tensor]:
    """Return the gradients of those of the first four arguments that `wanted` marks."""
    from fastmcl_kernels import Rows, launch_gradients

    with as_current(logit_grads.device):
        gradients = launch_gradients(
            Rows.of(ranked),
            Rows.of(plain),
            weight,
            bias,
            wanted,
            dtype=_first_present(ranked, plain).dtype,
            loss_grad=loss_grad,
            log_share_grad=log_share_grad,
            logit_grads=logit_grads,
            log_probs=log_probs,
            share_stats=share_stats,
            inverse_tau=1 / tau,
        )
    return [gradient for gradient in gradients if gradient is not None]


loss_backward_op = torch.library.custom_op("fastmcl::loss_backward", run_backward, mutates_args=())


@loss_backward_op.register_fake
def _gradient_shapes(
    ranked: Tensor, plain: Tensor, weight: Tensor, bias: Tensor, wanted: list[bool], *_: Any
) -> list[Tensor]:
    features = [torch.empty_like(x) for x, want in zip((ranked, plain), wanted[:2], strict=True) if want]
    return features + [x.new_empty(x.shape) for x, want in zip((weight, bias), wanted[2:], strict=True) if want]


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


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, terms, _, counts, *saved = output
    # The scales and the target are already folded into `saved`, so the caller may overwrite them before backward.
    ctx.save_for_backward(*inputs[:4], *saved)
    ctx.tau, ctx.arguments = inputs[12], len(inputs)
    ctx.mark_non_differentiable(terms, counts, *saved)
    ctx.set_materialize_grads(False)  # Each zero gradient would cost a launch.


def _backward(
    ctx: Any, loss_grad: Tensor | None, _terms: None, log_share_grad: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "backend 'triton' has no second derivative: use backend 'torch' with create_graph=True, "
            "or MCLHead.score for a gradient penalty"
        )
    *inputs, logit_grads, log_probs, share_stats = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:4])
    if loss_grad is None:
        loss_grad = logit_grads.new_zeros(())
    backward = _untraced(run_backward) if _is_plain_eager(loss_grad) else loss_backward_op
    gradients = iter(backward(*inputs, wanted, loss_grad, log_share_grad, logit_grads, log_probs, share_stats, ctx.tau))
    return *(next(gradients) if want else None for want in wanted), *[None] * (ctx.arguments - 4)


loss_op.register_autograd(_backward, setup_context=_save_for_backward)


class _EagerLoss(torch.autograd.Function):
    """`loss_op` without the dispatcher, whose Python costs about as much as all the rest of a small call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _untraced(run_forward)(*inputs)
        _save_for_backward(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


def fused_loss(
    ranked: Tensor | None,
    plain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    config: LossConfig,
    *,
    generator: bool,
    labels: Tensor | None,
    fake_labels: Tensor | None,
    target: Tensor | None,
    beta: float,
    beta_load: float,
    balance_scale: float | Tensor,
    lcnn_scale: float | Tensor,
) -> tuple[Tensor, Terms, Tensor, Tensor]:
    """Return the loss, the terms, the log share and the counts of this process's rows."""
    for name, tensor in (("fake" if generator else "real", ranked), ("fake", plain), ("weight", weight)):
        if tensor is not None and tensor.dtype == torch.float64:
            raise ValueError(f"{name} is float64, which only backend 'torch' takes")
    ranked, plain = (x if x is None or x.ndim <= 3 else x.flatten(2) for x in (ranked, plain))
    # A tensor scale is read by the kernel, and a float is folded into the weights, so neither costs a launch.
    balance_tensor, balance_float = (balance_scale, 1.0) if isinstance(balance_scale, Tensor) else (None, balance_scale)
    lcnn_tensor, lcnn_float = (lcnn_scale, 1.0) if isinstance(lcnn_scale, Tensor) else (None, lcnn_scale)
    lcnn = [config.lcnn_real * lcnn_float, config.lcnn_fake * lcnn_float]
    forward = _EagerLoss.apply if _is_plain_eager(_first_present(ranked, plain)) else loss_op
    loss, values, log_share, counts, *_ = forward(
        ranked, plain, weight, bias, labels, target, balance_tensor, lcnn_tensor,
        config.kind, generator, config.experts, config.reduction == "mean", config.tau,
        [config.alpha, beta * balance_float, config.gamma, *lcnn, beta_load], fake_labels, config.own,
    )  # fmt: skip
    terms = dict(zip(DISCRIMINATOR_TERMS, values.unbind(), strict=True))
    return loss, {name: terms[name] for name in GENERATOR_TERMS} if generator else terms, log_share, counts
