from pathlib import Path

import pytest

from fastmcl.runs.best import BestCheckpoint
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder
from helpers.untrained import untrained


@pytest.mark.parametrize(("real", "generated", "winner"), [(500, 50_000, 2), (50_000, 500, 2), (50_000, 50_000, 1)])
def test_a_small_set_goes_by_kid(real, generated, winner):
    checkpoint, folder = Checkpoint.load(Path(untrained("ring"))), RunFolder(Path("run"))
    method = {"real_count": real, "generated_count": generated}
    for checkpoint.step, distance, kid in ((1, 5.0, 0.2), (2, 6.0, 0.1), (3, 7.0, 0.3)):
        checkpoint.scores = {"distance": distance, "kernel_distance": kid, "method": method}
        BestCheckpoint(folder, pytest.fail).offer(checkpoint)
    assert Checkpoint.load(folder.best_checkpoint).step == winner
