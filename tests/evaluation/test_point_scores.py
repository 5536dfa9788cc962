import json
from pathlib import Path

import numpy as np
import pytest


def test_no_score_of_points_depends_on_a_columns_units(fastmcl):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    real, good = (rng.standard_normal((200, 3)) * [1, 1, 0] + 8 * labels[:, None] * [0, 1, 0] for _ in range(2))

    def scores(samples, units, data="real.npz"):
        rows = real * units + [0, 0, 7]
        np.savez("real.npz", points=rows, labels=labels)
        np.savez("saved.npz", mu=rows.mean(0), sigma=np.cov(rows.T))
        np.save("samples.npy", samples * units + [0, 0, 7])
        fastmcl("eval", "--samples", "samples.npy", "--data", data, "--json", "scores.json")
        return {name: value for name, value in json.loads(Path("scores.json").read_bytes()).items() if name != "method"}

    uneven, ruined = np.array([2**20, 2**-10, 1]), good * [1, 0, 1] - [0, 9, 0]
    fine, bad = scores(good, uneven), scores(ruined, uneven)
    assert fine == pytest.approx(scores(good, 1)) and fine["distance"] < 0.1
    assert min(fine["precision"], fine["on_mode"]) > 0.9 > 0.1 > max(bad["precision"], bad["on_mode"])
    assert scores(ruined, uneven, "saved.npz")["distance"] == pytest.approx(bad["distance"], rel=1e-4)
