# ALIAS
# ruff: noqa
import re
from pathlib import Path

from fastmcl.config.data import DataSettings
from fastmcl.data.builtin import is_ring
from fastmcl.data.cache import cache_folder
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import Loader as FileReader, Loader as SetReader
from fastmcl.data.old_runs import is_same_data
from fastmcl.errors import UserError

required_labels, describe_data, digest_of_set = Dataset.required_labels, Dataset.describe, Dataset.fingerprint


def stored_sets(data: DataSettings) -> Path:
    """The folder of the sets that were given in Python."""
    return cache_folder(data.cache).resolve() / "datasets"


def came_from_python(path: Path, data: DataSettings) -> bool:
    """By its name alone, since the cache may have moved."""
    return re.fullmatch(r"datasets/[0-9a-f]{32}/(images|points)\.npy", "/".join(path.parts[-3:])) is not None


def located(path: str, data: DataSettings) -> Path:
    """A set from Python is named by its content, so a copy in the present cache is the same set."""
    named = Path(path)
    in_cache = stored_sets(data).joinpath(*named.parts[-2:])
    return in_cache if came_from_python(named, data) and in_cache.exists() else named


def check_paths(data: DataSettings) -> None:
    for path in (data.path, data.target):
        if path and not located(path, data).exists():
            advice = "; it came from Python, so give `data=` again" if came_from_python(Path(path), data) else ""
            raise UserError(f"the data path {path} does not exist{advice}")
