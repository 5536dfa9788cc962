"""torch.compile as the engine uses it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastmcl.engine.config import EngineConfig
from fastmcl.engine.failures import blaming_fairly, explaining_compilation

INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
"""Mix-order reductions have given silently wrong gradients (pytorch issues 190796 and 193061)."""


def compiled(function: Callable[..., Any], config: EngineConfig, deterministic: bool = False) -> Callable[..., Any]:
    """Make its first call under `compiling`."""
    if not config.compile:
        return function
    options = INDUCTOR_OPTIONS | {"deterministic": deterministic or config.deterministic}
    return blaming_fairly(torch.compile(function, fullgraph=True, dynamic=False, options=options), function)


@contextmanager
def compiling() -> Iterator[None]:
    """The compiler's process-wide settings, and the advice when it fails."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    with (
        explaining_compilation(),
        # Each run compiles the same functions anew, so a script's ninth would pass torch's limit on recompiling.
        dynamo.patch(recompile_limit=dynamo.accumulated_recompile_limit),
        # One graph a phase: splitting it at DDP's buckets would gain nothing for networks this small.
        dynamo.patch(optimize_ddp=False),
        # As in eager code. Otherwise a product that a network keeps in fp32 gets 16-bit gradients.
        autograd.patch(backward_pass_autocast="off"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # What is kept in fp32 is meant to be exact.
        yield
