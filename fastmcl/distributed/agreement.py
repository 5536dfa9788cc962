"""Checking that the ranks still train one model."""

import hashlib
from collections.abc import Mapping

import torch
from torch import nn

from fastmcl.distributed.ranks import Ranks
from fastmcl.errors import FastmclError


def _checksum(network: nn.Module) -> int:
    """Of the parameters alone, since each rank keeps its own BatchNorm statistics. 48 bits fit a float64."""
    digest = hashlib.sha256()
    for parameter in network.parameters():
        digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return int.from_bytes(digest.digest()[:6])


def differing_networks(networks: Mapping[str, nn.Module], ranks: Ranks) -> list[str]:
    """The networks whose weights are not the same on all ranks, bit for bit. Every rank must call it."""
    checksums = [_checksum(network) for network in networks.values()]
    greatest, negated_least = ranks.greatest(*checksums), ranks.greatest(*(-checksum for checksum in checksums))
    return [name for name, high, low in zip(networks, greatest, negated_least, strict=True) if high != -low]


def check_ranks_agree(networks: Mapping[str, nn.Module], ranks: Ranks, step: int) -> None:
    """Raise on every rank unless all hold the same weights. Every rank must call it."""
    if ranks.count > 1 and (differing := differing_networks(networks, ranks)):
        raise FastmclError(
            f"the ranks' weights differ at step {step}, in the {' and the '.join(differing)}, so this step was not "
            "saved. Their gradients are not averaged alike, or a GPU is faulty; try engine.cuda_graph = false"
        )
