import numpy as np
import pytest
import torch

from fastmcl.data.batches import INDEX_TABLE_STEPS, Order, ResidentBatches, StreamedBatches


@pytest.mark.parametrize("count", [1, 5, 64, 20_001])
def test_every_epoch_shows_every_sample_once(count):
    stream = Order(count, 8, seed=0).indices(0, 3 * count // 8 + 1).ravel()
    epochs = stream[: 3 * count].reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert count < 64 or not np.array_equal(epochs[0], epochs[1])


def test_the_ranks_divide_one_global_batch():
    parts = [Order(100, 12, 7, rank, 3).indices(40, 20) for rank in range(3)]
    assert np.array_equal(np.hstack(parts), Order(100, 12, 7).indices(0, 60)[40:])


@pytest.mark.parametrize("kind", [ResidentBatches, StreamedBatches])
def test_a_batch_depends_on_the_step_alone(kind):
    rows, order = np.arange(100)[:, None] * np.array([1.0, -1.0]), Order(100, 6, seed=0)
    batches = kind([rows, np.arange(100)], order, torch.device("cpu"))
    for step in (0, 1, INDEX_TABLE_STEPS - 1, INDEX_TABLE_STEPS, 10**7, 1):
        batches.stage(step)
        drawn, numbers = batches.draw(torch.tensor(step))
        assert np.array_equal(numbers, order.indices(step, 1)[0]) and np.array_equal(drawn, rows[numbers])
