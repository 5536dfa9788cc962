"""The report's part on what each head has learnt."""

from html import escape

import numpy as np

from fastmcl.data.old_runs import is_same_data
from fastmcl.errors import UserError
from fastmcl.evaluation.by_head import clusters_of, generated_by_head, head_names, real_by_head, specialisation_grid
from fastmcl.evaluation.page import figure, figures, image
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.write import grid, png
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.real_data import fingerprint, load_real_data

IMAGES_PER_HEAD, HEAD_COLUMNS, FEW_HEADS = 6, 3, 16


def _real_by_head(trained: TrainedRun, checkpoint: Checkpoint, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    try:
        if (clusters := clusters_of(checkpoint)) is None:
            dataset = trained.load_dataset()
        else:  # They number the rows that training had.
            dataset = load_real_data(trained.config)
            if not is_same_data(checkpoint.data, fingerprint(trained.config, dataset), dataset):
                raise UserError("the data has changed since the run was trained")
        return real_by_head(trained, dataset, clusters, count)
    except UserError as error:
        trained.feedback.warn(f"the heads' real images are left out: {error}")
        return None


def each_head(checkpoint: Checkpoint, trained: TrainedRun) -> str:
    if trained.shapes.are_points:
        return figures([figure(f"Samples by expert at step {trained.step:,}", specialisation_grid(trained))])
    names = head_names(trained)
    count = IMAGES_PER_HEAD // (1 if len(names) <= FEW_HEADS else 2)
    real, generated, blocks = _real_by_head(trained, checkpoint, count), generated_by_head(trained, count), []
    for head, name in enumerate(names):
        sides = ({} if real is None else {"real": real[0][head]}) | {"generated": generated[head]}
        caption = f"head {name}" + ("" if real is None else f": {real[1][head]:.1%} of the data")
        images = "".join(image(f"{side}, head {name}", png(grid(x, HEAD_COLUMNS))) for side, x in sides.items())
        blocks.append(f'<figure class="head"><figcaption>{escape(caption)}</figcaption><div>{images}</div></figure>')
    shown = "generated images" if real is None else "real images on the left, and its generated ones on the right"
    return f"<p>At step {trained.step:,}, each head's {shown}. Grey is where too few were found.</p>{figures(blocks)}"
