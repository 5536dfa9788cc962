"""What every section of the settings is made of."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Whole = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Period = Annotated[int, Field(ge=1, le=256)]
Scalar = bool | int | float | str
Option = Scalar | list[Scalar]
Switch = bool | Literal["auto"]

ADJUSTABLE, NAME_OR_PATH = "adjustable", "name or path"
Value = TypeVar("Value")
Adjustable = Annotated[Value, ADJUSTABLE]
"""A resume may change it, from that step on."""
NameOrPath = Annotated[str, NAME_OR_PATH]
"""A pretrained network on the Hub, or a local copy, whose path must not leave the run's folder."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
