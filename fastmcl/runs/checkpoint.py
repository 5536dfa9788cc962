"""The checkpoint file: safetensors, with one JSON header and a checksum. docs/runs.md gives the format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fastmcl import __version__
from fastmcl.config.load import validate
from fastmcl.config.local_paths import without_local_paths
from fastmcl.config.schema import Config, flatten, nested
from fastmcl.data.dataset import Shapes
from fastmcl.errors import UserError
from fastmcl.files import explaining, write_atomically
from fastmcl.runs.changes import Change
from fastmcl.runs.migrate import migrated_header, migrated_settings

FORMAT_VERSION = 3
# One key, because safetensors writes several in a random order and equal runs should give equal files.
METADATA_KEY = "fastmcl"


class DamagedCheckpoint(UserError):
    pass


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def misfit(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    """The first tensor whose shape differs, in words."""
    for key in sorted(saved.keys() | own.keys()):
        there, here = (list(weights[key].shape) if key in weights else "absent" for weights in (saved, own))
        if there != here:
            return f"{key} is {there} there and {here} here"
    return None


def is_checkpoint(path: Path) -> bool:
    """Whether a file begins as a checkpoint or a snapshot does, whatever its name."""
    try:
        with path.open("rb") as file:
            return f'"__metadata__":{{"{METADATA_KEY}":'.encode() in file.read(64)
    except OSError:
        return False


@dataclass
class Checkpoint:
    step: int
    config: Config
    shapes: Shapes
    data: str
    """The training dataset's fingerprint."""
    made_on: dict[str, Any]
    """What a bit-exact resume needs to find again: the device type, the rank count and so on."""
    tensors: dict[str, Tensor]
    scores: dict[str, Any] = field(default_factory=dict)
    class_counts: list[int] = field(default_factory=list)
    """How many real samples each class of a conditional run has."""
    started_by: str = __version__
    """The version of fastmcl that took the run's first step."""
    changes: list[Change] = field(default_factory=list)
    """The settings that resumes changed before this step."""
    head_classes: list[str] = field(default_factory=list)
    """With `train.assign_by_label`, the name of each head's class."""
    pretrained: dict[str, str] = field(default_factory=dict)
    """The digest of each frozen network's weights, by the setting that names it."""

    def non_finite(self) -> str | None:
        """The name of a tensor that holds a NaN or an infinity."""
        return next((name for name, tensor in self.tensors.items() if not tensor.isfinite().all()), None)

    def weights(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}

    def generator_only(self) -> "Checkpoint":
        """A snapshot: the averaged generator, or the live one of a run that keeps no average."""
        prefix = "average.generator." if self.weights("average.generator.") else "network.generator."
        return replace(self, tensors={name: t for name, t in self.tensors.items() if name.startswith(prefix)})

    def is_snapshot(self) -> bool:
        return len(self.tensors) == len(self.generator_only().tensors)

    def save(self, path: Path) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "config": nested(without_local_paths(self.config.flat())),
            "shapes": asdict(self.shapes),
            "data": self.data,
            "made_on": self.made_on,
            "scores": self.scores,
            "class_counts": self.class_counts,
            "head_classes": self.head_classes,
            "pretrained": self.pretrained,
            "started_by": self.started_by,
            "changes": [*map(asdict, self.changes)],
        }
        metadata = json.dumps({**header, "sha256": _checksum(header, self.tensors)}, sort_keys=True)
        write_atomically(path, safetensors.torch.save(self.tensors, {METADATA_KEY: metadata}))

    @staticmethod
    def load(path: Path) -> "Checkpoint":
        """The file alone, which has no local paths. `open_checkpoint` adds those."""
        try:
            with explaining("read", path), path.open("rb"), safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[METADATA_KEY])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if header.pop("sha256") != _checksum(header, tensors):
                raise ValueError("its checksum does not match")
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            cause = f"it has no {error} entry" if isinstance(error, KeyError) else error
            raise DamagedCheckpoint(f"{path} is damaged, or is not a fastmcl checkpoint: {cause}") from error
        if header["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format {header['format_version']}, from a newer fastmcl; upgrade to read it")
        header = migrated_header(header)
        config, saved = validate(migrated_settings(flatten(header["config"]))), header["shapes"]
        units = tuple(saved["centre"]), tuple(saved["scale"]), saved["float64"]
        shapes = Shapes(tuple(saved["sample"]), tuple(saved["classes"]), saved["embedding"], *units)
        return Checkpoint(
            step=header["step"],
            config=config,
            shapes=shapes,
            data=header["data"],
            made_on=header["made_on"],
            tensors=tensors,
            scores=header["scores"],
            class_counts=header["class_counts"],
            head_classes=header["head_classes"],
            pretrained=header["pretrained"],
            started_by=header["started_by"],
            changes=[Change(**change) for change in header["changes"]],
        )
