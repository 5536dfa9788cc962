"""LPIPS (Zhang et al., 2018), from its authors' package, between samples that share a condition."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import interpolate

from fastmcl.data.report import Progress
from fastmcl.evaluation.pixels import colour_images
from fastmcl.pretrained import loading

LPIPS_CHOICES = ("alex", "vgg", "off")
ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
VGG_REPOSITORY, VGG_FILE = "timm/vgg16.tv_in1k", "model.safetensors"
"""torchvision's VGG-16 weights, on the Hugging Face hub."""
SMALLEST_SIDE = 32
"""AlexNet's layers leave nothing of a smaller image."""
PIXELS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Lpips:
    model: torch.nn.Module
    device: torch.device

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The distance of each pair of stored images."""
        images = [colour_images(stored, self.device) / 127.5 - 1 for stored in (first, second)]
        if (short := min(first.shape[1:3])) < SMALLEST_SIDE:
            size = [side * SMALLEST_SIDE // short for side in first.shape[1:3]]
            images = [interpolate(side, size, mode="bilinear") for side in images]
        at_once = max(1, PIXELS_AT_ONCE // images[0][0, 0].numel())
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return torch.cat([*map(self.model, *(side.split(at_once) for side in images))]).flatten().cpu().numpy()


def _trunk_weights(network: str) -> dict[str, Tensor]:
    if network == "alex":
        return torch.hub.load_state_dict_from_url(ALEXNET_URL, map_location="cpu", check_hash=True, weights_only=True)
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(VGG_REPOSITORY, VGG_FILE))


def _remedy(network: str) -> str:
    if network == "alex":
        folder = Path(torch.hub.get_dir()) / "checkpoints"
        return f"Download {ALEXNET_URL} into {folder}, or give --lpips vgg, which comes from the Hugging Face hub"
    return f"Run `hf download {VGG_REPOSITORY} {VGG_FILE}` on a machine with a network, and copy its cache here"


def load_lpips(network: str, device: torch.device) -> Lpips:
    """`network` is alex or vgg."""
    with loading(f"the weights of {network}", _remedy(network)):
        from lpips import LPIPS

        weights = _trunk_weights(network)
        # The package calls torchvision in a way that is deprecated.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            model: Any = LPIPS(net=network, pnet_rand=True, verbose=False)
        # It cuts torchvision's `features` into slices, and keeps the layers' numbers.
        model.net.load_state_dict({k: weights[f"features.{k.partition('.')[2]}"] for k in model.net.state_dict()})
        return Lpips(model.to(device), device)


def lpips_diversity(
    network: str, batches: Iterable[np.ndarray], pairs: int, device: torch.device, progress: Progress
) -> float:
    """The mean distance of the first sample from the second, the third from the fourth, and so on."""
    lpips = load_lpips(network, device)
    distances: list[float] = []
    unpaired: list[np.ndarray] = []
    for batch in batches:
        samples = np.concatenate([*unpaired, batch])
        end = len(samples) // 2 * 2
        unpaired = [samples[end:]]
        distances += lpips(samples[0:end:2], samples[1:end:2]).tolist()
        progress(len(distances), pairs)
    return float(np.mean(distances))
