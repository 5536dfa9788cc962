"""What the loss accepts. The kernels trust these checks for every address they compute."""

from collections.abc import Sequence
from numbers import Real
from typing import get_args

import torch
from torch import Tensor

from fastmcl.loss.config import MAX_HEADS, Backend, LossConfig
from fastmcl.loss.maps import FeatureMap, SharedInputs

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _check_tensor(name: str, value: object, like: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise ValueError(f"{name} must be float32, bfloat16, float16 or float64; got {value.dtype}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, but the features are on {like.device}")


def _check_per_head(name: str, value: Tensor | None, heads: int, like: Tensor) -> None:
    """Raise a ValueError unless `value` is None or a float `[heads]` tensor on the device of `like`."""
    if value is not None:
        _check_tensor(name, value, like)
        if value.shape != (heads,):
            raise ValueError(f"{name} must have one value per head, shape [{heads}]; got {list(value.shape)}")


def check_inputs(
    inputs: dict[str, Tensor | None], weight: Tensor | None, bias: Tensor | None, config: LossConfig
) -> tuple[Tensor, int]:
    """Raise a ValueError unless the inputs, heads and config fit together. Return the first input present, and M."""
    if not isinstance(config, LossConfig):
        raise ValueError(f"config must be a LossConfig; got {type(config).__name__}")
    present = [(name, tensor) for name, tensor in inputs.items() if tensor is not None]
    if not present:
        raise ValueError(f"{' or '.join(inputs)} must be a tensor; got None")
    first_name, first = present[0]
    for name, tensor in present:
        _check_tensor(name, tensor, first)
        if tensor.ndim < 2 or tensor.numel() == 0:
            raise ValueError(f"{name} must be [N, F] or [N, F, *spatial] and not empty; got {list(tensor.shape)}")
        if tensor.dtype != first.dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}")
        if tensor.shape[1] != first.shape[1]:
            raise ValueError(f"{name} has {tensor.shape[1]} columns, but {first_name} has {first.shape[1]}")

    if weight is None:
        if bias is not None:
            raise ValueError("bias must be None when weight is None, since the inputs are then the logits")
        source, heads = first_name, first.shape[1]
    else:
        _check_tensor("weight", weight, first)
        if weight.ndim != 2 or weight.shape[1] != first.shape[1]:
            raise ValueError(f"weight must be [M, {first.shape[1]}] to match {first_name}; got {list(weight.shape)}")
        source, heads = "weight", weight.shape[0]
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"{source} gives {heads} heads; the number of heads must be from 1 to {MAX_HEADS}")
    if config.experts > heads:
        raise ValueError(f"experts is {config.experts}, but there are only {heads} heads")
    _check_per_head("bias", bias, heads, first)
    return first, heads


def _check_labels(name: str, labels: Tensor | None, side: str, features: Tensor | None, config: LossConfig) -> None:
    """Raise a ValueError unless `labels` is None or can name one expert for each sample of `features`."""
    if labels is None:
        return
    if features is None:
        raise ValueError(f"{name} belong to the {side} samples, but {side} is None")
    if config.experts != 1:
        raise ValueError(f"{name} need experts=1; got experts={config.experts}")
    if not isinstance(labels, Tensor) or labels.dtype != torch.int64 or labels.shape != features.shape[:1]:
        raise ValueError(f"{name} must be an int64 tensor with one value per {side} sample, shape [{len(features)}]")
    if labels.device != features.device:
        raise ValueError(f"{name} is on {labels.device}, but {side} is on {features.device}")


def _check_map(one: FeatureMap, config: LossConfig, shared: SharedInputs) -> Tensor:
    inputs = {"fake": one.ranked} if shared.generator else {"real": one.ranked, "fake": one.plain}
    features, heads = check_inputs(inputs, one.weight, one.bias, config)
    _check_per_head("log_share", one.target, heads, features)
    _check_labels("labels", shared.labels, "fake" if shared.generator else "real", one.ranked, config)
    _check_labels("fake_labels", shared.fake_labels, "fake", one.plain, config)
    return features


def check_maps(maps: Sequence[FeatureMap], config: LossConfig, shared: SharedInputs) -> Tensor:
    """Raise a ValueError, which names the map if there are several, unless all fit. Return the first one's features."""
    if len(maps) == 1:
        return _check_map(maps[0], config, shared)
    features = []
    for index, one in enumerate(maps):
        try:
            features.append(_check_map(one, config, shared))
        except ValueError as error:
            raise ValueError(f"map {index}: {error}") from None
        if features[index].device != features[0].device:
            raise ValueError(f"map {index} is on {features[index].device}, but map 0 is on {features[0].device}")
    return features[0]


def checked_scale(name: str, scale: float | Tensor, like: Tensor) -> float | Tensor:
    """Return the scale as a number, or as a constant on the features' device."""
    if isinstance(scale, Tensor):
        if scale.ndim != 0:
            raise ValueError(f"{name} must be a float or a 0-dim tensor; got shape {list(scale.shape)}")
        return scale.detach().to(like.device, non_blocking=scale.device.type == "cpu")
    if not isinstance(scale, float | Real):
        raise ValueError(f"{name} must be a float or a 0-dim tensor; got {type(scale).__name__}")
    if torch.compiler.is_compiling():
        # As arithmetic on a tensor, a float stays an input of the graph. As an op's argument it would be a constant.
        return like.new_ones((), dtype=torch.promote_types(like.dtype, torch.float32)) * scale
    return float(scale)


def check_backend(backend: Backend) -> None:
    """Raise a ValueError unless `backend` is a listed one."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}; got {backend!r}")
