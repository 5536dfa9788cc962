"""Small random networks in the layout of NVIDIA's snapshots, with their function stated apart from fastmcl's layers."""

import pickle
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import conv2d, conv_transpose2d, leaky_relu, one_hot

FILTER = torch.tensor([1.0, 3, 3, 1]).outer(torch.tensor([1.0, 3, 3, 1])) / 64
LATENT = 6
SOURCE = "open('the source was run', 'w')"


def _reconstruct_persistent_obj(meta):
    raise AssertionError("only its name is for the file")


class EasyDict(dict):
    pass


_reconstruct_persistent_obj.__module__, EasyDict.__module__ = "torch_utils.persistence", "dnnlib.util"


class Layer(SimpleNamespace):
    def __reduce__(self):
        state = {"_parameters": OrderedDict(), "_buffers": OrderedDict(), "_modules": OrderedDict(), "_unsaved": set()}
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                state["_modules"][name] = value
            elif name in ("weight", "const", "noise_strength"):
                state["_parameters"][name] = torch.nn.Parameter(value)
            elif isinstance(value, torch.Tensor):
                state["_buffers"][name] = value
            else:
                state[name] = value
        meta = {"version": 6, "module_src": SOURCE, "class_name": vars(self).get("kind", "Layer"), "state": state}
        return _reconstruct_persistent_obj, (meta,)


def write(path, entries, protocol=4):
    modules = {
        "torch_utils": SimpleNamespace(),
        "torch_utils.persistence": SimpleNamespace(_reconstruct_persistent_obj=_reconstruct_persistent_obj),
        "dnnlib": SimpleNamespace(),
        "dnnlib.util": SimpleNamespace(EasyDict=EasyDict),
    }
    with mock.patch.dict(sys.modules, modules), Path(path).open("wb") as file:
        pickle.dump(entries, file, protocol)


def dense(inputs, outputs, activation="linear", rate=1):
    weight, bias = torch.randn(outputs, inputs) / rate, torch.randn(outputs) / rate
    return Layer(weight=weight, bias=bias, activation=activation, weight_gain=rate / np.sqrt(inputs), bias_gain=rate)


def conv(inputs, outputs, kernel, **more):
    weight = torch.randn(outputs, inputs, kernel, kernel).to(memory_format=torch.channels_last)
    usual = {"weight": weight, "bias": torch.randn(outputs), "activation": "lrelu", "resample_filter": FILTER}
    return Layer(**usual | more)


def mapping(noise, classes, code, widths, rate):
    sizes = [noise + (code if classes else 0), *widths]
    layers = {f"fc{index}": dense(sizes[index], width, "lrelu", rate) for index, width in enumerate(widths)}
    return Layer(num_layers=len(widths), **layers, **{"embed": dense(classes, code)} if classes else {})


