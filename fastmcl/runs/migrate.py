"""All that the files of earlier releases need, to open as today's do."""

from collections.abc import Mapping
from typing import Any

from fastmcl.config import Config
from fastmcl.config.local_paths import without_path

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
    earlier = {"started_by": "0.1.0", "changes": [], "head_classes": [], "pretrained": {}}
    class_counts = header.get("class_counts") or [1] * len(shapes["classes"])
    return earlier | header | {"shapes": shapes, "class_counts": class_counts}


def migrated_record(record: dict[str, Any]) -> dict[str, Any]:
    """A line of metrics.jsonl. Before format 3, its scores named a local feature network by its path."""
    if isinstance(scores := record.get("scores"), dict) and "features" in scores.get("method", ()):
        scores["method"]["features"] = without_path(scores["method"]["features"])
    return record


def saved_without_a_mark(config: Config, records: list[dict[str, Any]]) -> bool:
    """Format 1 left no mark of having saved, but a run's history tells."""
    reached = max((record["step"] for record in records), default=0)
    return reached >= min(config.train.steps, 2 * config.train.checkpoint_every)
