"""A config to its named networks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from fastmcl.config import Config
from fastmcl.loss.modules import MCLHead
from fastmcl.models import dcgan, mlp


def _generator(config: Config, shape: tuple[int, ...]) -> nn.Module:
    model = config.model
    if model.kind == "dcgan":
        return dcgan.Generator(model.latent, shape[1], shape[0], model.width)
    return mlp.Generator(model.latent, shape, model.width, model.depth)


def _discriminator(
    config: Config, shape: tuple[int, ...], heads: int, group: Any, head_type: type[MCLHead]
) -> tuple[nn.Module, MCLHead]:
    model = config.model
    body: dcgan.Discriminator | mlp.Discriminator
    if model.kind == "dcgan":
        body = dcgan.Discriminator(shape[1], shape[0], model.width, batch_norm=not model.spectral_norm)
    else:
        body = mlp.Discriminator(shape, model.width, model.depth)
    loss = config.loss
    head = head_type(body.features, heads, loss.to_config(), backend=loss.backend, group=group, sync_parameters=False)
    if model.spectral_norm:
        for layer in [*body.modules(), head]:
            if isinstance(layer, nn.Conv2d | nn.Linear | MCLHead):
                spectral_norm(layer)
    return body, head


class Mixer(nn.Module):
    """GMAN's λ, when it is learned. Softplus keeps it positive."""

    def __init__(self) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.tensor(-2.0))

    def forward(self) -> torch.Tensor:
        return nn.functional.softplus(self.raw)


def build_networks(
    config: Config, shape: tuple[int, ...], group: dist.ProcessGroup | None = None, head_type: type[MCLHead] = MCLHead
) -> dict[str, Any]:
    """On the CPU, from the run's seed alone: the same weights on every rank and device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.train.seed)
        networks = {"generator": _generator(config, shape)}
        if config.train.recipe == "mcl":
            networks["discriminator"], networks["head"] = _discriminator(
                config, shape, config.model.heads, group, head_type
            )
            return networks
        bodies, heads = zip(
            *(_discriminator(config, shape, 1, None, head_type) for _ in range(config.model.heads)), strict=True
        )
        networks |= {"discriminators": nn.ModuleList(bodies), "heads": nn.ModuleList(heads)}
        return networks | ({"mixer": Mixer()} if config.gman.softness == "learned" else {})