def generator(widths, mapping_widths, code, classes, clamp):
    def styled(inputs, outputs, side):
        noise = {"noise_const": torch.randn(side, side), "noise_strength": torch.randn(())}
        return conv(inputs, outputs, 3, affine=dense(mapping_widths[-1], inputs), conv_clamp=clamp, **noise)

    blocks = {}
    for side, (middle, width) in widths.items():
        first = (
            {"conv0": styled(widths[side // 2][1], middle, side)} if blocks else {"const": torch.randn(middle, 4, 4)}
        )
        to_rgb = Layer(weight=torch.randn(3, width, 1, 1), bias=torch.randn(3), conv_clamp=clamp)
        to_rgb.affine = dense(mapping_widths[-1], width)
        blocks[f"b{side}"] = Layer(architecture="skip", conv1=styled(middle, width, side), torgb=to_rgb, **first)
    network = Layer(z_dim=LATENT, c_dim=classes, img_resolution=max(widths), synthesis=Layer(**blocks))
    network.mapping = mapping(LATENT, classes, code, mapping_widths, 0.01)
    network.mapping.w_avg = torch.zeros(mapping_widths[-1])
    return network


def discriminator(widths, features, classes, architecture, group, clamp):
    blocks, clamped = {}, partial(conv, conv_clamp=clamp)
    for side in [*widths][1:]:
        (middle, inputs), outputs = widths[side], widths[side // 2][1]
        block = blocks[f"b{side}"] = Layer(conv0=clamped(inputs, middle, 3), conv1=clamped(middle, outputs, 3))
        if architecture == "resnet":
            block.skip = conv(inputs, outputs, 1, bias=None, activation="linear", conv_clamp=None)
    block.fromrgb, (outputs, inputs) = clamped(3, inputs, 1), widths[4]
    last = {"conv": clamped(inputs + 1, outputs, 3), "fc": dense(16 * outputs, features, "lrelu")}
    blocks["b4"] = Layer(architecture=architecture, mbstd=Layer(group_size=group), **last)
    blocks["b4"].out = dense(features, 5 if classes else 1)
    if classes:
        blocks["mapping"] = mapping(0, classes, 5, [5, 5], 0.1)
    return Layer(c_dim=classes, img_resolution=max(widths), **blocks)


def snapshot(classes=0, architecture="resnet", group=4, clamps=(256, 256), irregular=False):
    """An irregular one has widths that follow no rule."""
    halving = {4: (8, 8), 8: (8, 8), 16: (4, 4), 32: (2, 2)}
    of_generator, of_discriminator = (halving, [LATENT] * 3, LATENT), (halving, 8)
    if irregular:
        of_generator = {4: (7, 9), 8: (5, 6), 16: (8, 3), 32: (4, 5)}, [9, 4, 7], 3
        of_discriminator = {4: (6, 11), 8: (7, 4), 16: (3, 9), 32: (5, 2)}, 10
    return {
        "training_set_kwargs": {"resolution": 32, "more": EasyDict(max_size=np.int64(70_000))},
        "G": generator(*of_generator, classes, clamps[0]),
        "D": discriminator(*of_discriminator, classes, architecture, group, clamps[1]),
        "G_ema": generator(*of_generator, classes, clamps[0]),
        "augment_pipe": Layer(p=torch.zeros(()), Hz_fbank=torch.randn(4, 43)),
    }


def _clamped(layer, x):
    return x if layer.conv_clamp is None else x.clamp(-layer.conv_clamp, layer.conv_clamp)


def _activated(x):
    return leaky_relu(x, 0.2) * 2**0.5


def _dense(layer, x):
    y = x @ layer.weight.T * float(layer.weight_gain) + layer.bias * layer.bias_gain
    return _activated(y) if layer.activation == "lrelu" else y


def _mapped(network, noise, classes):
    parts = [] if noise is None else [noise]
    if network.c_dim:
        parts.append(_dense(network.mapping.embed, one_hot(classes, network.c_dim).float()))
    x = torch.cat([part / part.square().mean(1, keepdim=True).sqrt() for part in parts], 1)
    for index in range(network.mapping.num_layers):
        x = _dense(getattr(network.mapping, f"fc{index}"), x)
    return x


def _blurred(x, padding):
    return conv2d(x, FILTER.expand(x.shape[-3], 1, 4, 4), padding=padding, groups=x.shape[-3])


def _styled(layer, x, style, up=False):
    weight = layer.weight * _dense(layer.affine, style)[:, None, None]
    weight = weight / weight.square().sum((1, 2, 3), keepdim=True).sqrt()
    x = 4 * _blurred(conv_transpose2d(x, weight.transpose(0, 1), stride=2), 1) if up else conv2d(x, weight, padding=1)
    return _clamped(layer, _activated(x + layer.noise_const * layer.noise_strength + layer.bias[:, None, None]))


def _image(network, style):
    x, image = network.synthesis.b4.const, 0
    for name, block in vars(network.synthesis).items():
        if name != "b4":
            x = _styled(block.conv0, x, style, up=True)
            image = conv_transpose2d(image, 4 * FILTER.expand(3, 1, 4, 4), stride=2, padding=1, groups=3)
        x = _styled(block.conv1, x, style)
        weight = block.torgb.weight * _dense(block.torgb.affine, style)[:, None, None] / len(x) ** 0.5
        image = image + _clamped(block.torgb, conv2d(x, weight, block.torgb.bias))
    return image


def images(network, noise, classes=None):
    return torch.stack([_image(network, style) for style in _mapped(network, noise, classes)])


def _conv(layer, x, down=False):
    weight, reach = layer.weight / layer.weight[0].numel() ** 0.5, layer.weight.shape[2] // 2
    x = conv2d(_blurred(x, reach + 1), weight, layer.bias, 2) if down else conv2d(x, weight, layer.bias, 1, reach)
    return _clamped(layer, _activated(x) if layer.activation == "lrelu" else x)


def logits(network, x, classes=None):
    x = _conv(getattr(network, f"b{x.shape[2]}").fromrgb, x)
    while x.shape[2] > 4:
        block = getattr(network, f"b{x.shape[2]}")
        y = _conv(block.conv1, _conv(block.conv0, x), down=True)
        x = (y + _conv(block.skip, x, down=True)) / 2**0.5 if hasattr(block, "skip") else y
    groups = len(x) // (network.b4.mbstd.group_size or 4)
    spread = torch.stack([x[index % groups :: groups].std(0, correction=0).mean() for index in range(len(x))])
    x = _conv(network.b4.conv, torch.cat([x, spread.view(-1, 1, 1, 1).expand(-1, 1, 4, 4)], 1))
    x = _dense(network.b4.out, _dense(network.b4.fc, x.flatten(1)))
    return (x * _mapped(network, None, classes)).sum(1, keepdim=True) / x.shape[1] ** 0.5 if network.c_dim else x
