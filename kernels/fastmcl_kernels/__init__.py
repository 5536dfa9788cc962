"""The Triton kernels and their launchers: the MCL loss, `batch_norm` and `adam`.

The loss's rows come in two sets. *Ranked* rows have experts: real rows for the discriminator, fake rows for the
generator. *Plain* rows are the discriminator's fakes, which the heads must reject.

    project    features -> logits, split over F when there are too few rows to fill the GPU
    terms      logits -> every term, the shares, and each logit's gradient; `finish` adds up its programs' sums
    gradients  logit gradients -> feature, weight and bias gradients; `add_groups` adds up its programs' sums

Each kernel takes a tuple of *jobs*, one for each feature map, and is unrolled over them. So one launch serves several
maps, each with its own sizes, types and tiles, and a single map is a tuple of one.

No program waits on another and nothing is added atomically, so the same inputs give the same bits.
"""

from fastmcl_kernels.batch_norm import launch_norm_backward, launch_norm_forward
from fastmcl_kernels.finish import Weights
from fastmcl_kernels.gradients import MapBackward, launch_gradients
from fastmcl_kernels.maps import MapInputs, Saved
from fastmcl_kernels.project import launch_project
from fastmcl_kernels.terms import launch_terms
from fastmcl_kernels.tiles import INTERPRETED

__all__ = [
    "INTERPRETED",
    "MapBackward",
    "MapInputs",
    "Saved",
    "Weights",
    "launch_gradients",
    "launch_norm_backward",
    "launch_norm_forward",
    "launch_project",
    "launch_terms",
]
