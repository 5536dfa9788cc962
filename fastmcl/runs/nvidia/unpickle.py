"""Reading NVIDIA's network pickles as plain data.

Such a file holds its classes' source, which NVIDIA's loader executes. Here every name that a pickle may call leads to
a stand-in in this file, so nothing is imported and nothing of the file's is run.
"""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from fastmcl.errors import UserError
from fastmcl.files import explaining

STORAGE_TYPES = {"Float": "<f4", "Half": "<f2", "Double": "<f8", "Long": "<i8", "Int": "<i4", "Byte": "u1", "Bool": "?"}
SCALAR_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1")
TENSORFLOW_NETWORK = "dnnlib.tflib.network.Network"


class Refused(Exception):
    """Its text follows the file's name."""


@dataclass
class PickledModule:
    kind: str
    """Its class's name."""
    attributes: dict[str, Any]
    tensors: dict[str, Tensor]
    """Parameters and buffers alike, since a frozen layer keeps its weights as buffers."""
    children: dict[str, "PickledModule"]


def _module(meta: dict[str, Any]) -> PickledModule:
    state = meta["state"]
    tensors, children = {**state.get("_parameters", {}), **state.get("_buffers", {})}, state.get("_modules", {})
    return PickledModule(
        str(meta["class_name"]),
        state,
        {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)},
        {name: child for name, child in children.items() if isinstance(child, PickledModule)},
    )


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], allowed: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        whole = f"{module}.{name}"
        if whole == TENSORFLOW_NETWORK:
            raise Refused("is from NVIDIA's TensorFlow code. Convert it with legacy.py of stylegan2-ada-pytorch")
        if whole not in self._allowed:
            raise Refused(f"asks for {whole[:200]!r}, which is no part of an NVIDIA StyleGAN2 snapshot. It was not run")
        return self._allowed[whole]

    def persistent_load(self, description: Any) -> Any:
        return description


def _storage(content: bytes) -> Tensor:
    """torch.save's first format: three pickles of headers, the storage's type, its key, its length and its numbers."""
    file, types = io.BytesIO(content), {f"torch.{name}Storage": code for name, code in STORAGE_TYPES.items()}
    _, _, _, (_, code, *_), _ = (_Unpickler(file, types).load() for _ in range(5))
    if code not in STORAGE_TYPES.values():
        raise ValueError("a storage has no type")
    count = int.from_bytes(file.read(8), "little")
    return torch.tensor(np.frombuffer(content, code, count, file.tell()))


def _tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    if math.prod(shape) > len(storage):  # With a stride of 0, a few bytes could ask for any amount of memory.
        raise ValueError("a tensor is larger than its storage")
    return storage.as_strided(shape, strides, offset)


def _parameter(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


class _NumPyObject:
    """A dtype or an array, with the arguments that would make it. StyleGAN2 needs the value of no array."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


def _scalar(dtype: _NumPyObject, content: bytes) -> Any:
    if (code := dtype.arguments[0]) not in SCALAR_TYPES:
        raise ValueError("a NumPy scalar is not a number")
    return np.frombuffer(content, f"<{code}").item()


ALLOWED = {
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "dnnlib.util.EasyDict": dict,
    "torch_utils.persistence._reconstruct_persistent_obj": _module,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": _storage,
    "numpy.dtype": _NumPyObject,
    "numpy.ndarray": _NumPyObject,
    "numpy.core.multiarray._reconstruct": _NumPyObject,
    "numpy._core.multiarray._reconstruct": _NumPyObject,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}


def read_modules(path: Path) -> dict[str, PickledModule]:
    """The networks in a snapshot, by their names there, such as "G_ema"."""
    with explaining("read", path), path.open("rb") as file:
        try:
            entries = _Unpickler(file, ALLOWED).load()
        except Refused as refusal:
            raise UserError(f"{path} {refusal}") from None
        except Exception as error:  # A broken pickle can raise nearly anything.
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            raise UserError(f"{path} is damaged or cut short, or is not an NVIDIA snapshot: {cause}") from error
    named = entries.items() if isinstance(entries, dict) else ()
    return {name: module for name, module in named if isinstance(module, PickledModule)}
