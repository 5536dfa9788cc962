"""Latents as arrays and files. docs/generating.md gives the format."""

import zipfile
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.data.arrays import read_npy
from fastmcl.data.report import reading
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, format_bytes, require_suffix
from fastmcl.inference.arguments import user_path
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.latents import Latent
from fastmcl.inference.seeds import MOST_LATENTS, listed_seeds
from fastmcl.models.registry import StyleBased

LARGEST_FILE = 10**9
UNLIKE_NOISE = 6
"""Standard deviations."""
KEYS = ("z", "w", "classes", "seeds")

Source = str | PathLike[str] | np.ndarray | torch.Tensor | Mapping[str, Any]
"""A file, an array of latents, or the arrays of a .npz by name."""


def _keys(trained: TrainedRun) -> set[str]:
    return {*KEYS, trained.condition.label_option}


def _read(path: Path, keys: set[str]) -> np.ndarray | dict[str, np.ndarray]:
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    if path.suffix.lower() != ".npz":
        raise UserError(f"--latents must be a .npz or a .npy file; got {path}")
    with reading(path), zipfile.ZipFile(path) as archive:
        members = {key: archive.getinfo(f"{key}.npy") for key in keys if f"{key}.npy" in archive.namelist()}
        if sum(member.file_size for member in members.values()) > LARGEST_FILE:
            raise UserError(f"{path} holds more than {format_bytes(LARGEST_FILE)} of latents; divide it")
        return {key: np.lib.format.read_array(archive.open(member)) for key, member in members.items()}


def _as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def listed_sources(given: Source | Sequence[Source] | None) -> list[Source]:
    """A list of numbers, or of rows of one length, is one array."""
    sources: list[Any] = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not any(isinstance(source, str | PathLike | Mapping) for source in sources):
        arrays = [*map(_as_array, sources)]
        if len(arrays) > 1 and arrays[0].ndim < 2 and all(array.shape == arrays[0].shape for array in arrays):
            return [np.stack(arrays)]
    return [user_path(source) if isinstance(source, str | PathLike) else source for source in sources]


def _styles_shape(trained: TrainedRun) -> tuple[int, ...] | None:
    if not isinstance(trained.generator, StyleBased):
        return None
    return tuple(trained.generator.styles(*trained.example_inputs()).shape[1:])


def _are_alike(rows: np.ndarray) -> bool:
    """Whether most repeat, or they point one way far more than independent noise does, as one image's styles do."""
    if (rows[1:] == rows[:-1]).all(1).mean() > 0.5:
        return True
    directions = rows / np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True).clip(min=1e-30)
    cosines = (directions @ directions.T)[np.triu_indices(len(rows), 1)]
    return bool(cosines.sum() > UNLIKE_NOISE * np.sqrt(len(cosines) / rows.shape[1]))


def _space(trained: TrainedRun, values: np.ndarray, origin: str) -> str:
    """That of an array without a name. One image's styles can have the shape of several images' noise."""
    if values.ndim != 2 or values.dtype.kind != "f" or values.shape != _styles_shape(trained):
        return "w" if values.ndim == 3 else "z"
    if values.shape[1] != trained.noise_size:
        return "w"
    if not _are_alike(values):
        return "z"
    if (values != values[0]).any():
        taken = f"the {len(values)} rows of {origin} are taken as one image's styles"
        trained.feedback.warn(f"{taken}; name the array w or z to say which")
    return "w"


def _by_name(trained: TrainedRun, source: Source, origin: str) -> dict[str, np.ndarray]:
    found = _read(Path(source), _keys(trained)) if isinstance(source, str | PathLike) else source
    if not isinstance(found, Mapping):
        found = {_space(trained, _as_array(found), origin): found}
    return {key: np.atleast_1d(_as_array(found[key])) for key in _keys(trained) if key in found}


def _values(trained: TrainedRun, arrays: dict[str, np.ndarray], origin: str) -> np.ndarray:
    if ("z" in arrays) == ("w" in arrays):
        raise UserError(f"{origin} must hold either an array z or an array w, as --save-latents and project write")
    values, shape = (arrays["z"], (trained.noise_size,)) if "z" in arrays else (arrays["w"], _styles_shape(trained))
    if shape is None:
        raise UserError(f"{origin} holds latents in W, which need a StyleGAN2 run")
    if values.shape == shape:
        values = values[None]
    if values.shape[1:] != shape or not 1 <= len(values) <= MOST_LATENTS:
        fitting = f"[N, {', '.join(map(str, shape))}], with N from 1 to {MOST_LATENTS:,}"
        raise UserError(f"the latents in {origin} are {list(values.shape)}, and this run takes {fitting}")
    if values.dtype.kind not in "fiu" or not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise UserError(f"the latents in {origin} must be finite numbers")
    return np.array(values, np.float32)


def read_latents(trained: TrainedRun, source: Source) -> list[Latent]:
    origin = str(source) if isinstance(source, str | PathLike) else "what was given"
    arrays = _by_name(trained, source, origin)
    values = _values(trained, arrays, origin)
    for key in sorted(arrays.keys() - {"z", "w"}):
        if arrays[key].shape != (len(values),):
            raise UserError(f"{origin} has {len(values):,} latents, and its {key} are {list(arrays[key].shape)}")
    conditions: Any = [None] * len(values)
    seeds: Any = listed_seeds(arrays["seeds"].tolist()) if "seeds" in arrays else [None] * len(values)
    if "z" in arrays and (option := trained.condition.label_option) in arrays:
        conditions = trained.condition.parse(trained, {option: arrays[option].astype(str).tolist()}).values
    elif "z" in arrays and "classes" in arrays:
        raise UserError(f"the latents in {origin} have classes, and this run has none")
    return [Latent(*row) for row in zip(values, conditions, seeds, strict=True)]


def as_arrays(trained: TrainedRun, latents: Sequence[Latent]) -> dict[str, np.ndarray]:
    """Conditions that have no labels, such as captions and input images, are left out."""
    if len({latent.is_in_w for latent in latents}) > 1:
        raise UserError("--save-latents cannot put latents in Z and in W into one file")
    arrays = {"w" if latents[0].is_in_w else "z": np.stack([latent.value for latent in latents])}
    if "z" in arrays and (option := trained.condition.label_option):
        arrays[option] = np.array(trained.condition.labels(trained, np.array([x.condition for x in latents])))
    if all(latent.seed is not None for latent in latents):
        arrays["seeds"] = np.array([latent.seed for latent in latents], np.int64)
    return arrays


def _holds_latents(path: Path, keys: set[str]) -> bool:
    try:
        if path.suffix.lower() == ".npy":
            array = read_npy(path)
            return array.dtype == np.float32 and array.ndim in (2, 3)
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist()} <= keys
    except (UserError, OSError, zipfile.BadZipFile):
        return False


def check_latents_destination(trained: TrainedRun, path: Path) -> None:
    require_suffix(path, ".npz", ".npy", option="--save-latents")
    if (labels := trained.condition.label_option) and path.suffix.lower() == ".npy":
        raise UserError(f"a .npy file cannot keep the latents' {labels}; write {path.with_suffix('.npz')}")
    if path.exists() and not _holds_latents(path, _keys(trained)):
        raise UserError(f"{path} exists and does not hold latents, so it is not replaced; write somewhere else")


def write_latents(path: Path, arrays: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, arrays["w" if "w" in arrays else "z"])
        else:
            np.savez(file, **arrays)
