"""The two files that `fastmcl project` writes."""

from pathlib import Path

import numpy as np

from fastmcl.errors import UserError
from fastmcl.files import require_suffix, write_atomically
from fastmcl.inference.latent_files import check_latents_destination, write_latents
from fastmcl.inference.projection import Projection
from fastmcl.inference.sheets import grid, png

COLUMNS = 16


def projection_files(out: Path) -> tuple[Path, Path]:
    """The picture and the latents. The one that the user did not name is replaced only as part of an earlier pair."""
    require_suffix(out, ".png", ".npz")
    names_picture = out.suffix.lower() == ".png"
    other = out.with_suffix(".npz" if names_picture else ".png")
    if other.is_dir() or (other.exists() and not out.exists()):
        raise UserError(f"project would also write {other}, which exists; give --out another name")
    picture, latents = (out, other) if names_picture else (other, out)
    check_latents_destination(latents, ())
    return picture, latents


def _under_their_targets(projection: Projection) -> np.ndarray:
    pairs = np.concatenate([projection.targets, projection.pictures], axis=1)
    return grid(pairs, min(COLUMNS, len(pairs)))


def write_projection(projection: Projection, picture: Path, latents: Path) -> None:
    """A lone picture is left bare, and several are shown under their targets."""
    write_latents(latents, projection.latents)
    is_lone = len(projection.pictures) == 1
    write_atomically(picture, png(projection.pictures[0] if is_lone else _under_their_targets(projection)))
