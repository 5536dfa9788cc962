import numpy as np
import pytest

from fastmcl.data.report import no_progress
from fastmcl.tasks import clustering
from fastmcl.tasks.clustering import cluster, heads_by_class


def test_each_row_is_described_once_in_small_batches_and_joins_its_own_kind(monkeypatch):
    monkeypatch.setattr(clustering, "MOST_FITTED", 120)
    rng, asked, reported = np.random.default_rng(0), [], []
    kinds = rng.integers(6, size=900)
    features = 10 * np.eye(6)[kinds] + rng.standard_normal((900, 6))

    def describe(rows):
        asked.append(rows)
        return features[rows]

    found = cluster(describe, kinds // 3, 6, 6, 0, lambda *progress: reported.append(progress))
    assert len(set(zip(kinds, found.assignment, strict=True))) == 6 == len(set(found.assignment))
    assert (found.classes[found.assignment] == kinds // 3).all()
    assert sorted(np.concatenate(asked)) == [*range(900)] and max(map(len, asked)) == clustering.BATCH
    codes = (features - found.centre) @ found.basis
    for head, (mean, root) in enumerate(zip(found.means, found.roots, strict=True)):
        whitened = np.linalg.solve(root, (codes[found.assignment == head] - mean).T)
        assert np.sqrt(np.square(whitened).mean()) == pytest.approx(1.2, abs=0.3)  # Fitted to 20 images, of 150.
    assert reported[-1] == (900, 900)


@pytest.mark.parametrize(
    ("counts", "heads", "expected"), [([900, 99, 1], 11, [9, 1, 1]), ([2, 1, 3], 6, [2, 1, 3]), ([5], 1, [1])]
)
def test_classes_get_heads_by_their_size_and_never_more_than_their_images(counts, heads, expected):
    assert heads_by_class(np.array(counts), heads).tolist() == expected


def test_copies_of_one_image_leave_no_head_empty():
    found = cluster(lambda rows: np.ones((len(rows), 5), np.float32), np.zeros(9, np.int64), 4, 3, 0, no_progress)
    assert set(found.assignment) == {0, 1, 2, 3}
