"""The same dropout masks in two precisions. A GPU deals its random numbers by how many values fit in a vector."""

from typing import Any

import torch
from torch.nn.functional import dropout
from torch.overrides import TorchFunctionMode


class SameDropout(TorchFunctionMode):
    """Each time that it is entered, dropout draws for the types that it met the first time."""

    def __init__(self) -> None:
        super().__init__()
        self._dtypes: list[torch.dtype] = []
        self._calls = 0

    def __enter__(self) -> "SameDropout":
        self._calls = 0
        return super().__enter__()

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not dropout or not kwargs["training"]:
            return function(*args, **kwargs)
        (x,) = args
        if self._calls == len(self._dtypes):
            self._dtypes.append(x.dtype)
        dtype, self._calls = self._dtypes[self._calls], self._calls + 1
        if dtype == x.dtype:
            return dropout(x, **kwargs)
        scales = (dropout(torch.ones_like(x, dtype=dtype), **kwargs) != 0).to(x.dtype) / (1 - kwargs["p"] or 1)
        return x.mul_(scales) if kwargs["inplace"] else x * scales
