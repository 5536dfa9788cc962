"""The loss as modules that remember q between the discriminator's step and the generator's."""

import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastmcl.loss.across_ranks import Replica
from fastmcl.loss.checks import check_backend, check_inputs
from fastmcl.loss.config import MAX_HEADS, Backend, LossConfig, check_count
from fastmcl.loss.functional import DEFAULT_CONFIG, summed_loss
from fastmcl.loss.logits import shaped_logits
from fastmcl.loss.maps import FeatureMap, LossOutput, SharedInputs, SummedLoss
from fastmcl.loss.pretrained import ConvInput, LinearInput, perturbed_copies, read_layer
from fastmcl.loss.reference import top_heads
from fastmcl.loss.share_keeper import ShareKeeper, read_shares, write_shares

Group = dist.ProcessGroup | Literal["default"] | None
Side = Literal["discriminator", "generator"]

ONE_SCORE_ADVICE = (
    "For one score a sample, as from Conv2d(C, 1, 4) on a 4×4 map, flatten the features and set in_features to "
    "C·H·W, or use MCLHead.from_layer(layer)"
)
PATCH_WARNING = (
    "MCLHead got [N, F, *spatial] features, so it scores each position on its own, as a patch discriminator. "
    f"Pass patches=True if that is meant. {ONE_SCORE_ADVICE}"
)


