import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from torch_fidelity.metric_kid import kernel_mmd
from torch_fidelity.metric_prc import calculate_precision_recall_full

from fastmcl.evaluation.pixels import on_background, pixel_rows
from fastmcl.metrics import kernel, neighbours
from fastmcl.metrics.kernel import kernel_distance
from fastmcl.metrics.neighbours import Nearest, knn_precision_and_recall
from fastmcl.metrics.stacked import channel_images, channel_labels, mode_counts, modes_and_kl


def normal(count, seed, dimensions=6):
    return np.random.default_rng(seed).standard_normal((count, dimensions))


def test_kid_is_torch_fidelitys_within_a_block():
    generated, real = 0.7 * normal(300, 0) + 0.3, normal(300, 1)
    assert kernel_distance(generated, real) == pytest.approx(kernel_mmd(generated, real), rel=1e-9)


def test_kid_in_blocks_is_unbiased_for_sets_of_unequal_size(monkeypatch):
    exact = kernel_mmd(normal(1000, 0, 2) + 1, normal(1000, 1, 2))
    monkeypatch.setattr(kernel, "BLOCK", 100)
    assert kernel_distance(normal(1000, 0, 2) + 1, normal(1000, 1, 2)) == pytest.approx(exact, rel=0.03)
    alike = [kernel_distance(normal(250, seed), normal(20, 1000 + seed)) for seed in range(200)]
    assert abs(np.mean(alike)) < 3 * np.std(alike) / np.sqrt(200)


def test_knn_precision_and_recall_are_torch_fidelitys(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", 64)
    generated, real = 0.6 * normal(200, 0) + 0.5, normal(150, 1)
    expected = calculate_precision_recall_full(torch.tensor(generated), torch.tensor(real))
    assert knn_precision_and_recall(generated, real) == pytest.approx(expected) and expected[0] > expected[1] + 0.2
    assert knn_precision_and_recall(generated + 1e7, real + 1e7) == pytest.approx(expected)


def test_a_collapsed_generator_is_precise_and_recalls_only_what_it_copies():
    real = normal(50, 0, 300).astype(np.float32)
    assert knn_precision_and_recall(real[:5].repeat(20, axis=0), real) == (1, 0.1)


def test_the_nearest_rows_do_not_depend_on_the_blocks():
    squared, nearest = cdist(normal(30, 0), normal(101, 1), "sqeuclidean"), Nearest(30, 5)
    for block in np.split(squared, [2, 50, 100], axis=1):
        nearest.add(block)
    assert (nearest.rows == squared.argsort()[:, :5]).all()
    np.testing.assert_allclose(nearest.squared, np.sort(squared)[:, :5])


def test_stacked_modes_have_red_as_their_first_digit():
    stacked = np.array([[3, 0, 7], [3, 0, 7], [0, 0, 1], [9, 9, 9]], np.uint8).reshape(4, 1, 1, 3)
    labels = channel_images(stacked).ravel()
    assert (channel_labels(np.array([307, 307, 1, 999]), 10) == labels).all()
    counts = mode_counts(labels, 10)
    assert counts[[307, 1, 999]].tolist() == [2, 1, 1]
    assert modes_and_kl(counts) == (3, pytest.approx(0.5 * np.log(500) + 0.5 * np.log(250)))


def test_transparency_is_laid_on_white_and_pixel_rows_keep_the_proportions():
    images = np.random.default_rng(0).integers(0, 256, (1, 40, 80, 4), np.uint8)
    expected = Image.alpha_composite(Image.new("RGBA", (80, 40), "white"), Image.fromarray(images[0]))
    assert np.abs(on_background(images)[0] - np.asarray(expected, int)[..., :3]).max() <= 1
    assert pixel_rows(images).shape == (1, 16 * 32 * 4) and pixel_rows(images[:, :, :20]).shape == (1, 32 * 16 * 4)
