"""Which of a trained StyleGAN2's layers fit another, of another size or with other channels or classes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from fastmcl.models.registry import Inheritance, Weights

Place = Callable[[str, list[int]], tuple[str, str]]
"""A key and its network's resolutions, to the name of its layer and its own name in that."""


def _generator_place(key: str, resolutions: list[int]) -> tuple[str, str]:
    if found := re.fullmatch(r"stages\.(\d+)\.(?:layers\.(\d)\.)?(.+)", key):
        stage, position, rest = found.groups()
        role = "ToRGB" if position is None else "up" if position == "0" and stage != "0" else "conv"
        return f"{resolutions[int(stage)]} px {role}", rest
    return {"constant": f"{resolutions[0]} px constant", "class_codes": "class codes"}.get(key, "mapping"), key


def _discriminator_place(key: str, resolutions: list[int]) -> tuple[str, str]:
    if found := re.fullmatch(r"blocks\.(\d+)\.(\w+)\.(.+)", key):
        return f"{resolutions[-1 - int(found[1])]} px {found[2]}", found[3]
    layer = key.partition(".")[0]
    return {"from_image": f"{resolutions[-1]} px FromRGB", "conv": "last conv"}.get(layer, layer), key


def _layers(weights: Weights, resolutions: list[int], place: Place) -> dict[str, dict[str, str]]:
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in weights:
        if not key.endswith("fixed_noise"):  # It is not learnt, so it never stands in a layer's way.
            layer, part = place(key, resolutions)
            layers[layer][part] = key
    return dict(layers)


def _matched(own: Weights, sides: list[int], trained: Weights, trained_sides: list[int], place: Place) -> Inheritance:
    """A layer is taken whole, from the layer of the same resolution, or not at all."""
    ours, theirs = _layers(own, sides, place), _layers(trained, trained_sides, place)

    def fits(layer: str) -> bool:
        shapes = {part: trained[key].shape for part, key in theirs.get(layer, {}).items()}
        return shapes == {part: own[key].shape for part, key in ours[layer].items()}

    taken = [layer for layer in ours if fits(layer)]
    weights = {key: trained[theirs[layer][part]] for layer in taken for part, key in ours[layer].items()}
    fresh, left_out = [name for name in ours if name not in taken], [name for name in theirs if name not in ours]
    return Inheritance(weights, taken, fresh, left_out)


def _channel_mix(outputs: int, inputs: int) -> Tensor:
    """The matrix between grey, colour and colour with alpha. Alpha goes only to alpha."""
    if outputs == inputs:
        return torch.eye(outputs)
    rows, columns = min(outputs, 3), min(inputs, 3)
    colours = torch.eye(rows) if rows == columns else torch.full((rows, columns), 1 / columns)
    return pad(colours, (0, inputs - columns, 0, outputs - rows))


def _mapping_input(trained: Weights, own: Weights) -> dict[str, Tensor]:
    """The first mapping layer when classes come or go. New ones change nothing at first; old ones are averaged."""
    weight, bias = trained["mapping.0.weight"], trained["mapping.0.bias"]
    if ("class_codes" in own) == ("class_codes" in trained):
        return {}
    inputs = weight.shape[1]  # The layer's gain falls with the root of this count.
    if "class_codes" in own:
        code = own["class_codes"].shape[1]
        return {"mapping.0.weight": pad(weight * math.sqrt(1 + code / inputs), (0, code))}
    code = trained["class_codes"].shape[1]
    for_noise, for_class = weight.split([inputs - code, code], dim=1)
    shift = for_class @ rms_norm(trained["class_codes"], [code], eps=1e-8).mean(0) / math.sqrt(inputs)
    return {"mapping.0.weight": for_noise * math.sqrt(1 - code / inputs), "mapping.0.bias": bias + shift}


def inherit_generator(own: Weights, sides: list[int], trained: Weights, trained_sides: list[int]) -> Inheritance:
    channels, trained_channels = len(own["stages.0.bias"]), len(trained["stages.0.bias"])
    mix, adapted = (
        _channel_mix(channels, trained_channels),
        {**trained, **_mapping_input(trained, own)},
    )
    for stage in range(len(trained_sides)):
        for key in (f"stages.{stage}.to_image.weight", f"stages.{stage}.bias"):
            adapted[key] = torch.tensordot(mix, trained[key], dims=1)
    found = _matched(own, sides, adapted, trained_sides, _generator_place)

    for stage, side in enumerate(sides):
        if f"{side} px ToRGB" in found.fresh:  # At random it would bury the image that the other stages draw.
            for key in (f"stages.{stage}.to_image.weight", f"stages.{stage}.bias"):
                found.weights[key] = torch.zeros(own[key].shape)
    if channels == 4 and trained_channels < 4:  # The images start opaque.
        found.weights[f"stages.{len(sides) - 1}.bias"][3] = 1
    noise = {_generator_place(key, trained_sides): trained[key] for key in trained if key.endswith("fixed_noise")}
    for key, tensor in own.items():
        if (fixed := noise.get(_generator_place(key, sides))) is not None and fixed.shape == tensor.shape:
            found.weights[key] = fixed
    return found._replace(is_enough="mapping" in found.taken and any(name.endswith("conv") for name in found.taken))


def inherit_discriminator(own: Weights, sides: list[int], trained: Weights, trained_sides: list[int]) -> Inheritance:
    weight = trained["from_image.weight"]
    channels, trained_channels = own["from_image.weight"].shape[1], weight.shape[1]
    mix = _channel_mix(trained_channels, channels) * math.sqrt(channels / trained_channels)  # For the layer's gain.
    adapted = {**trained, "from_image.weight": torch.einsum("oihw,ij->ojhw", weight, mix)}
    return _matched(own, sides, adapted, trained_sides, _discriminator_place)
