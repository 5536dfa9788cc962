"""Deciding every "auto" among the engine's settings, for one device."""

import warnings

import torch

from fastmcl.config import Config
from fastmcl.devices import fast_precision
from fastmcl.engine.tuning import Tuning
from fastmcl.errors import UserError
from fastmcl.loss.backend import uses_triton
from fastmcl.tasks.task import task_for
from fastmcl.triton_support import check_runnable, has_triton, is_triton_card, missing_toolchain

ABLATED = (
    "triton_norm", "triton_adam", "joint_batch", "pad_channels", "sub_pixel",
    "batch_orthogonal", "triton_filter", "batch_styles",
)  # fmt: skip
"""The fast paths that have yet to show on a card that they pay."""


def _decided(switch: bool | str, auto: bool) -> bool:
    return auto if switch == "auto" else bool(switch)


def decide_tuning(config: Config, device: torch.device) -> Tuning:
    engine, launches, on_gpu = config.engine, has_triton(device), device.type == "cuda"
    family = task_for(config).family

    def has(fast_path: str) -> bool:
        return f"engine.{fast_path}" in family.settings

    channels_last = engine.channels_last and family.tuned  # Many networks call `view`, which that layout breaks.
    precision: str = engine.precision
    if precision == "auto":  # Sixteen bits would round the points' coordinates.
        precision = "fp32" if family.points else fast_precision(device)
    with warnings.catch_warnings(action="ignore"):  # The op's one warning of a missing compiler; `notes` has it.
        triton = uses_triton(config.loss.backend, device)
    triton_norm = _decided(engine.triton_norm, launches and channels_last)
    triton_adam = _decided(engine.triton_adam, launches and engine.fused_adam)
    triton_filter = _decided(engine.triton_filter, launches and channels_last and has("triton_filter"))
    compiled = _decided(engine.compile, launches)
    for setting, needs_triton in {
        "loss.backend": triton,
        "engine.triton_norm": triton_norm,
        "engine.triton_adam": triton_adam,
        "engine.triton_filter": triton_filter,
        "engine.compile": compiled and on_gpu,
    }.items():
        try:
            if needs_triton:
                check_runnable(device)
        except RuntimeError as error:
            raise UserError(f"{setting}: {error}") from error

    # Only a fused Adam can skip an overflowed fp16 step without asking the host.
    capturable = on_gpu and (engine.fused_adam or triton_adam or precision != "fp16")
    if engine.cuda_graph is True and not capturable:
        raise UserError("engine.cuda_graph needs a CUDA device, and with fp16 it needs engine.fused_adam")
    tensor_cores = on_gpu and precision != "fp32" and channels_last
    orthogonalises = config.optimizer.orthogonalise != "none"
    missing = missing_toolchain() if is_triton_card(device) else None
    return Tuning(
        device=device,
        triton=triton,
        precision=precision,
        compile=compiled,
        cuda_graph=_decided(engine.cuda_graph, capturable),
        channels_last=channels_last,
        fused_adam=engine.fused_adam,
        triton_norm=triton_norm,
        triton_adam=triton_adam,
        weight_copies=family.tuned,
        joint_batch=_decided(engine.joint_batch, triton_norm),  # PyTorch's BatchNorm would split and join it again.
        pad_channels=_decided(engine.pad_channels, tensor_cores and compiled),  # Compiled, padding is nearly free.
        sub_pixel=_decided(engine.sub_pixel, not (on_gpu or compiled) and channels_last and has("sub_pixel")),
        batch_orthogonal=_decided(engine.batch_orthogonal, on_gpu and compiled and orthogonalises),
        triton_filter=triton_filter,
        batch_styles=_decided(engine.batch_styles, on_gpu and compiled and has("batch_styles")),
        deterministic=engine.deterministic,
        notes=(f"the Triton kernels and torch.compile are off, so training is slower. {missing}",) if missing else (),
    )
