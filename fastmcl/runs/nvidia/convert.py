"""A StyleGAN2 snapshot of stylegan2-ada-pytorch or stylegan3, as a checkpoint with one head."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from fastmcl.config.resolve import build_config
from fastmcl.data.dataset import Shapes
from fastmcl.errors import UserError
from fastmcl.layers.low_pass import TAPS
from fastmcl.models.stylegan2.equalised import activate
from fastmcl.models.stylegan2.generator import MAPPING_LR_MULTIPLIER
from fastmcl.models.stylegan2.settings import WIDTH_KEYS, channels_by_side
from fastmcl.runs.checkpoint import Checkpoint, misfit
from fastmcl.runs.nvidia.unpickle import PickledModule, Refused, read_modules
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for

SHAPE_KEYS = (
    "data.size", "data.channels", "model.width", "model.depth", "model.latent", "model.conditional",
    "stylegan2.wide_up_to", "stylegan2.discriminator", "stylegan2.stddev_group", "stylegan2.conv_clamp",
    "stylegan2.discriminator_clamp", *WIDTH_KEYS,
)  # fmt: skip
"""The settings that a snapshot decides."""
MOST_LAYERS = 1000
TENSORFLOW_STDDEV_GROUP = 4
"""The default there, for which NVIDIA's converter writes None."""

Weights = dict[str, Tensor]


def is_nvidia_snapshot(path: Path) -> bool:
    return path.suffix.lower() == ".pkl" and path.is_file()


def _under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{key}": tensor for key, tensor in weights.items()}


class _Network:
    """Hands out one network's tensors, so that any that are left over show a layer that ours do not have."""

    def __init__(self, name: str, root: PickledModule) -> None:
        self.name, self.layers = name, {"": root}
        paths = [""]
        for path in paths:
            for key, child in self.layers[path].children.items():
                paths.append(f"{path}.{key}".lstrip("."))
                self.layers[paths[-1]] = child
            if len(paths) > MOST_LAYERS:
                raise Refused(f"has over {MOST_LAYERS} layers in {name}")
        self._unused = {f"{path}.{key}": t for path, layer in self.layers.items() for key, t in layer.tensors.items()}

    def attribute(self, path: str, name: str) -> Any:
        if path not in self.layers or name not in self.layers[path].attributes:
            raise self._lacks(f"{path}.{name}".lstrip("."))
        return self.layers[path].attributes[name]

    def choice(self, path: str, name: str, *supported: str) -> str:
        if (value := self.attribute(path, name)) not in supported:
            raise Refused(f"has the {name} {value!r} in {self.name}.{path}; fastmcl builds {' or '.join(supported)}")
        return value

    def _lacks(self, key: str) -> Refused:
        return Refused(f"is not NVIDIA's StyleGAN2: {self.name} has no {key}")

    def take(self, key: str) -> Tensor:
        if key not in self._unused:
            raise self._lacks(key)
        return self._unused.pop(key).float()

    def convolution(self, path: str) -> Weights:
        self.choice(path, "activation", "lrelu")
        return {"weight": self.take(f"{path}.weight"), "bias": self.take(f"{path}.bias")}

    def linear(self, path: str, activation: str) -> tuple[Tensor, Tensor]:
        """The weight and the bias as they act, with the layer's gains applied."""
        self.choice(path, "activation", activation)
        weight, bias = (self.take(f"{path}.{key}") * self.attribute(path, f"{key}_gain") for key in ("weight", "bias"))
        return weight, bias

    def equalised(self, path: str, activation: str, lr_multiplier: float = 1.0) -> Weights:
        weight, bias = self.linear(path, activation)
        return {"weight": weight * (math.sqrt(weight.shape[1]) / lr_multiplier), "bias": bias / lr_multiplier}

    def class_codes(self) -> Tensor:
        """What the mapping network's embedding makes of each one-hot class."""
        weight, bias = self.linear("mapping.embed", "linear")
        return rms_norm(weight.T + bias, [len(bias)], eps=1e-8)

    def check_nothing_is_left(self) -> None:
        taps = torch.tensor(TAPS) / sum(TAPS)
        for key, tensor in self._unused.items():
            if key.endswith(".resample_filter"):
                if tensor.shape != (len(TAPS), len(TAPS)) or not tensor.float().allclose(taps.outer(taps)):
                    raise Refused(f"has a filter other than [1, 3, 3, 1] in {self.name}.{key}")
            elif key != "mapping.w_avg":  # The generator measures its own, for each class.
                raise Refused(f"is not NVIDIA's StyleGAN2: {self.name} has an extra {key.lstrip('.')}")

    def clamp(self) -> float:
        """The limit of its convolutions, or 0 for none. A block's skip never has one."""
        layers = (layer for path, layer in self.layers.items() if not path.endswith(".skip"))
        clamps = {float(layer.attributes["conv_clamp"] or 0) for layer in layers if "conv_clamp" in layer.attributes}
        if len(clamps) > 1:
            raise Refused(f"has several values of conv_clamp in {self.name}, and fastmcl builds a network with one")
        return max(clamps, default=0.0)

    @property
    def resolutions(self) -> list[int]:
        return [2**power for power in range(2, int(self.attribute("", "img_resolution")).bit_length())]