class MCLLoss(nn.Module):
    """The loss on `[N, M, *spatial]` logits, for a last layer that stays in your network.

    `group` holds the ranks whose rows make up the shares: by default every rank, once torch.distributed is
    initialised. None keeps them local. In `eval()` nothing is communicated and q is left alone.
    """

    log_share: Tensor

    def __init__(
        self,
        heads: int = 10,
        config: LossConfig = DEFAULT_CONFIG,
        *,
        backend: Backend = "auto",
        group: Group = "default",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_count("heads", heads, MAX_HEADS)
        check_backend(backend)
        if config.experts > heads:
            raise ValueError(f"experts is {config.experts}, but there are only {heads} heads")
        self.heads, self.config, self.backend, self.group = heads, config, backend, group
        self.register_buffer("log_share", torch.full((heads,), -math.log(heads), device=device))
        self._share_keeper = ShareKeeper()

    def discriminator_loss(
        self,
        real: Tensor | None,
        fake: Tensor | None,
        *,
        balance_scale: float | Tensor = 1.0,
        lcnn_scale: float | Tensor = 1.0,
        labels: Tensor | None = None,
        fake_labels: Tensor | None = None,
    ) -> LossOutput:
        """See `fastmcl.discriminator_loss`. Remembers q when `real` is given."""
        self._before_loss()
        given = {} if fake_labels is None else {"fake_labels": fake_labels}
        return self(
            real, fake, loss="discriminator", balance_scale=balance_scale, lcnn_scale=lcnn_scale, labels=labels, **given
        )

    def generator_loss(
        self, fake: Tensor, *, balance_scale: float | Tensor = 1.0, labels: Tensor | None = None
    ) -> LossOutput:
        """See `fastmcl.generator_loss`. Uses the remembered q, which starts uniform."""
        self._before_loss()
        return self(fake, loss="generator", balance_scale=balance_scale, labels=labels)

    def score(self, features: Tensor) -> Tensor:
        """Each row's mean expert logit, `[N, *spatial]`. Twice differentiable: the D(x) of a gradient penalty.

        It takes what the loss methods take, which for `MCLLoss` is the logits.
        """
        logits = self._logits(features)
        return logits.gather(1, top_heads(logits, self.config.experts)).mean(dim=1)

    def assign(self, features: Tensor) -> Tensor:
        """Each row's experts, best first: int64 `[N, k, *spatial]`. It takes what `score` takes."""
        with torch.no_grad():
            return top_heads(self._logits(features), self.config.experts)

    def overfitting_signal(self, real: Tensor, fake: Tensor) -> Tensor:
        """The r_t of adaptive discriminator augmentation (ADA), from this rank's rows: 0-dim, in [-1, 1].

        It is the mean sign of the real scores about the midpoint of the mean real and mean fake score. ADA takes the
        sign about zero, but an expert that cannot tell real from fake scores about log M.
        """
        with torch.no_grad():
            real_scores, fake_scores = self.score(real), self.score(fake)
            return (real_scores - (real_scores.mean() + fake_scores.mean()) / 2).sign().mean()

    def forward(self, *inputs: Any, loss: Side | Literal["deferred"] | None = None, **options: Any) -> Any:
        """The loss methods come through here, so that hooks and parametrisations apply to them.

        "deferred" gives the `FeatureMap` that the loss would take, for one call that serves several modules.
        """
        if loss is None:
            raise TypeError("call MCLLoss's discriminator_loss(real, fake) or generator_loss(fake)")
        for logits in inputs:
            self._check_heads(logits)
        return (
            FeatureMap.of(inputs, None, None) if loss == "deferred" else self._loss(loss, inputs, None, None, options)
        )

    def _check_heads(self, logits: object) -> None:
        if isinstance(logits, Tensor) and logits.ndim >= 2 and logits.shape[1] != self.heads:
            raise ValueError(f"heads is {self.heads}, but the logits have shape {list(logits.shape)}")

    def _logits(self, features: Tensor) -> Tensor:
        """The `[N, M, *spatial]` logits of an input, in fp32 or wider."""
        self._check_heads(features)
        check_inputs({"logits": features}, None, None, self.config)
        return features.to(torch.promote_types(features.dtype, torch.float32))

    def _before_loss(self) -> None:
        """A subclass's chance to set its weights before the forward hooks, such as spectral norm's, read them."""

    def _active_group(self) -> dist.ProcessGroup | None:
        if not self.training:
            return None
        if isinstance(self.group, str):
            return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
        return self.group

    def _loss(
        self, loss: str, inputs: tuple[Any, ...], weight: Tensor | None, bias: Tensor | None, options: dict[str, Any]
    ) -> LossOutput:
        return remembered_loss([self], [FeatureMap.of(inputs, weight, bias)], loss, **options).maps[0]

    def extra_repr(self) -> str:
        return f"heads={self.heads}, kind={self.config.kind}, experts={self.config.experts}"


def remembered_loss(
    modules: Sequence[MCLLoss],
    maps: Sequence[FeatureMap],
    loss: str,
    *,
    balance_scale: float | Tensor = 1.0,
    lcnn_scale: float | Tensor = 1.0,
    labels: Tensor | None = None,
    fake_labels: Tensor | None = None,
) -> SummedLoss:
    """The loss of each module's map, with its q read or remembered. All must have the first one's settings."""
    first, generator = modules[0], loss == "generator"
    keepers, buffers = [module._share_keeper for module in modules], [module.log_share for module in modules]
    if generator:
        maps = [one.with_target(q) for one, q in zip(maps, read_shares(keepers, buffers), strict=True)]
    shared = SharedInputs(generator, labels, fake_labels, balance_scale, lcnn_scale)
    output = summed_loss(maps, first.config, shared, first._active_group(), first.backend)
    if not generator and first.training and maps[0].ranked is not None:
        write_shares(keepers, buffers, [one.log_share for one in output.maps])
    return output


class MCLHead(MCLLoss):
    """M heads in place of a discriminator's last `nn.Linear`, with the loss fused in.

    On several ranks the head takes rank 0's weights at its first loss and averages its own gradients, so it may live
    outside DDP. Pass `sync_parameters=False` to save that traffic when DDP already covers it.

    `patches` says whether `[N, F, *spatial]` features are meant as a patch discriminator, with a row for each
    position: True accepts them, False refuses them, and None accepts them with a warning. `equalized_lr` is StyleGAN's
    equalised learning rate: `weight` starts standard normal, `bias` at zero, and each use divides the weight by √F.
    """

    bias: Tensor | None
    gain: Tensor
    """`[M, 1]`: each head's length. Only a head made from a layer under weight norm has it."""
    # Defaults on the class, so that a head unpickled without these attributes still works.
    patches: bool | None = None
    equalized_lr = False
    _unit_norm = False
    _has_gain = False
    _to_features: LinearInput | ConvInput | None = None
    _warned_of_patches = False

    def __init__(
        self,
        in_features: int,
        heads: int = 10,
        config: LossConfig = DEFAULT_CONFIG,
        *,
        bias: bool = True,
        backend: Backend = "auto",
        group: Group = "default",
        sync_parameters: bool = True,
        patches: bool | None = None,
        equalized_lr: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(heads, config, backend=backend, group=group, device=device)
        check_count("in_features", in_features)
        if patches is not None and not isinstance(patches, bool):
            raise ValueError(f"patches must be True, False or None; got {patches!r}")
        self.in_features, self.patches, self.equalized_lr = in_features, patches, equalized_lr
        linear = nn.Linear(in_features, heads, bias=bias, device=device, dtype=dtype)
        if equalized_lr:
            nn.init.normal_(linear.weight)
            if bias:
                nn.init.zeros_(linear.bias)
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)
        self._replica = Replica() if sync_parameters else None

    @classmethod
    def from_layer(
        cls,
        layer: nn.Module,
        heads: int = 10,
        config: LossConfig = DEFAULT_CONFIG,
        *,
        noise: float = 0.01,
        backend: Backend = "auto",
        group: Group = "default",
        sync_parameters: bool = True,
    ) -> "MCLHead":
        """M heads that start at the function of a one-output linear layer or 1-D or 2-D convolution, on its input.

        Each head's weight is the layer's plus random noise, `noise` times its size, so that the heads choose different
        samples and diverge. Under spectral norm each head is kept at norm 1, as the layer was, and under weight norm
        each learns its own `gain`. The layer is unchanged.
        """
        if not isinstance(noise, Real) or not 0 < noise < math.inf:
            raise ValueError(f"noise must be a finite number above 0, or the heads would tie; got {noise!r}")
        weight, bias, spectral_norm, gain, to_features = read_layer(layer)
        head = cls(
            weight.shape[1], heads, config,
            bias=bias is not None, backend=backend, group=group, sync_parameters=sync_parameters,
            patches=True, device=weight.device, dtype=weight.dtype,
        )  # fmt: skip
        head._unit_norm, head._to_features = spectral_norm, to_features
        with torch.no_grad():
            head.weight.copy_(perturbed_copies(weight, heads, noise))
            if head.bias is not None and bias is not None:
                head.bias.copy_(bias)
            if gain is not None:
                head._unit_norm = head._has_gain = True
                # Each in proportion to its row's length, so that the heads' mean is still the layer.
                head.gain = nn.Parameter(gain * (head.weight.norm(dim=1, keepdim=True) / weight.norm()))
        return head

    def forward(self, *inputs: Any, loss: Side | Literal["deferred"] | None = None, **options: Any) -> Any:
        """`head(features)` gives all M logits, as `[N, M, *spatial]`."""
        group = self._active_group()
        if group is not None and self._replica is not None and (loss is not None or torch.is_grad_enabled()):
            self._replica.average_gradients(self, group)
        weight, bias = self._effective_weight(), self.bias  # Read once: a parametrisation runs at every read.
        if self._to_features is not None:
            inputs = tuple(self._to_features(x) if isinstance(x, Tensor) else x for x in inputs)
        if not self.patches:
            for x in inputs:
                if isinstance(x, Tensor) and x.ndim > 2 and math.prod(x.shape[2:]) > 1:
                    self._report_patches()
        if loss == "deferred":
            return FeatureMap.of(inputs, weight, bias)
        if loss is not None:
            return self._loss(loss, inputs, weight, bias, options)
        (features,) = inputs
        check_inputs({"features": features}, weight, bias, self.config)
        return shaped_logits(features, weight, bias, **options)

    def _logits(self, features: Tensor) -> Tensor:
        return self(features)

    def _effective_weight(self) -> Tensor:
        weight = self.weight
        if self.equalized_lr:
            return weight * self.in_features**-0.5
        if self._unit_norm:  # The spectral norm of one row is its length, so no power iteration is needed.
            weight = nn.functional.normalize(weight, dim=1)
        return weight * self.gain if self._has_gain else weight

    def _report_patches(self) -> None:
        """Refuse, or warn of, spatial features that the caller has not said are patches."""
        if self.patches is False:
            raise ValueError(f"patches is False, but the features have several positions. {ONE_SCORE_ADVICE}")
        if torch.compiler.is_compiling():
            from fastmcl.loss.compile_time import warn_while_tracing

            warn_while_tracing(PATCH_WARNING)
        elif not self._warned_of_patches:
            warnings.warn(PATCH_WARNING, stacklevel=1)
            self._warned_of_patches = True

    def _before_loss(self) -> None:
        group = self._active_group()
        if group is not None and self._replica is not None:
            self._replica.broadcast_once(self, group)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, {super().extra_repr()}"
