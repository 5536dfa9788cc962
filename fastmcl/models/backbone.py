"""A frozen, pretrained network from timm, as a function from images to feature maps."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, linear

from fastmcl.device import is_cuda
from fastmcl.errors import UserError
from fastmcl.pretrained import loading, name_and_side, weights_digest

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
ENLARGEMENT = 1.3
"""Small images are enlarged, so that each of a transformer's patches holds less of them."""
FEWEST_PATCHES, LARGEST_SIDE = 6, 224
TRANSFORMER_DEPTHS = (1 / 12, 1 / 6, 1 / 3, 1 / 2)
"""As fractions of its blocks. The later ones cost as much, and add nothing to a short run."""
STAGES = 3
STRIDE = 32
"""Of a convolutional network, whose input is a multiple of it."""


def _created(name: str, **options: Any) -> Any:
    """`name` is a model on the Hub, a folder that holds its two files, or its weights file."""
    import timm

    options |= {"pretrained": True, "num_classes": 0}
    if not Path(name).is_absolute():
        known = name.removeprefix("timm/")  # timm's own table spares a download of the config.
        return timm.create_model(f"hf-hub:{name}" if "/" in known else known, **options)
    weights = Path(name, "model.safetensors") if Path(name).is_dir() else Path(name)
    if weights.suffix != ".safetensors" or not weights.is_file():
        raise UserError(f"critic.backbone must be a .safetensors file, or a folder with one, and {weights} is not")
    if not weights.with_name("config.json").exists():
        return timm.create_model(DINOV2_SMALL, pretrained_cfg_overlay={"file": str(weights)}, **options)
    described = json.loads(weights.with_name("config.json").read_bytes())
    trained_on = described["pretrained_cfg"] | {"file": str(weights)}
    return timm.create_model(
        described["architecture"], pretrained_cfg=trained_on, **described.get("model_args", {}) | options
    )


def _remedy(name: str) -> str:
    if Path(name).is_absolute():
        return f"Unless it is {DINOV2_SMALL}, its config.json must lie beside it"
    repository = name if "/" in name else f"timm/{name}"
    return (
        f"Without a network, download model.safetensors and config.json from https://huggingface.co/{repository} "
        "into one folder, and give --set critic.backbone=FOLDER"
    )


def _resizing(outputs: int, inputs: int) -> Tensor:
    """Bilinear resizing as a matrix. Unlike `interpolate`, its gradient is the same every time on a GPU."""
    return interpolate(torch.eye(inputs)[None, None], (outputs, inputs), mode="bilinear", antialias=True)[0, 0]


def _input_size(size: tuple[int, int], side: float, multiple: int) -> tuple[int, int]:
    """It keeps the images' proportions, and has about the area of a square of that side."""
    height, width = (multiple * max(1, round(length * side / math.sqrt(math.prod(size)) / multiple)) for length in size)
    return height, width


class _PatchEmbedding(nn.Module):
    """A convolution whose patches do not overlap, as one matrix product. Its gradient is several times quicker so."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.patch, self.bias = layer.kernel_size, layer.bias
        self.weight = nn.Parameter(layer.weight.movedim(1, -1).flatten(1))

    @staticmethod
    def fits(layer: nn.Module) -> bool:
        if type(layer) is not nn.Conv2d or (layer.in_channels, layer.padding, layer.dilation) != (3, (0, 0), (1, 1)):
            return False
        return layer.kernel_size == layer.stride and layer.groups == 1

    def forward(self, x: Tensor) -> Tensor:
        rows = x.movedim(1, -1).unflatten(2, (-1, self.patch[1])).unflatten(1, (-1, self.patch[0]))
        return linear(rows.transpose(2, 3).flatten(3), self.weight, self.bias).movedim(-1, 1)


class Backbone(nn.Module):
    """From `[N, C, H, W]` images in [-1, 1], of any channels and size. It is no part of a checkpoint."""

    rows: Tensor
    columns: Tensor
    gain: Tensor
    shift: Tensor

    def __init__(self, name: str, size: tuple[int, int]) -> None:
        super().__init__()
        name, side = name_and_side(name)
        with loading(f"the critic's backbone {name}", _remedy(name)), torch.random.fork_rng(devices=[]):
            self.network = _created(name)
            self.digest, trained_on = weights_digest(self.network), self.network.pretrained_cfg
            self._is_transformer = bool(getattr(self.network, "num_prefix_tokens", 0))
            self._stride = self.network.feature_info[0]["reduction"] if self._is_transformer else STRIDE
            own = math.sqrt(math.prod(size))
            wanted = (
                max(ENLARGEMENT * own, FEWEST_PATCHES * self._stride) if self._is_transformer else max(own, 2 * STRIDE)
            )
            self.size = _input_size(size, side or min(wanted, trained_on["input_size"][-1], LARGEST_SIDE), self._stride)
            if hasattr(self.network, "set_input_size"):
                self.network.set_input_size(img_size=self.size)
            elif trained_on.get("fixed_input_size"):
                self.size = tuple(trained_on["input_size"][1:])
            self._layers = self._chosen_layers()
            self.network.prune_intermediate_layers(self._layers)
        mean, std = (torch.tensor(trained_on[key])[:, None, None] for key in ("mean", "std"))
        self.register_buffer("gain", 0.5 / std)
        self.register_buffer("shift", (0.5 - mean) / std)
        self.register_buffer("rows", _resizing(self.size[0], size[0]))
        self.register_buffer("columns", _resizing(self.size[1], size[1]).T.contiguous())
        self.eval().requires_grad_(False)

    def _chosen_layers(self) -> list[int]:
        count = len(self.network.feature_info)
        if self._is_transformer:
            return sorted({math.ceil(count * part) - 1 for part in TRANSFORMER_DEPTHS})
        return [*range(count)][-STAGES - 1 : -1]

    def placed(self, device: torch.device, dtype: torch.dtype) -> "Backbone":
        """Its weights in the type of the arithmetic, so that no step casts them."""
        for name, layer in [*self.network.named_modules()]:
            if _PatchEmbedding.fits(layer):
                self.network.set_submodule(name, _PatchEmbedding(layer).requires_grad_(False))
            if hasattr(layer, "fused_attn"):  # On a CPU, plain matrix products are quicker for so few patches.
                layer.fused_attn = is_cuda(device)
        self.network.to(dtype=dtype, memory_format=torch.channels_last)
        return self.to(device)

    def forward(self, images: Tensor) -> list[Tensor]:
        if images.shape[1] == 4:  # Over grey. The critic of the pixels sees the alpha itself.
            images = images[:, :3] * (images[:, 3:] + 1) / 2
        resized = images if images.shape[2:] == self.size else self.rows @ images @ self.columns
        inputs = (resized * self.gain + self.shift).contiguous(memory_format=torch.channels_last)
        options = {"indices": self._layers, "stop_early": True, "intermediates_only": True}
        if not self._is_transformer:
            return self.network.forward_intermediates(inputs, **options)
        tokens = self.network.forward_intermediates(inputs, return_prefix_tokens=True, output_fmt="NLC", **options)
        # The class token tells each patch of the whole image.
        maps = (layer_norm(patches + prefix[:, :1], patches.shape[2:]) for patches, prefix in tokens)
        return [x.unflatten(1, (self.size[0] // self._stride, -1)).permute(0, 3, 1, 2) for x in maps]
