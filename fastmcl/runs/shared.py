"""Opening a model that `export` wrote for sharing: a folder, or hf://USER/NAME. Only its weights file is read."""

from dataclasses import replace
from pathlib import Path

from fastmcl import __version__
from fastmcl.config.load import with_settings
from fastmcl.config.local_paths import hub_name, without_local_paths
from fastmcl.pretrained import loading
from fastmcl.runs.checkpoint import Checkpoint

WEIGHTS = "model.safetensors"


def fetched(path: Path) -> Path:
    """The folder in the Hub's cache, if `path` names a model there."""
    if (name := hub_name(path.as_posix())) is None:
        return path
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    with loading(f"hf://{name}", "It must be hf://USER/NAME[@REVISION], and a private one needs `hf auth login`"):
        file = hf_hub_download(
            repository, WEIGHTS, revision=revision or None, library_name="fastmcl", library_version=__version__
        )
    return Path(file).parent


def load_shared(folder: Path) -> Checkpoint:
    """Its settings may name no file here, since the libraries that load pretrained networks trust local code."""
    found = Checkpoint.load(folder / WEIGHTS)
    return replace(found, config=with_settings(found.config, without_local_paths(found.config.flat())))
