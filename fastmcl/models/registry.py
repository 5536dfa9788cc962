"""What a model family declares, and how it joins."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

from fastmcl.config import Config
from fastmcl.config.data import height_and_width, size_text
from fastmcl.errors import UserError
from fastmcl.loss.modules import MCLHead
from fastmcl.models.grid import GridSizes
from fastmcl.registry import Registry

OPTIONAL_SETTINGS: dict[str, Callable[[Config], object]] = {
    "engine.batch_styles": lambda config: config.engine.batch_styles is True,
    "engine.sub_pixel": lambda config: config.engine.sub_pixel is True,
    "engine.triton_convolution": lambda config: config.engine.triton_convolution is True,
    "engine.triton_filter": lambda config: config.engine.triton_filter is True,
    "model.conditional": lambda config: config.model.conditional,
    "model.options": lambda config: config.model.options,
    "model.spectral_norm": lambda config: config.model.spectral_norm,
    "penalty.generator_lcnn": lambda config: config.penalty.generator_lcnn,
    "penalty.path_length": lambda config: config.penalty.path_length,
    "train.recipe": lambda config: config.train.recipe != "mcl",
}
"""The settings that only some families can honour, each with the test of whether it is in use."""
USUAL_SETTINGS = ("model.conditional", "model.options", "model.spectral_norm", "train.recipe")

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class ModelSpec:
    """What a family's networks must fit."""

    shape: tuple[int, ...]
    """Of one sample: `(C, H, W)` for images, and `(D,)` for points."""
    latent: int
    """The size of the noise, `model.latent`."""
    classes: int
    """How many classes there are with `model.conditional`, and otherwise 0."""
    options: Mapping[str, Any]
    """The table `[model.options]`."""
    embedding: int
    """The size of a caption's embedding, or 0."""
    config: Config
    """Every setting, such as `config.model.width`."""


class ModelBuilder(Protocol):
    def __call__(self, spec: ModelSpec, /) -> tuple[nn.Module, nn.Module]:
        """Return a new generator, from noise to samples, and a new discriminator body, from samples to features."""


@runtime_checkable
class StyleBased(Protocol):
    """A generator with a mapping network. It also takes `fresh_noise=True`, for random noise inputs in eval mode."""

    def styles(self, noise: Tensor, classes: Tensor | None = None) -> Tensor: ...

    def synthesise(self, styles: Tensor, fresh_noise: bool = True) -> Tensor: ...

    def truncate(self, psi: float) -> None: ...


class Inheritance(NamedTuple):
    weights: dict[str, Tensor]
    """By the new network's keys."""
    taken: list[str]
    fresh: list[str]
    left_out: list[str]
    """Names of layers."""
    is_enough: bool = True
    """Whether these weights are worth starting from."""


@runtime_checkable
class Inheriting(Protocol):
    """A network that can start from those layers of a trained one that fit it."""

    def inherit(self, trained: Weights, sample: tuple[int, ...]) -> Inheritance:
        """`sample` is the shape that the trained one was built for."""


@dataclass(frozen=True)
class Family:
    """`register_model` explains the fields."""

    name: str
    build: ModelBuilder
    points: bool
    sizes: Collection[int] | GridSizes | None
    settings: Collection[str]
    task: str | None
    tuned: bool
    discriminator: Callable[[ModelSpec], nn.Module] | None
    prepare_head: Callable[[MCLHead], None] | None
    noise_size: Callable[[ModelSpec], int]
    inherited: Collection[str]

    @property
    def is_built_in(self) -> bool:
        return self.name in FAMILIES.built_in

    def _check_size(self, height: int, width: int) -> None:
        got = f"got {size_text(height, width)}"
        if isinstance(self.sizes, GridSizes):
            if (height, width) not in self.sizes.all():
                nearest = ", ".join(size_text(*size) for size in self.sizes.nearest(height, width))
                raise UserError(f"data.size must be {self.sizes} for {self.name}; {got}. The nearest are {nearest}")
        elif self.sizes is not None and (height != width or height not in self.sizes):
            only_squares = "" if height == width else ", which takes only squares"
            sizes = ", ".join(map(str, self.sizes))
            raise UserError(f"data.size must be one of {sizes} for {self.name}{only_squares}; {got}")

    def check(self, config: Config, also: Collection[str] = ()) -> None:
        """`also` names settings that the task honours whatever the family."""
        self._check_size(*height_and_width(config.data.size))
        for setting, in_use in OPTIONAL_SETTINGS.items():
            if in_use(config) and setting not in (*self.settings, *also):
                able = sorted(name for name, family in FAMILIES.entries().items() if setting in family.settings)
                shown = f'{setting} = "{config.train.recipe}"' if setting == "train.recipe" else setting
                kinds = f"model.kind to be one of {', '.join(able)}" if able else "a model of your own"
                raise UserError(f"{shown} needs {kinds}; got {self.name}")


FAMILIES: Registry[Family] = Registry("model", "fastmcl.models")
Builder = TypeVar("Builder", bound=ModelBuilder)


def register_model(
    name: str,
    *,
    points: bool = False,
    sizes: Collection[int] | GridSizes | None = None,
    settings: Collection[str] = USUAL_SETTINGS,
    task: str | None = None,
    tuned: bool = False,
    discriminator: Callable[[ModelSpec], nn.Module] | None = None,
    prepare_head: Callable[[MCLHead], None] | None = None,
    noise_size: Callable[[ModelSpec], int] | None = None,
    inherited: Collection[str] = (),
) -> Callable[[Builder], Builder]:
    """Decorate a `ModelBuilder`, so that `model.kind = name` trains its networks.

    Args:
        points: the samples are `[N, D]` points, not images.
        sizes: the sides of the squares that it can build, or `GridSizes(smallest, largest)` if it doubles the
            `base_grid` of `spec.shape`; by default any size, square or not.
        settings: those of `OPTIONAL_SETTINGS` that it honours.
        task: the task that trains it, if not the one that `train.recipe` names.
        tuned: a promise that the networks take channels-last tensors, use their convolutions' and linear layers'
            weights only under autocast, and can be built on the meta device; and that each body has the int
            `feature_count`. It switches on channels-last and the 16-bit weight copies.
        discriminator: builds a body alone, which saves GMAN from building a generator for each.
        prepare_head: changes each new head, for example to equalise its learning rate.
        noise_size: the size of the generator's noise, if it is not `spec.latent`.
        inherited: the settings that `--init-from` takes from a source of this family, unless the user gives them.
    """
    if not isinstance(name, str):
        raise UserError('register_model needs a name, as in @fastmcl.register_model("mine")')
    if unknown := set(settings) - OPTIONAL_SETTINGS.keys():
        raise UserError(f"settings may name {', '.join(OPTIONAL_SETTINGS)}; got {', '.join(sorted(unknown))}")

    def register(build: Builder) -> Builder:
        noise = noise_size or (lambda spec: spec.latent)
        family = Family(
            name, build, points, sizes, settings, task, tuned, discriminator, prepare_head, noise, inherited
        )
        FAMILIES.add(name, family, getattr(build, "__module__", None) or "")
        return build

    return register
