"""The settings of the families that have no preset of their own."""

from helpers.engines import DEFAULT_TERMS

GMAN = DEFAULT_TERMS | {"train.recipe": "gman", "model.heads": 2}
SNGAN = DEFAULT_TERMS | {"model.heads": 1, "model.spectral_norm": True}
IMAGE_MLP = DEFAULT_TERMS | {"model.kind": "image-mlp", "model.heads": 1, "model.depth": 2}
IMAGE_MLP |= {"data.size": 28, "model.width": 512}
