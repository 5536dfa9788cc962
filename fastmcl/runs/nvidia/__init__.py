"""NVIDIA's StyleGAN2 snapshots."""

from fastmcl.runs.nvidia.convert import SHAPE_KEYS, is_nvidia_snapshot, load_nvidia_snapshot

__all__ = ["SHAPE_KEYS", "is_nvidia_snapshot", "load_nvidia_snapshot"]
