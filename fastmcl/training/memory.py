"""How much memory there is, whether the dataset may have some, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastmcl.config import Config
from fastmcl.data.batches import Batches
from fastmcl.device import allocation_failure, gpu_capacity, gpu_headroom, is_out_of_memory
from fastmcl.errors import UserError
from fastmcl.runs.host_memory import host_capacity

MAX_RESIDENT_CPU_BYTES = 2**28
"""On a CPU, a copy of a larger set would only repeat the system's cache."""
RESERVE = 0.1
"""The fraction of a GPU that the dataset leaves free, for fragmentation and for libraries' own allocations."""
ADVICE = {
    "the dataset": 'set data.placement = "stream"',
    "the networks": "lower model.width, model.depth, model.latent or data.size",
    "the step": "raise train.accumulate, or lower train.batch and train.latent_batch",
    "the sample grid": "raise train.accumulate, so that the step leaves more, or lower model.width",
    "the scoring": "choose a smaller eval.features, or set eval.every = 0 and run `fastmcl eval` afterwards",
}


@contextmanager
def memory_for(what: str, config: Config) -> Iterator[None]:
    """Turn running out of memory into a UserError that names `what`, a key of ADVICE, and the setting that helps."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = ADVICE[what]
        if what != "the dataset" and config.data.placement == "device":
            advice = f'set data.placement = "auto", which lets the dataset give way, or {advice}'
        raise UserError(f"there is not enough memory for {what}: {advice} ({allocation_failure(error)})") from error


def capacity(device: torch.device) -> int:
    return gpu_capacity(device) or host_capacity()


def room_for_dataset(device: torch.device) -> int:
    """What a GPU has to spare beyond the most that this process has held since its peak was last reset."""
    headroom = gpu_headroom(device)
    return MAX_RESIDENT_CPU_BYTES if headroom is None else max(0, headroom - int(RESERVE * capacity(device)))


def place_dataset(config: Config, batches: Batches, device: torch.device) -> bool:
    """Move the dataset to the device if `data.placement` says so, or is "auto" and there is room. Return whether."""
    placement = config.data.placement
    if placement == "stream" or (placement == "auto" and batches.nbytes > room_for_dataset(device)):
        return False
    with memory_for("the dataset", config):
        if batches.nbytes > capacity(device):  # The system would grant it, and kill the process as it filled.
            raise MemoryError(f"it has {batches.nbytes:,} bytes")
        batches.move_to_device()
    return True
