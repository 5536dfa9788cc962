"""The settings that a resume may change from its step on, and the record of each change."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fastmcl.errors import UserError
from fastmcl.files import explaining, write_atomically

_RATE = ("lr", "lr_ratio", "lr_schedule", "lr_final", "lr_hold", "lr_warmup")
CHANGEABLE = (
    "optimizer.lr", *(f"{side}.{name}" for side in ("generator", "discriminator") for name in _RATE),
    "schedule.steps", "schedule.balance_final", "schedule.lcnn_final",
    "loss.alpha", "loss.beta_d", "loss.beta_g", "loss.beta_load", "loss.gamma", "loss.lcnn_real", "loss.lcnn_fake",
    "penalty.generator_lcnn", "penalty.r1", "penalty.path_length", "penalty.mode_seeking", "text.kl",
    "translation.content", "translation.cycle", "translation.reconstruction", "translation.latent", "translation.kl",
    "translation.content_l2", "translation.content_lr",
)  # fmt: skip


@dataclass(frozen=True)
class Change:
    step: int
    """How many steps had been taken with the value before."""
    setting: str
    before: Any
    after: Any


def values_before(changes: list[Change]) -> dict[str, Any]:
    return {change.setting: change.before for change in reversed(changes)}


def values_after(changes: Iterable[Change]) -> dict[str, Any]:
    return {change.setting: change.after for change in changes}


def read_changes(path: Path) -> list[Change]:
    if not path.exists():
        return []
    try:
        with explaining("read", path):
            return [*map(TypeAdapter(Change).validate_json, path.read_bytes().splitlines())]
    except ValidationError as error:
        raise UserError(f"{path} is damaged. Remove it: the checkpoints hold the changes up to their steps") from error


def write_changes(path: Path, changes: Iterable[Change]) -> None:
    write_atomically(path, "".join(json.dumps(asdict(change)) + "\n" for change in changes).encode())
