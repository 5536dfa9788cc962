"""Batches on the device. The order is a function of the seed and the step, so a resumed run needs no other state."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.arrays import release_pages
from fastmcl.data.dataset import Mirrored
from fastmcl.device import pinned

INDEX_TABLE_STEPS = 512
PREFETCH = 4


class Order:
    """Shuffled epochs laid end to end. A step takes the next global batch, and each rank its own slice of that."""

    def __init__(self, count: int, batch: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
        self.count, self.batch, self.seed = count, batch, seed
        self.rank_batch = batch // ranks
        self._offsets = rank * self.rank_batch + np.arange(self.rank_batch)
        # A tiny dataset is shuffled many epochs at a time.
        self._epochs_per_block = max(1, 2**14 // count)
        self._cached: tuple[int, np.ndarray] = (-1, np.empty(0))

    def _block(self, number: int) -> np.ndarray:
        if self._cached[0] != number:
            epochs = np.tile(np.arange(self.count), (self._epochs_per_block, 1))
            self._cached = number, np.random.default_rng([self.seed, number]).permuted(epochs, axis=1).ravel()
        return self._cached[1]

    def indices(self, first_step: int, steps: int) -> np.ndarray:
        """`[steps, rank_batch]` sample numbers."""
        positions = np.arange(first_step, first_step + steps)[:, None] * self.batch + self._offsets
        blocks, within = np.divmod(positions, self.count * self._epochs_per_block)
        indices = np.empty_like(positions)
        for number in range(blocks[0, 0], blocks[-1, -1] + 1):
            indices[blocks == number] = self._block(number)[within[blocks == number]]
        return indices


class Batches(Protocol):
    """Draws the same rows from one or more arrays, such as images and their labels."""

    nbytes: int
    """What the whole dataset would take on the device."""

    def move_to_device(self) -> None:
        """Hold the whole dataset on the device from now on. The batches stay the same."""

    def stage(self, step: int) -> None:
        """The host's part, before a step. It queues copies and never waits for the device."""

    def draw(self, step: Tensor) -> list[Tensor]:
        """The device's part, inside the step, where a CUDA graph can replay it."""


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.empty(array.shape, dtype=torch.from_numpy(np.array(array[:1])).dtype, device=device)
    rows = max(1, 2**24 // array[0].nbytes)
    for start in range(0, len(array), rows):
        tensor[start : start + rows] = torch.from_numpy(np.array(array[start : start + rows]))
        release_pages(array)
    return tensor


class ArrayBatches:
    """Fills the same tensors before every step, so that a CUDA graph stays valid when the data moves to the device.

    Until it does, a thread gathers the next few batches from the memory map while the device works. Afterwards the
    device gathers each batch itself, by a table of the next few hundred steps' indices.
    """

    def __init__(self, arrays: list[np.ndarray], order: Order, device: torch.device) -> None:
        self._arrays, self._order, self._device = arrays, order, device
        self._stored = [array.images if isinstance(array, Mirrored) else array for array in arrays]
        """The device holds no mirror images: it flips them as they are drawn."""
        self.nbytes = sum(array.nbytes for array in self._stored) + 8 * INDEX_TABLE_STEPS * order.rank_batch
        self._batch = [tensor.to(device) for tensor in self._gather(0)]
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Tensor]]] = {}
        self._resident: list[Tensor] = []
        self._table, self._first_step = torch.empty(0), -1

    def move_to_device(self) -> None:
        wait(self._ahead.values())  # The reader shares the order's cache.
        self._ahead = {}
        self._table = torch.zeros((INDEX_TABLE_STEPS, self._order.rank_batch), dtype=torch.int64, device=self._device)
        self._resident, self._first_step = [_upload(array, self._device) for array in self._stored], -1

    def stage(self, step: int) -> None:
        if self._resident:
            self._select(step)
        else:
            self._stream(step)

    def draw(self, step: Tensor) -> list[Tensor]:
        return list(self._batch)

    def _select(self, step: int) -> None:
        first_step = step - step % INDEX_TABLE_STEPS
        if first_step != self._first_step:
            indices = self._order.indices(first_step, INDEX_TABLE_STEPS)
            self._table.copy_(pinned(torch.from_numpy(indices), self._device), non_blocking=True)
            self._first_step = first_step
        rows = self._table[step - first_step]
        for whole, batch in zip(self._resident, self._batch, strict=True):
            if len(whole) == self._order.count:
                torch.index_select(whole, 0, rows, out=batch)
            else:
                images = whole.index_select(0, rows % len(whole))
                torch.where((rows >= len(whole)).view(-1, 1, 1, 1), images.flip(2), images, out=batch)

    def _gather(self, step: int) -> list[Tensor]:
        indices = self._order.indices(step, 1)[0]
        batch = [pinned(torch.from_numpy(np.ascontiguousarray(array[indices])), self._device) for array in self._arrays]
        release_pages(self._arrays[0])
        return batch

    def _stream(self, step: int) -> None:
        wanted = range(step, step + PREFETCH + 1)
        self._ahead = {s: self._ahead.get(s) or self._reader.submit(self._gather, s) for s in wanted}
        for on_device, gathered in zip(self._batch, self._ahead[step].result(), strict=True):
            on_device.copy_(gathered, non_blocking=True)


class SplitBatches:
    """A step's batch as several of equal size. `draw` gives the one that `part` names."""

    def __init__(self, whole: Batches, count: int) -> None:
        self._whole, self.count, self.part, self.nbytes = whole, count, 0, whole.nbytes

    def move_to_device(self) -> None:
        self._whole.move_to_device()

    def stage(self, step: int) -> None:
        self._whole.stage(step)

    def draw(self, step: Tensor) -> list[Tensor]:
        return [tensor.chunk(self.count)[self.part] for tensor in self._whole.draw(step)]


class UnpairedBatches:
    """Datasets of different sizes, each in an order of its own."""

    def __init__(self, parts: list[Batches]) -> None:
        self._parts = parts
        self.nbytes = sum(part.nbytes for part in parts)

    def move_to_device(self) -> None:
        for part in self._parts:
            part.move_to_device()

    def stage(self, step: int) -> None:
        for part in self._parts:
            part.stage(step)

    def draw(self, step: Tensor) -> list[Tensor]:
        return [tensor for part in self._parts for tensor in part.draw(step)]
