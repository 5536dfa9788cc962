"""Seeds are drawn many at a time, and each still names one image."""

import numpy as np
import pytest
import torch
from torch import nn

from fastmcl import open_run
from fastmcl.data.normalise import to_stored
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.latents import Latent, draw, repeatably
from fastmcl.inference.seeds import noise_of_seeds
from helpers.untrained import untrained


@pytest.mark.parametrize("preset", ["mnist-conditional", "photos", "ring"])
def test_seeds_share_batches_and_no_sample_depends_on_its_row(preset):
    run = open_run(untrained(preset), "cpu")
    seeds = np.random.default_rng(0).permutation(70)
    in_order, calls = run.sample(seeds=range(70)), []
    run._trained().generator.register_forward_hook(lambda *_: calls.append(1))
    assert np.array_equal(run.sample(seeds=seeds), in_order[seeds])
    assert len(calls) <= 3


@pytest.mark.parametrize("preset", ["mnist-conditional", "photos"])
def test_a_batch_in_pieces_gives_the_whole_batchs_samples(preset):
    trained = TrainedRun.open(untrained(preset))
    pick = trained.condition.draw(trained, 0)
    trained.batch, trained.piece = 16, 4
    (pieces,) = trained.generate(10, 0, pick)
    trained.piece = 16
    assert np.abs(pieces.astype(int) - next(trained.generate(10, 0, pick))).max() <= 1


class Mixing(nn.Module):
    def __init__(self, generator, mix):
        super().__init__()
        self.generator, self.mix = generator, mix

    def forward(self, noise):
        return self.mix(self.generator(noise))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: nn.functional.batch_norm(x, None, None, training=True) / 3,
        lambda x: x + 0.1 * torch.randn_like(x),
        lambda x: x / x.abs().max(),
        lambda x: x / len(x),
    ],
    ids=["batch statistics", "random numbers", "batch maximum", "batch size"],
)
def test_a_generator_that_depends_on_its_batch_draws_each_seed_alone(mix):
    trained = TrainedRun.open(untrained("mnist"))
    trained.generator, trained.is_built_in = Mixing(trained.generator, mix), False
    noise = noise_of_seeds([3, 4, 5], trained.noise_size)
    for row, image in zip(noise, np.concatenate([*draw(trained, map(Latent, noise))]), strict=True):
        with repeatably(trained):
            assert np.array_equal(image, to_stored(trained.generator(torch.tensor(row[None])))[0])


def test_one_images_styles_are_one_image_and_as_many_rows_of_noise_are_several():
    run = open_run(untrained("photos"), "cpu")
    styles = run.generator.styles(torch.randn(2, 8)).numpy()
    image = run.sample(latents=styles[:1])
    np.save("w.npy", styles[0])
    for given in (styles[0], styles[0].tolist(), torch.tensor(styles[0]), {"w": styles[0]}, "w.npy", [styles[0]]):
        assert np.array_equal(run.sample(latents=given), image)

    mixed = np.concatenate([styles[0, :5], styles[1, 5:]])
    with pytest.warns(UserWarning, match="taken as one image's styles"):
        assert np.array_equal(run.sample(latents=mixed), run.sample(latents=mixed[None]))
    assert len(run.sample(latents={"z": mixed})) == len(mixed)
    images = run.sample(seeds=range(len(mixed)), save_latents="z.npy")
    assert np.load("z.npy").shape == mixed.shape and np.array_equal(run.sample(latents="z.npy"), images)
