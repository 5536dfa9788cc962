from pathlib import Path

import pytest
import timm
import torch
from torch.nn.functional import interpolate

from fastmcl.errors import UserError
from fastmcl.models.backbone import Backbone
from helpers.backbones import save_backbone, tiny_backbone


def test_images_reach_it_with_its_own_normalisation_and_in_whole_patches(tmp_path):
    mean, std = torch.tensor([0.1, 0.2, 0.3])[:, None, None], torch.tensor([0.5, 0.25, 2.0])[:, None, None]
    folder = save_backbone(tmp_path / "own", mean=mean.flatten().tolist(), std=std.flatten().tolist())
    backbone, images, given = Backbone(str(folder), (40, 64)), torch.rand(2, 3, 40, 64) * 2 - 1, []
    backbone.network.patch_embed.register_forward_pre_hook(lambda layer, inputs: given.extend(inputs))
    assert [list(x.shape) for x in backbone(images)] == [[2, 16, 5, 8]]
    resized = interpolate(images, (80, 128), mode="bilinear", antialias=True)
    torch.testing.assert_close(given[0], ((resized + 1) / 2 - mean) / std, atol=1e-5, rtol=1e-5)


def test_a_convolutional_network_gives_its_middle_stages(tmp_path):
    folder = save_backbone(tmp_path / "own", "test_resnet", mean=[0.5] * 3, std=[0.5] * 3)
    images = torch.rand(2, 3, 64, 64) * 2 - 1
    plain = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    expected = plain.forward_intermediates(images, indices=[1, 2, 3], intermediates_only=True)
    for found, x in zip(Backbone(f"{folder / 'model.safetensors'}@64", (64, 64))(images), expected, strict=True):
        torch.testing.assert_close(found, x, atol=1e-5, rtol=1e-4)


def test_grey_is_seen_as_colour_and_what_is_transparent_is_not_seen():
    backbone, grey = Backbone(f"{tiny_backbone()}@32", (16, 16)), torch.rand(2, 1, 16, 16)
    colour, alpha = grey.expand(-1, 3, -1, -1), torch.ones_like(grey)
    torch.testing.assert_close(backbone(grey), backbone(colour))
    torch.testing.assert_close(backbone(torch.cat([colour, alpha], 1)), backbone(colour))
    torch.testing.assert_close(backbone(torch.cat([colour, -alpha], 1)), backbone(0 * colour))


def test_a_failed_download_says_which_files_to_put_where(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(UserError, match=r"no route.*model\.safetensors and config\.json from \S+/timm/a\.b .*FOLDER"):
        Backbone("a.b", (16, 16))


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "must be a .safetensors file"), ("x.safetensors", "beside it")]
)
def test_a_wrong_local_file_is_explained(name, message):
    Path("x.safetensors").write_bytes(b"not weights")
    with pytest.raises(UserError, match=message):
        Backbone(str(Path(name).absolute()), (16, 16))


@pytest.mark.parametrize("size", [(16, 16), (40, 64)])
def test_placing_it_changes_neither_its_maps_nor_their_gradient(size):
    backbone, images, results = Backbone(str(tiny_backbone()), size), torch.rand(2, 3, *size, requires_grad=True), []
    for _ in range(2):
        (features,) = backbone(images)
        results.append([features, *torch.autograd.grad(features.cos().sum(), images)])
        backbone.placed(torch.device("cpu"), torch.float32)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(layer, torch.nn.Conv2d) for layer in backbone.modules())
