"""Reading and writing the remembered q correctly under activation checkpointing and `torch.func`."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

AMBIGUOUS = (
    "generator_loss is being recomputed by activation checkpointing, but the q that it first used is no longer known. "
    "Call backward before the next loss, or keep the loss outside the checkpointed function"
)


def _recomputation() -> tuple[int, int] | None:
    """Inside a backward pass: its number, and that of the autograd node which asked for a forward pass again."""
    node = torch._C._current_autograd_node()
    return None if node is None else (torch._C._current_graph_task_id(), node._sequence_nr())


class ShareKeeper:
    """Guards the buffer that holds log q, the heads' shares of the last real batch.

    Checkpointing runs a loss again during backward, by when a discriminator loss may have changed q.
    So a recomputed discriminator loss writes nothing, and a recomputed generator loss gets the q of its first run.
    Autograd numbers its nodes in order, which tells whether a recomputation belongs to an older q than the one kept.
    """

    def __init__(self) -> None:
        self._kept: Tensor | None = None
        self._kept_version = (0, 0)
        self._first_node = self._last_node = 0
        self._read_in: tuple[int, int] | None = None
        self._moved_in: tuple[int, int] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ShareKeeper, ()  # A copy of the module has no backward pass to come.

    def read(self, log_share: Tensor, copy: Tensor) -> Tensor:
        """The log q for a generator loss: `copy`, just made of the buffer, or in a recomputation the first run's."""
        if torch.is_inference_mode_enabled() or log_share.is_inference():
            return copy
        recomputation = _recomputation()
        if recomputation is not None and self._kept is not None:
            if recomputation[1] < self._first_node or recomputation == self._moved_in:
                raise RuntimeError(AMBIGUOUS)
            self._read_in = recomputation
            return self._kept
        node, version = torch.autograd._get_sequence_nr(), (id(log_share), log_share._version)
        if version != self._kept_version:
            # Reentrant checkpointing makes its one node beforehand, and runs the function with no gradients.
            self._first_node = node if torch.is_grad_enabled() else self._last_node
            self._kept_version = version
        self._kept, self._last_node = copy, node
        return copy

    def skip_write(self, recomputation: tuple[int, int]) -> None:
        """Note that a recomputed discriminator loss would have moved q."""
        if recomputation == self._read_in:
            self._moved_in = recomputation


def read_shares(keepers: Sequence[ShareKeeper], buffers: list[Tensor]) -> Sequence[Tensor]:
    """The log q of each buffer for a generator loss, copied by one launch."""
    sizes = [len(buffer) for buffer in buffers]
    if torch.compiler.is_compiling():
        return _checked_read(buffers).split(sizes)
    if torch._C._are_functorch_transforms_active():  # They exclude checkpointing.
        return buffers
    copies = torch.cat(buffers).split_with_sizes(sizes)
    return [keeper.read(*pair) for keeper, *pair in zip(keepers, buffers, copies, strict=True)]


def _copy(buffers: list[Tensor], values: list[Tensor]) -> None:
    if len(buffers) == 1:
        buffers[0].copy_(values[0])
    else:
        torch._foreach_copy_(buffers, values)


def write_shares(keepers: Sequence[ShareKeeper], buffers: list[Tensor], values: list[Tensor]) -> None:
    """Copy a discriminator loss's `values` into the buffers by one launch, unless that loss is being recomputed."""
    if torch.compiler.is_compiling():
        _copy(buffers, values)
    elif torch._C._are_functorch_transforms_active():
        for log_share, value in zip(buffers, values, strict=True):
            buffer, plain = torch.func.debug_unwrap(log_share), torch.func.debug_unwrap(value)
            if plain.shape == buffer.shape:  # Under vmap there is a q for each slice, and none to remember.
                with torch._C._DisableFuncTorch():
                    buffer.copy_(plain.detach())
    elif (recomputation := _recomputation()) is None:
        _copy(buffers, values)
    else:
        for keeper in keepers:
            keeper.skip_write(recomputation)


_FIRST_READS: WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]] = WeakKeyDictionary()
"""For each buffer that compiled code reads: its version then, and the first autograd node that read that version."""


def _check_unmoved(log_share: Tensor) -> None:
    storage, recomputation = log_share.untyped_storage(), _recomputation()
    version, first_node = _FIRST_READS.get(storage, (None, 0))
    if recomputation is None:
        if version != log_share._version:
            _FIRST_READS[storage] = log_share._version, torch.autograd._get_sequence_nr() - 1
    elif version is not None and (version != log_share._version or recomputation[1] < first_node):
        raise RuntimeError(AMBIGUOUS)


@torch.library.custom_op("fastmcl::read_share", mutates_args=())
def _checked_read(buffers: list[Tensor]) -> Tensor:
    """The buffers end to end. Compiled code cannot tell that it is being recomputed, but an op inside it can.

    It keeps no copy of q, since nothing may outlive a CUDA graph's call. So it raises if q has moved.
    """
    for log_share in buffers:
        if not log_share.is_inference():
            _check_unmoved(log_share)
    return torch.cat(buffers)


_checked_read.register_fake(lambda buffers: torch.cat(buffers))
