"""Every kernel's launch settings, from `launch_settings.json`. `bench/gpu.sh OUT tune` searches for better ones.

They fix the order of every sum, so they ship with the package and never follow the GPU or a timing made at run time:
every rank, and every resume, then gets the same bits. A launcher may shrink a tile to fit its input or many heads.

    tile_rows, tile_features, tile_channels  a side of a tile
    tile_cells                               a tile's area: rows times heads, or rows times channels
    programs                                 the grid to aim at. With 1, no further launch has to add up partial sums
    reducing_programs, rewriting_programs    the same for BatchNorm's two launches; 264 is two on each SM of an H100
    most_splits                              of the features. One program adds them up, so they stay few
    partial_cells                            the most partial sums, of each kind, that one BatchNorm program reads
    block                                    the weights that one program updates, or its part of an image's row
    warps, stages                            Triton's `num_warps` and `num_stages`
"""

import json
from importlib.resources import files

LAUNCH_SETTINGS: dict[str, dict[str, int]] = json.loads((files(__package__) / "launch_settings.json").read_bytes())
