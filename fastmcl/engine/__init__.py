"""Runs any recipe: precision, compilation, CUDA graphs, DDP and optimisers. It knows nothing of GANs."""

from fastmcl.engine.recipe import Adam, Phase, Recipe, SharedPass

__all__ = ["Adam", "Phase", "Recipe", "SharedPass"]
