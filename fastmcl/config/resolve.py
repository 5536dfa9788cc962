"""Deciding every "auto": the training's from the ranks and the dataset's size, and the engine's from the device."""

import math
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fastmcl.config.data import height_and_width
from fastmcl.config.load import read_settings, validate, with_settings
from fastmcl.config.schema import Config, NetworkSettings
from fastmcl.device import (
    check_triton,
    choose_device,
    fast_precision,
    has_triton,
    is_cpu,
    is_cuda,
    is_triton_gpu,
    missing_toolchain,
)
from fastmcl.engine.config import EngineConfig
from fastmcl.errors import UserError
from fastmcl.loss.backend import uses_triton
from fastmcl.loss.config import MAX_HEADS

if TYPE_CHECKING:
    from fastmcl.models.registry import Family

LARGE_DATASET = 10_000
DERIVABLE_KEYS = (
    "train.batch", "train.latent_batch", "penalty.r1", "train.ema", "loss.tau", "loss.experts",
    "optimizer.orthogonalise", "optimizer.lr", "optimizer.beta1", "data.size", "model.heads", "model.width",
    "train.steps", "schedule.steps", "train.log_every", "train.sample_every", "train.checkpoint_every",
)  # fmt: skip
SIDES = (16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256)
"""What `data.size = "auto"` chooses from. A CPU stops at `CPU_SIDE`."""
CPU_SIDE = 64
FEWEST_CLUSTERS, MOST_CLUSTERS = 32, 128
LONG_MINUTES, LONG_STEPS = 10, 4000
"""From here on a CPU's run repays a wider generator and more heads. Any run on a GPU does."""
AUTO_SAMPLE_GRIDS, LONGEST_PERIOD = 8, 2000
ABLATED = (
    "triton_norm", "triton_convolution", "triton_adam", "joint_batch", "pad_channels", "sub_pixel",
    "batch_orthogonal", "triton_filter", "batch_styles",
)  # fmt: skip
"""The fast paths that have a switch and a plain reference."""


