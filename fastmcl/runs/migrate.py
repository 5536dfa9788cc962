"""All that the files of earlier releases need, to open as today's do."""

from collections.abc import Mapping
from typing import Any

EARLIER_DEFAULTS = {
    "loss.beta_load": 0.0,
    "model.class_code": "learned",
    "model.first_bias": False,
    "data.legacy": True,
}
"""A run states every setting. One that lacks these began before they existed, and trains as if it had these values."""


def migrated_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's dotted settings, from its config.toml or a checkpoint."""
    return EARLIER_DEFAULTS | dict(settings)


def migrated_header(header: dict[str, Any]) -> dict[str, Any]:
    """With the entries that formats 1 and 2 lack, at the values that describe their runs."""
    shapes = {"centre": [], "scale": [], "float64": False} | header["shapes"]
    return {"class_counts": [], "started_by": "0.1.0", "changes": [], "head_classes": []} | header | {"shapes": shapes}
