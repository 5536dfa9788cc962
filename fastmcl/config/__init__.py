"""A run's settings: `schema` declares them, `load` reads and validates them, and `resolve` decides each "auto"."""

from fastmcl.config.schema import AugmentSettings, Config, EvalSettings, flatten

__all__ = ["AugmentSettings", "Config", "EvalSettings", "flatten"]