def auto_keys(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The dotted settings that are left to `resolve`."""
    return tuple(key for key in DERIVABLE_KEYS if isinstance(value := settings.get(key), str) and value == "auto")


def without_auto(settings: Mapping[str, Any]) -> dict[str, Any]:
    auto = auto_keys(settings)
    return {key: value for key, value in settings.items() if key not in auto}


def derive(
    config: Config,
    auto: Collection[str],
    ranks: int,
    dataset_size: int = LARGE_DATASET,
    classes: int = 0,
    image_side: int = SIDES[-1],
) -> dict[str, Any]:
    """The values of the settings `auto`, from the config's others. `image_side` is the typical image's shorter one."""
    derived = _for_the_machine(config, image_side) if {"data.size", "model.width"} & set(auto) else {}
    each = 15 if "model.heads" in auto and _is_long(config) else 30  # Images for a head.
    usual = min(max(2 ** round(math.log2(dataset_size / each)), FEWEST_CLUSTERS), MOST_CLUSTERS)
    clusters = max(min(usual, dataset_size // 3), min(dataset_size, 2))
    derived["model.heads"] = max(clusters, classes) if classes <= MAX_HEADS else clusters
    config = with_settings(config, {key: derived[key] for key in auto if key in derived})
    steps = config.train.steps  # A timed run's is a placeholder until it has been timed.
    period = min(max(50, math.ceil(steps / AUTO_SAMPLE_GRIDS)), LONGEST_PERIOD)
    derived |= {"train.steps": steps, "schedule.steps": steps, "train.log_every": min(max(steps // 40, 10), 100)}
    derived |= {"train.sample_every": period, "train.checkpoint_every": period}
    derived |= _optimisation(config, auto, ranks, dataset_size)
    return {key: derived[key] for key in auto}


def _is_long(config: Config) -> bool:
    minutes, on_gpu = config.train.minutes, is_cuda(choose_device(config.engine.device))
    return on_gpu or (minutes >= LONG_MINUTES if minutes else config.train.steps >= LONG_STEPS)


def _for_the_machine(config: Config, image_side: int) -> dict[str, Any]:
    on_gpu = is_cuda(choose_device(config.engine.device))
    largest = min(image_side, SIDES[-1] if on_gpu else CPU_SIDE)
    return {
        "data.size": max(side for side in SIDES if side <= max(largest, SIDES[0])),
        "model.width": 64 if on_gpu else 32 if _is_long(config) else 16,
    }


def _optimisation(config: Config, auto: Collection[str], ranks: int, dataset_size: int) -> dict[str, Any]:
    """The batch, R1 and EMA follow StyleGAN2-ADA."""
    pixels, batch = math.prod(height_and_width(config.data.size)), config.train.batch
    if "train.batch" in auto and config.critic.backbone:  # Its step is dear, and more steps beat larger ones.
        batch = ranks * max(8, 32 // ranks if is_cuda(choose_device(config.engine.device)) else 0)
    elif "train.batch" in auto:
        batch = ranks * max(1, min(4096 // math.isqrt(pixels), 32, 64 // ranks))
    half_life = 10_000 * batch / 32  # In images.
    # DCGAN's layers widen with its width and its size, and an update's effect grows with the root of that.
    widening = config.model.width / 16 * max(1, math.sqrt(pixels) / 32)
    layers = config.optimizer.orthogonalise
    if "optimizer.orthogonalise" in auto:  # The quicker discriminator would learn a small dataset by heart.
        layers = "none" if dataset_size < LARGE_DATASET else "hidden" if config.data.channels == 1 else "all"
    narrow_lr = 3e-3 if layers == "none" else 5e-3
    heads_compete = config.train.recipe != "gman" and not config.train.assign_by_label
    return {
        "optimizer.orthogonalise": layers,
        "optimizer.beta1": 0.0 if layers == "all" else 0.5,
        "optimizer.lr": float(f"{narrow_lr / math.sqrt(widening):.3g}"),
        "loss.tau": {"bce": 1.0, "hinge": 0.3, "lsgan": 0.1}[config.loss.kind],  # By how far each spreads its logits.
        "loss.experts": min(max(config.model.heads // 3, 1), 3) if heads_compete else 1,
        "train.batch": batch,
        "train.latent_batch": batch,
        "penalty.r1": float(f"{0.0002 * pixels / batch:.4g}"),
        "train.ema": round(0.5 ** (batch / half_life), 6),
    }


def resolve(
    config: Config, auto: Collection[str], ranks: int, dataset_size: int = LARGE_DATASET, **facts: int
) -> Config:
    """Without the dataset's size this is a forecast, by which a mistake can be refused before the data is read."""
    return with_settings(config, derive(config, auto, ranks, dataset_size, **facts))


def awaiting_dataset(config: Config, auto: Collection[str], ranks: int) -> tuple[str, ...]:
    """Those of `auto` whose forecast a small dataset would change."""
    small, large = derive(config, auto, ranks, 1), derive(config, auto, ranks)
    return tuple(key for key in auto if small[key] != large[key])


def awaiting_timing(auto: Collection[str]) -> tuple[str, ...]:
    """Those of `auto` that follow from the steps which fit in `train.minutes`."""
    return tuple(key for key in auto if "train.steps" in auto and key.endswith((".steps", "_every")))


def build_config(settings: Mapping[str, Any], ranks: int = 1, dataset_size: int = LARGE_DATASET) -> Config:
    """Validate dotted settings and resolve them, in one call."""
    return resolve(validate(without_auto(settings)), auto_keys(settings), ranks, dataset_size)


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    return build_config({**read_settings(source), **(overrides or {})})


def learning_rate(config: Config, side: NetworkSettings) -> float:
    """It stays "auto" in the config, so that it follows a change of `optimizer.lr` on a resume."""
    return config.optimizer.lr * side.lr_ratio if side.lr == "auto" else side.lr


def reuses_fakes(config: Config) -> bool:
    """It too stays "auto", since a resume may change what forbids it."""
    forbidding = {
        "train.accumulate": config.train.accumulate > 1,  # Every pass's activations would have to be kept.
        "train.discriminator_updates": config.train.discriminator_updates > 1,
        "penalty.generator_lcnn": config.penalty.generator_lcnn,
        "penalty.mode_seeking": config.penalty.mode_seeking,
    }
    setting = next((key for key, value in forbidding.items() if value), None)
    if config.train.reuse_fakes is True and setting:
        raise UserError(f'train.reuse_fakes = true cannot go with {setting}; set it to "auto" or false')
    return _decided(config.train.reuse_fakes, setting is None)


def _decided(switch: bool | str, auto: bool) -> bool:
    return auto if switch == "auto" else bool(switch)


def resolve_engine(config: Config, family: "Family", device: torch.device) -> EngineConfig:
    engine, launches, on_gpu = config.engine, has_triton(device), is_cuda(device)

    def has(fast_path: str) -> bool:
        return f"engine.{fast_path}" in family.settings

    # Many networks call `view`, which that layout breaks.
    channels_last = engine.channels_last and family.tuned and (on_gpu or is_cpu(device))
    precision: str = engine.precision
    if precision == "auto":  # Sixteen bits would round the points' coordinates.
        precision = "fp32" if family.points else fast_precision(device)
    with warnings.catch_warnings(action="ignore"):  # The op's one warning of a missing compiler; `notes` has it.
        triton = uses_triton(config.loss.backend, device)
    triton_norm = _decided(engine.triton_norm, launches and channels_last)
    tensor_cores = on_gpu and precision != "fp32" and channels_last
    triton_convolution = _decided(engine.triton_convolution, launches and tensor_cores and has("triton_convolution"))
    triton_adam = _decided(engine.triton_adam, launches and engine.fused_adam)
    triton_filter = _decided(engine.triton_filter, launches and channels_last and has("triton_filter"))
    compiled = _decided(engine.compile, launches)
    for setting, needs_triton in {
        "loss.backend": triton,
        "engine.triton_norm": triton_norm,
        "engine.triton_convolution": triton_convolution,
        "engine.triton_adam": triton_adam,
        "engine.triton_filter": triton_filter,
        "engine.compile": compiled and on_gpu,
    }.items():
        try:
            if needs_triton:
                check_triton(device)
        except RuntimeError as error:
            raise UserError(f"{setting}: {error}") from error

    # Only a fused Adam can skip an overflowed fp16 step without asking the host.
    capturable = on_gpu and (engine.fused_adam or triton_adam or precision != "fp16")
    if engine.cuda_graph is True and not capturable:
        raise UserError("engine.cuda_graph needs a CUDA device, and with fp16 it needs engine.fused_adam")
    orthogonalises = config.optimizer.orthogonalise != "none"
    missing = missing_toolchain() if is_triton_gpu(device) else None
    return EngineConfig(
        device=device,
        triton=triton,
        precision=precision,
        compile=compiled,
        cuda_graph=_decided(engine.cuda_graph, capturable),
        channels_last=channels_last,
        fused_adam=engine.fused_adam,
        triton_norm=triton_norm,
        triton_convolution=triton_convolution,
        triton_adam=triton_adam,
        weight_copies=family.tuned,
        joint_batch=_decided(engine.joint_batch, triton_norm),  # PyTorch's BatchNorm would split and join it again.
        pad_channels=_decided(engine.pad_channels, tensor_cores and compiled),  # Compiled, padding is nearly free.
        sub_pixel=_decided(engine.sub_pixel, is_cpu(device) and not compiled and channels_last and has("sub_pixel")),
        batch_orthogonal=_decided(engine.batch_orthogonal, on_gpu and compiled and orthogonalises),
        triton_filter=triton_filter,
        batch_styles=_decided(engine.batch_styles, on_gpu and compiled and has("batch_styles")),
        deterministic=engine.deterministic,
        notes=(f"the Triton kernels and torch.compile are off, so training is slower. {missing}",) if missing else (),
    )
