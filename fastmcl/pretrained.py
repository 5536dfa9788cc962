"""What every pretrained network needs: a digest of its weights, and a clear error when it cannot be loaded."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastmcl.device import is_out_of_memory
from fastmcl.errors import UserError


def weights_digest(network: torch.nn.Module, prefix: str = "") -> str:
    digest = hashlib.sha256(prefix.encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def loading(what: str, remedy: str) -> Iterator[None]:
    """Explains a failure to load a pretrained network."""
    try:
        yield
    except ImportError as error:
        raise UserError(f"{what} need the package {error.name}: install fastmcl's extra [eval]") from error
    except Exception as error:  # Each library passes on whatever the network or a file raises.
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(f"cannot load {what} ({' '.join(str(error).split())[:300]}). {remedy}") from error


def name_and_side(name: str) -> tuple[str, int | None]:
    """NAME@SIDE runs a network at another size than it would by default."""
    source, _, suffix = name.rpartition("@")
    if not (source and suffix.isdecimal()):
        return name, None
    if not 14 <= int(suffix) <= 1024:
        raise UserError(f"in {name}, @SIDE must be from 14 to 1024")
    return source, int(suffix)
