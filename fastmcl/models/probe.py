"""Trying a user's networks on one small batch, to learn their features and to explain a misfit before step one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fastmcl.device import is_out_of_memory
from fastmcl.errors import FastmclError, UserError
from fastmcl.models.registry import Family, ModelSpec

BATCH = 5
"""Unlike any usual channel count, so that swapped axes show."""

_built: WeakSet[nn.Module] = WeakSet()
"""The layers with weights that builders have returned."""


@contextmanager
def _unchanged(network: nn.Module) -> Iterator[None]:
    """In eval mode BatchNorm keeps its statistics."""
    modes = [(layer, layer.training) for layer in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def _output(network: nn.Module, who: str, first: Tensor, spec: ModelSpec, several: bool = False) -> list[Tensor]:
    inputs = [first, torch.arange(BATCH) % spec.classes] if spec.classes else [first]
    try:
        with _unchanged(network):
            output = network(*inputs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        given = f"shape {list(first.shape)}" + (" and its int64 classes" if spec.classes else "")
        raise UserError(f"{who} fails on an input of {given}: {type(error).__name__}: {error}") from error
    outputs = list(output) if several and isinstance(output, list | tuple) and output else [output]
    for x in outputs:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise UserError(f"{who} must return one float tensor{', or a list of them' * several}; got {found}")
    return outputs


def _check_new(networks: nn.Module, name: str) -> None:
    """Sample grids and scores load the averaged weights into a second build, which must not be the one in training."""
    layers = [layer for layer in networks.modules() if [*layer.parameters(False), *layer.buffers(False)]]
    if any(layer in _built for layer in layers):
        raise UserError(
            f"the model {name} returns layers that it has returned before, and each call must make new ones. "
            "Create them inside the function, or return a copy.deepcopy"
        )
    _built.update(layers)


def build_checked(family: Family, spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    """What the family's builder returns, if it is a generator and a body that can be trained."""
    name = family.name
    try:
        built: Any = family.build(spec)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, FastmclError):
            raise
        raise UserError(f"building the model {name} failed: {type(error).__name__}: {error}") from error
    if not (isinstance(built, tuple | list) and len(built) == 2 and all(isinstance(x, nn.Module) for x in built)):
        raise UserError(f"the model {name} must return two nn.Modules, a generator and a discriminator body")
    generator, body = (network.cpu() for network in built)
    if not any(parameter.requires_grad for parameter in generator.parameters()):
        raise UserError(f"the generator of {name} has no parameter to train")
    if set(generator.parameters()) & set(body.parameters()):
        raise UserError(f"the generator and the discriminator of {name} share parameters, and each needs its own")
    both = nn.ModuleDict({"generator": generator, "discriminator": body})
    _check_new(both, name)
    for key, parameter in both.named_parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise UserError(f"{key} of {name} is {parameter.dtype}. Keep it float32; engine.precision narrows it")
    for key, value in both.state_dict().items():
        if not isinstance(value, Tensor) or not (nn.parameter.is_lazy(value) or value.isfinite().all()):
            raise UserError(
                f"{key} of {name} is not a finite tensor, so no checkpoint could hold it. "
                "If it is a constant, such as a mask, register it with persistent=False"
            )
    return generator, body


def _noise_as_pixel(generator: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].reshape(inputs[0].shape[0], -1, 1, 1), *inputs[1:]


def adapt_noise(generator: nn.Module, spec: ModelSpec, noise_size: int) -> bool:
    """If the generator takes only `[N, z, 1, 1]` noise, as DCGAN's often do, make it take `[N, z]`. Return whether."""

    def takes(*shape: int) -> bool:
        try:
            _output(generator, "", torch.randn(BATCH, *shape), spec)
        except UserError:
            return False
        return True

    if takes(noise_size) or not takes(noise_size, 1, 1):
        return False
    generator.register_forward_pre_hook(_noise_as_pixel)
    return True


def check_generator(generator: nn.Module, spec: ModelSpec, noise_size: int, name: str) -> None:
    found = _output(generator, f"the generator of {name}", torch.randn(BATCH, noise_size), spec)[0].shape
    if found != (BATCH, *spec.shape):
        raise UserError(
            f"the generator of {name} turns noise of shape {[BATCH, noise_size]} into {list(found)}, but the data is "
            f"{[BATCH, *spec.shape]}. Build it from spec.shape, or set data.size and data.channels to match"
        )


def feature_shapes(body: nn.Module, spec: ModelSpec, name: str) -> list[tuple[int, ...]]:
    """`(F, *spatial)`, of one sample's features in each map."""
    who, samples = f"the discriminator of {name}", torch.rand(BATCH, *spec.shape) * 2 - 1
    shapes = [x.shape for x in _output(body, who, samples, spec, several=True)]
    for number, found in enumerate(shapes):
        which = f" as its map {number}" if shapes[1:] else ""
        shown = f"{who} turns samples of shape {list(samples.shape)} into {list(found)}{which}"
        if len(found) == 0 or found[0] != BATCH:
            raise UserError(f"{shown}, but must give [{BATCH}, F] or [{BATCH}, F, h, w] features")
        if len(found) == 1 or found[1] == 1:
            raise UserError(f"{shown}, which looks like its score. Leave out its last layer: the heads take that place")
    return [tuple(found[1:]) for found in shapes]
