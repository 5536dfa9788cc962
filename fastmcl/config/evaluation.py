"""The settings of the scores that training takes."""

from typing import Annotated

from pydantic import Field

from fastmcl.config.values import Section


class EvalSettings(Section):
    every: Annotated[int, Field(ge=0)] = 0
    """[Score](evaluation.md) the run every so many steps, and keep the best checkpoint; 0 never does."""
    count: Annotated[int, Field(ge=20)] = 50_000
    """Samples to generate, and at most as many real ones."""
    features: str = "inception"
    """The [feature network](evaluation.md#features): `inception`, a timm or DINOv2 model on the hub, a local weights
    file, or `pixels`."""