def _synthesis_layer(network: _Network, path: str) -> Weights:
    convolution = network.convolution(path)
    return _under("conv.affine", network.equalised(f"{path}.affine", "linear")) | {
        "conv.weight": convolution["weight"],
        "bias": convolution["bias"],
        "noise_strength": network.take(f"{path}.noise_strength"),
        "fixed_noise": network.take(f"{path}.noise_const"),
    }


def _generator(network: _Network) -> Weights:
    if any(layer.kind == "SynthesisInput" for layer in network.layers.values()):
        raise Refused("holds StyleGAN3, and fastmcl builds only StyleGAN2")
    weights = {"constant": network.take("synthesis.b4.const")[None]}
    if network.attribute("", "c_dim"):
        weights["class_codes"] = network.class_codes()
    for index in range(network.attribute("mapping", "num_layers")):
        weights |= _under(f"mapping.{index}", network.equalised(f"mapping.fc{index}", "lrelu", MAPPING_LR_MULTIPLIER))
    for index, side in enumerate(network.resolutions):
        block, stage = f"synthesis.b{side}", f"stages.{index}"
        network.choice(block, "architecture", "skip")
        for position, name in enumerate(("conv0", "conv1") if index else ("conv1",)):
            weights |= _under(f"{stage}.layers.{position}", _synthesis_layer(network, f"{block}.{name}"))
        weights |= _under(f"{stage}.to_image.affine", network.equalised(f"{block}.torgb.affine", "linear"))
        weights[f"{stage}.to_image.weight"] = network.take(f"{block}.torgb.weight")
        weights[f"{stage}.bias"] = network.take(f"{block}.torgb.bias")
    network.check_nothing_is_left()
    return weights


def _projection(network: _Network) -> Tensor:
    """The logit is linear in the features for each class. Under a head of ones, gains and shifts give the same."""
    codes = network.class_codes()
    for index in range(network.attribute("mapping", "num_layers")):
        codes = activate(linear(codes, *network.linear(f"mapping.fc{index}", "lrelu")))
    weight, bias = network.linear("b4.out", "linear")
    codes, root = codes / math.sqrt(codes.shape[1]), math.sqrt(weight.shape[1])
    gains = codes @ weight * root - 1
    return torch.cat([gains, (codes @ bias / root)[:, None].expand_as(gains)], 1)


def _discriminator_and_head(network: _Network) -> tuple[Weights, Weights]:
    sides, is_residual = network.resolutions, network.choice("b4", "architecture", "resnet", "orig") == "resnet"
    body = _under("from_image", network.convolution(f"b{sides[-1]}.fromrgb"))
    for index, side in enumerate(sides[:0:-1]):
        body |= _under(f"blocks.{index}.conv", network.convolution(f"b{side}.conv0"))
        body |= _under(f"blocks.{index}.down.1", network.convolution(f"b{side}.conv1"))
        if is_residual:
            body[f"blocks.{index}.skip.1.weight"] = network.take(f"b{side}.skip.weight")
    body |= _under("conv", network.convolution("b4.conv")) | _under("dense", network.equalised("b4.fc", "lrelu"))
    # NVIDIA flattens the last feature map channels first, and fastmcl channels last.
    body["dense.weight"] = body["dense.weight"].unflatten(1, (-1, 16)).transpose(1, 2).flatten(1)
    if network.attribute("", "c_dim"):
        body["projection"] = _projection(network)
        head = {"weight": torch.ones_like(body["dense.bias"])[None], "bias": torch.zeros(1)}
    else:
        head = network.equalised("b4.out", "linear")
    network.check_nothing_is_left()
    return body, {"parametrizations.weight.original": head["weight"], "bias": head["bias"], "log_share": torch.zeros(1)}


