import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastmcl import open_run
from fastmcl.data.normalise import to_stored
from helpers.untrained import untrained


@pytest.mark.parametrize("options", [{}, {"truncation": 0.7, "classes": "west"}], ids=str)
def test_each_cell_has_its_rows_styles_and_its_columns_in_the_chosen_layers(options):
    run = open_run(untrained("photos", {"model.conditional": bool(options)}))
    table = run.mix("1,2", [3, 4, 5], **options)
    assert np.array_equal(table[1:, 0], run.sample(seeds="1,2", **options))
    assert np.array_equal(table[0, 1:], run.sample(seeds="3-5", **options))
    assert np.array_equal(run.mix(1, "3-5", layers="0-7", **options)[1, 1:], table[0, 1:])

    generator = run.generator
    generator.truncate(options.get("truncation", 1.0))
    noise = torch.tensor(np.stack([np.random.RandomState(seed).randn(8) for seed in (2, 4)])).float()
    row, column = generator.styles(noise, *[torch.tensor([2, 2])] * bool(options))
    expected = to_stored(generator.synthesise(torch.cat([column[:4], row[4:]])[None], fresh_noise=False))[0]
    assert (
        np.abs(table[2, 2] - expected.numpy().astype(int)).max()
        <= 1
        < np.abs(table[2, 2] - table[2, 0].astype(int)).mean()
    )


def test_the_command_writes_a_grid_and_names_a_mistake(fastmcl):
    fastmcl("mix", untrained("photos"), "--rows", "1,2", "--columns", "3-5", "--out", "mix.png")
    assert Image.open("mix.png").width == 4 * 33 - 1
    for mistake, said in (
        (["--layers", "8"], "--layers must be from 0 to 7"),
        (["--rows", "x"], "--rows takes"),
        (["--rows", "0-999", "--columns", "0-999"], "at most 100,000"),
    ):
        assert said in fastmcl("mix", "run.safetensors", *mistake, "--out", "other.png", status=2).err
    assert "needs a StyleGAN2 run" in fastmcl("mix", untrained("mnist"), "--out", "other.png", status=2).err


def test_the_pages_snippet_runs():
    page = (Path(__file__).parents[2] / "docs/stylegan2.md").read_text(encoding="utf-8")
    untrained("photos", name="runs/photos")
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], found := {})
    assert found["images"].shape == (2, 3, 32, 32)
