import numpy as np
import pytest
import torch

from fastmcl.data.batches import ArrayBatches, Order
from fastmcl.data.dataset import Mirrored
from fastmcl.errors import UserError

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
BOTH = np.concatenate([IMAGES, IMAGES[:, :, ::-1]])


@pytest.mark.parametrize("key", [1, -1, np.s_[2:5], np.s_[::-2], [5, 0, 5], np.s_[2:, :4, 0], np.arange(6) > 1])
def test_the_view_is_indexed_as_the_doubled_array_is(key):
    assert np.array_equal(Mirrored(IMAGES)[key], BOTH[key])


@pytest.mark.parametrize("resident", [False, True])
def test_batches_hold_mirror_images_and_the_device_only_the_originals(resident):
    order, cpu = Order(6, 4, seed=0), torch.device("cpu")
    batches = ArrayBatches([Mirrored(IMAGES), np.arange(6)], order, cpu)
    assert batches.nbytes == ArrayBatches([BOTH, np.arange(6)], order, cpu).nbytes - IMAGES.nbytes
    if resident:
        batches.move_to_device()
    images, rows = batches.draw(torch.tensor(0))
    for step in range(3):
        batches.stage(step)
        assert np.array_equal(rows, order.indices(step, 1)[0]) and np.array_equal(images, BOTH[rows])


def test_classes_captions_and_both_domains_are_mirrored(load, write, hashed_words):
    for row, name in enumerate(["a/0", "a/1", "b/2"]):
        write({f"{name}.png": IMAGES[row], f"{name}.txt": name})
    samples = load("set", {"model.conditional": True}, size=32, mirror=True)
    assert np.array_equal(samples.array, BOTH) and samples.conditions.tolist() == [0, 0, 1] * 2
    assert samples.digest() != samples.unmirrored.digest() == load("set", size=32).digest()
    captioned = load("set", {"model.kind": "stackgan"}, size=32, mirror=True)
    assert np.array_equal(captioned.array, BOTH) and captioned.columns["captions"][:, 0].tolist() == [0, 1, 2] * 2
    np.save("target.npy", 255 - IMAGES)
    translation = load("set", {"model.kind": "drit"}, size=32, mirror=True, target="target.npy")
    assert np.array_equal(translation.conditions, BOTH) and np.array_equal(translation.array, 255 - BOTH)


def test_points_have_no_mirror_image(load):
    np.save("a.npy", np.eye(2))
    with pytest.raises(UserError, match=r"data\.mirror flips images"):
        load("a.npy", {"model.kind": "mlp"}, mirror=True)