def _outputs(weights: Weights, pattern: str) -> list[int]:
    """The widths of the layers whose keys match, in the order in which they run."""
    return [len(tensor) for key, tensor in weights.items() if re.fullmatch(pattern, key)]


def _generator_settings(network: _Network, weights: Weights) -> dict[str, Any]:
    size, latent = network.resolutions[-1], network.attribute("", "z_dim")
    widths = [weights["constant"].shape[1], *_outputs(weights, r"stages\.\d+\.layers\.\d\.conv\.weight")]
    settings = {
        "data.size": size,
        "data.channels": len(weights["stages.0.bias"]),
        "model.width": widths[0],
        "model.depth": network.attribute("mapping", "num_layers"),
        "model.latent": latent,
        "model.conditional": "class_codes" in weights,
        "stylegan2.wide_up_to": max(1, widths[-1] * size // widths[0]),
        "stylegan2.conv_clamp": network.clamp(),
    }
    if widths != _halving(settings):
        settings["stylegan2.generator_widths"] = widths
    if (mapping := _outputs(weights, r"mapping\.\d+\.weight")) != [latent] * len(mapping):
        settings["stylegan2.mapping_widths"] = mapping
    if "class_codes" in weights and weights["class_codes"].shape[1] != latent:
        settings["stylegan2.class_code_size"] = weights["class_codes"].shape[1]
    return settings


def _discriminator_settings(network: _Network, body: Weights, generator: dict[str, Any]) -> dict[str, Any]:
    settings = {
        "stylegan2.discriminator": network.attribute("b4", "architecture"),
        "stylegan2.stddev_group": network.attribute("b4.mbstd", "group_size") or TENSORFLOW_STDDEV_GROUP,
    }
    if network.clamp() != generator["stylegan2.conv_clamp"]:
        settings["stylegan2.discriminator_clamp"] = network.clamp()
    if (widths := _outputs(body, r".*\.bias")[::-1]) != [generator["model.width"], *_halving(generator)]:
        settings["stylegan2.discriminator_widths"] = widths
    return settings


def _halving(settings: dict[str, Any]) -> list[int]:
    """The layers' widths when the settings list none."""
    by_side = channels_by_side(settings["data.size"], settings["model.width"], settings["stylegan2.wide_up_to"])
    return [width for width in by_side.values() for _ in range(2)]


def _check_shapes(checkpoint: Checkpoint) -> None:
    with torch.device("meta"):
        networks = build_networks(task_for(checkpoint.config), checkpoint.shapes)
    for name, network in [*networks.items(), ("averaged generator", networks["generator"])]:
        found = checkpoint.weights(f"network.{name}." if name in networks else "average.generator.")
        if found and (difference := misfit(found, network.state_dict())):
            raise Refused(f"has a shape that fastmcl does not build: the {name}'s {difference}")


def _converted(modules: dict[str, PickledModule]) -> Checkpoint:
    networks = {name: _Network(name, modules[name]) for name in ("G_ema", "G", "D") if name in modules}
    generators = {name: _generator(network) for name, network in networks.items() if name != "D"}
    if not generators:
        raise Refused("holds neither G_ema nor G, so it is not an NVIDIA snapshot")
    best = next(iter(generators))
    settings = {"model.kind": "stylegan2", "model.heads": 1} | _generator_settings(networks[best], generators[best])
    tensors = _under("average.generator", generators[best])
    if "D" in networks:
        body, head = _discriminator_and_head(networks["D"])
        tensors |= _under("network.generator", generators.get("G", generators[best]))
        tensors |= _under("network.discriminator", body) | _under("network.head", head)
        settings |= _discriminator_settings(networks["D"], body, settings)
    config, classes = build_config(settings), len(generators[best].get("class_codes", ()))
    shapes = Shapes(config.data.image_shape, tuple(map(str, range(classes))))
    checkpoint = Checkpoint(0, config, shapes, "", {}, {key: tensor.contiguous() for key, tensor in tensors.items()})
    _check_shapes(checkpoint)
    if key := checkpoint.non_finite():
        raise Refused(f"holds a NaN or an infinity, in {key}")
    return checkpoint


def load_nvidia_snapshot(path: Path) -> Checkpoint:
    """G_ema becomes the averaged generator, and G the one that goes on training against D."""
    modules = read_modules(path)
    try:
        return _converted(modules)
    except Refused as refusal:
        raise UserError(f"{path} {refusal}") from None
    except (UserError, TypeError, ValueError, IndexError, KeyError, ArithmeticError, RuntimeError) as error:
        raise UserError(f"{path} is not a StyleGAN2 that fastmcl can build: {error}") from error
