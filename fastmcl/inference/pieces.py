"""A batch of a built-in generator, a few images at a time.

Those fit a CPU's cache, and the images past the count that is wanted are never drawn.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _WholeBatchNoise(TorchFunctionMode):
    """Gives each piece its rows of the noise that StyleGAN2's layers would draw for the whole batch."""

    def __init__(self, drawn: list[Tensor], rows: slice, batch: int) -> None:
        super().__init__()
        self._drawn, self._rows, self._batch, self._layer = drawn, rows, batch, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.randn:
            return func(*args, **kwargs or {})
        if self._layer == len(self._drawn):
            self._drawn.append(func(self._batch, *args[1:], **kwargs))
        self._layer += 1
        return self._drawn[self._layer - 1][self._rows]


def in_pieces(generator: Callable[..., Tensor], inputs: list[Tensor], size: int, count: int) -> Tensor:
    """At least the first `count` samples of `generator(*inputs)`."""
    if size == len(inputs[0]):
        return generator(*inputs)
    drawn: list[Tensor] = []
    pieces = []
    for start in range(0, min(count, len(inputs[0])), size):
        rows = slice(start, start + size)
        with _WholeBatchNoise(drawn, rows, len(inputs[0])):
            pieces.append(generator(*(x[rows] for x in inputs)))
    return torch.cat(pieces)
