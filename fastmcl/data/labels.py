"""Class labels, where a set has them. They are optional, so a set whose labels do not fit it simply has none."""

import json
import re
from pathlib import Path, PurePosixPath

import numpy as np

from fastmcl.data.array_files import CIFAR_RECORD, is_idx, read_array
from fastmcl.data.containers import Folder, Zip

NPZ_NAMES = ("labels", "y_train", "train_labels", "y")


def _stored_labels(path: Path) -> np.ndarray | None:
    suffix = path.suffix.lower()
    if suffix == ".bin":
        return np.fromfile(path, np.uint8)[::CIFAR_RECORD]
    if suffix == ".mat":
        from scipy.io import loadmat

        digits = loadmat(path, variable_names=["y"]).get("y")
        return None if digits is None else digits % 10  # SVHN calls the digit 0 class 10.
    if suffix == ".npz":
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return next((archive[name] for name in archive.files if name.lower() in NPZ_NAMES), None)
    if is_idx(path.name):
        sibling = path.with_name(re.sub(r"images(.)idx3", r"labels\1idx1", path.name))
        return read_array(sibling) if sibling != path and sibling.exists() else None
    return None


def _fitting(labels: np.ndarray, count: int) -> np.ndarray | None:
    return labels.ravel() if labels.size == count and labels.dtype.kind in "biuU" else None


def array_labels(paths: list[Path], count: int) -> np.ndarray | None:
    """Labels stored with the arrays."""
    try:
        parts = [_stored_labels(path) for path in paths]
    except ValueError:  # Labels saved as Python objects, which are never unpickled.
        return None
    present = [part for part in parts if part is not None]
    return _fitting(np.concatenate(present), count) if present else None


def picture_labels(container: Folder | Zip, names: list[str]) -> np.ndarray | None:
    """From a StyleGAN dataset.json, or else from the first level at which the pictures' folders differ."""
    if any(entry.name == "dataset.json" for entry in container.entries):
        try:
            with container.open("dataset.json") as file:
                by_name = dict(json.load(file)["labels"])
            return _fitting(np.array([by_name[name] for name in names]), len(names))
        except (OSError, ValueError, KeyError, TypeError):
            return None
    for level in zip(*(PurePosixPath(name).parts[:-1] for name in names), strict=False):
        if len(set(level)) > 1:
            return _fitting(np.array(level), len(names))
    return None
