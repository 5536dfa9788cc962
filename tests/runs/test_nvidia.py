import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from fastmcl import load_generator
from fastmcl.errors import UserError
from fastmcl.models.stylegan2.settings import StyleGan2Settings
from fastmcl.runs.folder import open_checkpoint
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for
from helpers import nvidia
from helpers.nvidia import Layer

FILE = Path("network.pkl")


def opened(entries, protocol=4):
    nvidia.write(FILE, entries, protocol)
    return open_checkpoint(FILE, pytest.fail)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"classes": 3, "group": 8, "clamps": (100, 100)},
        {"architecture": "orig", "group": None, "clamps": (None, None)},
        {"clamps": (2, 1)},
        {"classes": 3, "irregular": True, "clamps": (None, 2)},
    ],
    ids=["plain", "classes", "cifar", "low clamps", "irregular widths"],
)
def test_every_network_keeps_its_function(variant):
    entries = nvidia.snapshot(**variant)
    entries["G"].synthesis.b8.conv0.bias[0] = 1000  # Past the clamp.
    checkpoint, noise = opened(entries), torch.randn(16, nvidia.LATENT)
    classes = [torch.arange(16) % 3] if "classes" in variant else []
    networks = build_networks(task_for(checkpoint.config), checkpoint.shapes)
    for name, network in networks.items():
        network.eval().load_state_dict(checkpoint.weights(f"network.{name}."))

    for name, generator in (("G", networks["generator"]), ("G_ema", load_generator(FILE))):
        expected = nvidia.images(entries[name], noise, *classes)
        found, size = generator.synthesise(generator.styles(noise, *classes), False), expected.abs().max() / 10
        assert_close(found / size, expected / size)
    images = torch.randn(16, 3, 32, 32) * torch.rand(16, 1, 1, 1)
    found = networks["head"](networks["discriminator"](images, *classes))
    assert_close(found, nvidia.logits(entries["D"], images, *classes))
    assert list(Path().iterdir()) == [FILE]  # The source in it would have made another.


def test_only_irregular_widths_are_listed():
    plain, irregular = (opened(nvidia.snapshot(classes=2, irregular=flag)).config.stylegan2 for flag in (False, True))
    assert plain == StyleGan2Settings(wide_up_to=8)
    assert irregular.generator_widths == [7, 9, 5, 6, 8, 3, 4, 5]
    assert irregular.discriminator_widths == [10, 6, 11, 7, 4, 3, 9, 5, 2]
    assert (irregular.mapping_widths, irregular.class_code_size) == ([9, 4, 7], 3)


def test_styles_of_another_size_than_the_noise_are_truncated_projected_and_drawn(fastmcl):
    nvidia.write(FILE, nvidia.snapshot(irregular=True))
    fastmcl("sample", FILE, "--seeds", 1, "--truncation", 0.5, "--out", "target.png")
    fastmcl("project", FILE, "--input", "target.png", "--steps", 1, "--out", "found.npz")
    assert np.load("found.npz")["w"].shape[-1] == 7
    fastmcl("sample", FILE, "--latents", "found.npz", "--out", "again.npy")
    assert np.load("again.npy").shape == (1, 32, 32, 3)


def test_a_file_of_older_python_and_numpy():
    entries = nvidia.snapshot()
    expected = opened(entries).tensors
    nvidia.write(FILE, entries, protocol=3)
    content = FILE.read_bytes()
    assert b"numpy._core" in content
    FILE.write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    torch.testing.assert_close(open_checkpoint(FILE, pytest.fail).tensors, expected, rtol=0, atol=0)


def test_a_file_with_only_a_generator(fastmcl):
    entries, noise, classes = nvidia.snapshot(classes=3), torch.randn(3, nvidia.LATENT), torch.tensor([2, 0, 1])
    assert opened({"G_ema": entries["G_ema"]}).is_snapshot()
    fastmcl("sample", FILE, "--class", 2, "--count", 2, "--truncation", 0.7, "--out", "a.npy")
    assert np.load("a.npy").shape == (2, 32, 32, 3)
    assert_close(load_generator(FILE)(noise, classes), nvidia.images(entries["G_ema"], noise, classes).clamp(-1, 1))


@pytest.mark.slow
def test_export_with_classes_and_truncation(fastmcl):
    nvidia.write(FILE, nvidia.snapshot(classes=3))
    fastmcl("export", FILE, "--truncation", 0.5, "--out", "g.pt2")
    generator, inputs = load_generator(FILE), (torch.randn(3, nvidia.LATENT), torch.tensor([2, 0, 1]))
    generator.truncate(0.5)
    assert_close(torch.export.load("g.pt2").module()(*inputs), generator(*inputs))


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def storage_whose_header_is(entry):
    return Call(torch.storage._load_from_bytes, pickle.dumps(entry, 2))


@pytest.mark.parametrize("wrap", [lambda call: call, storage_whose_header_is], ids=["outside", "inside a storage"])
def test_a_name_off_the_list_is_refused_and_never_called(wrap):
    with pytest.raises(UserError, match=r"asks for '(posix|nt)\.mkdir'"):
        opened(nvidia.snapshot() | {"extra": wrap(Call(os.mkdir, "called"))})
    assert not Path("called").exists()


def test_a_few_bytes_cannot_ask_for_a_huge_tensor():
    with pytest.raises(UserError, match="larger than its storage"):
        opened({"G_ema": Layer(bias=torch.zeros(1).expand(2**40))})


def zipped():
    torch.save({"g_ema": {}}, content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: b"<html>Not found</html>", "not an NVIDIA snapshot"),
        (lambda content: zipped(), "not an NVIDIA snapshot"),
        (lambda content: pickle.dumps([1, 2]), "neither G_ema nor G"),
        (lambda content: b"\x80\x03cdnnlib.tflib.network\nNetwork\n)\x81.", "TensorFlow.*legacy.py"),
    ],
)
def test_other_files_are_refused(damage, message):
    nvidia.write(FILE, nvidia.snapshot())
    FILE.write_bytes(damage(FILE.read_bytes()))
    with pytest.raises(UserError, match=message):
        load_generator(FILE)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("G_ema.synthesis.input", Layer(kind="SynthesisInput", size=np.array([36, 36])), "StyleGAN3"),
        ("G_ema.synthesis.b8.architecture", "resnet", "architecture 'resnet' in G_ema.synthesis.b8"),
        ("D.b4.architecture", "skip", "architecture 'skip' in D.b4"),
        ("G.mapping.fc1.activation", "relu", "activation 'relu' in G.mapping.fc1"),
        ("D.b16.conv1.resample_filter", torch.ones(4, 4) / 16, "a filter other than"),
        ("G_ema.synthesis.b8.attention", Layer(bias=torch.zeros(2)), "an extra synthesis.b8.attention.bias"),
        ("G_ema.synthesis.b8.conv0.noise_const", None, "has no synthesis.b8.conv0.noise_const"),
        ("G_ema.synthesis.b4.const", torch.zeros(8, 5, 3), r"constant is \[1, 8, 5, 3\]"),
        ("G_ema.z_dim", "many", "model.latent must be"),
        ("D.b16.conv0.conv_clamp", 3, "several values of conv_clamp in D"),
        ("D.b4.out.bias", torch.tensor([torch.nan]), "NaN"),
    ],
)
def test_other_architectures_are_refused_by_name(path, value, message):
    entries, (name, *layers, attribute) = nvidia.snapshot(), path.split(".")
    layer = entries[name]
    for child in layers:
        layer = getattr(layer, child)
    setattr(layer, attribute, value)
    with pytest.raises(UserError, match=message):
        opened(entries)
