"""The scores against other people's implementations and published values."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import chi2_contingency
from sklearn.decomposition import PCA
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric

from fastmcl.data.builtin import RING_CENTRES, RING_SIGMA, ring_points
from fastmcl.metrics.class_score import ClassScore
from fastmcl.metrics.clusters import best_f_scores, ndb_and_jsd, prd_curve, prd_scores
from fastmcl.metrics.heads import dead_heads, purity
from fastmcl.metrics.modes import Modes, coverage
from fastmcl.metrics.moments import Moments, frechet_distance, principal_components


def moments(rows):
    found = Moments()
    for batch in np.array_split(rows, 7):
        found.add(batch)
    return found.mean, found.covariance


def correlated(seed, count, offset=0.0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, 48)) @ rng.normal(size=(48, 48)) + offset + seed).astype(np.float32)


@pytest.mark.parametrize(
    ("generated", "real", "expected"),
    [
        ([0.5, 0.5], [1, 0], (0.984829, 0.503863)),
        ([1] + [0] * 7, [1 / 8] * 8, (0.126703, 0.902564)),
        ([1 / 7] * 7 + [0], [1 / 8] * 8, (0.876672, 0.997773)),
    ],
)
def test_prd_gives_the_reference_implementations_values(generated, real, expected):
    assert best_f_scores(prd_curve(np.array(generated), np.array(real))) == pytest.approx(expected, abs=1e-6)


def test_dropped_modes_cost_recall_and_not_precision():
    real = ring_points(200)
    recall, precision = prd_scores(np.tile(real[np.arange(1600) % 8 < 2], (4, 1)), real, seed=0)
    assert recall == pytest.approx(0.25, abs=0.02) and precision > 0.93


@pytest.mark.parametrize(("count", "offset"), [(500, 0), (500, 1000), (30, 0)])
def test_frechet_distance_matches_torch_fidelity(count, offset):
    sets = correlated(0, count, offset), correlated(1, count + 9, offset)
    theirs = fid_statistics_to_metric(*(fid_features_to_statistics(torch.tensor(x).double()) for x in sets), False)
    ours = frechet_distance(*moments(sets[0]), *moments(sets[1]))
    assert ours == pytest.approx(theirs["frechet_inception_distance"], rel=1e-4)


def test_class_score_matches_torch_fidelity():
    logits, score = correlated(0, 1003), ClassScore(1003)
    for batch in np.array_split(logits, 7):
        score.add(batch)
    theirs = isc_features_to_metric(torch.tensor(logits), splits=10, shuffle=False)
    assert score.result() == pytest.approx((theirs["inception_score_mean"], theirs["inception_score_std"]), rel=1e-4)


def test_ndb_and_jsd_match_scipy():
    rng = np.random.default_rng(0)
    generated, real = rng.integers(20, 90, 100), rng.integers(60, 120, 100)
    tables = ([[g, generated.sum() - g], [r, real.sum() - r]] for g, r in zip(generated, real, strict=True))
    different = sum(chi2_contingency(table, correction=False).pvalue < 0.05 for table in tables)
    assert 10 < different < 90
    assert ndb_and_jsd(generated, real) == pytest.approx((different, jensenshannon(generated, real) ** 2))


def test_components_match_scikit_learn():
    rows = correlated(0, 400)
    assert principal_components(moments(rows)[1]) == PCA(0.83).fit(rows).n_components_


def test_heads_and_modes():
    assert purity(np.array([0, 0, 0, 4, 4]), np.array([1, 1, 2, 1, 1])) == 0.8
    assert dead_heads(np.array([500, 0, 24, 476])) == [1, 2]
    points = np.concatenate(
        [RING_CENTRES[[0] * 600 + [1] * 291 + [2] * 9] + [0.14, 0], RING_CENTRES[[3] * 100] + [0.16, 0]]
    )
    assert coverage(Modes(RING_CENTRES, np.full(8, RING_SIGMA)).hits(points), 1000) == (2, 0.9)
