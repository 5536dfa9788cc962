"""What the networks must know about the data, and so what a checkpoint must keep of it."""

from dataclasses import dataclass

from fastmcl.config import Config
from fastmcl.data.load import Samples


@dataclass(frozen=True)
class Shapes:
    sample: tuple[int, ...]
    """`(D,)` for points, and `(C, H, W)` for images."""
    classes: tuple[str, ...] = ()
    """A class-conditional run's class names."""
    embedding: int = 0
    """The size of a caption's embedding."""

    @staticmethod
    def of(config: Config, samples: Samples) -> "Shapes":
        stored = samples.array.shape
        return Shapes(
            stored[1:] if len(stored) == 2 else (stored[3], *stored[1:3]),
            samples.class_names() if config.model.conditional else (),
            samples.conditions.shape[1] if config.recipe == "text" and samples.conditions is not None else 0,
        )
