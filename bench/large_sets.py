"""Time and peak memory of a short streamed run, on folders of 20,000 and 200,000 JPEGs, and again from the cache.

python bench/large_sets.py > bench/results/large-sets.json
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastmcl.bench.machine import describe_machine

COUNTS = (20_000, 200_000)
SETTINGS = ("model.width=4", "train.latent_batch=8", "train.batch=256", "data.placement=stream", "engine.device=cpu")


def write_pictures(folder: Path, count: int) -> None:
    """Smooth random pictures of 96×80. A hundred are encoded, and each file repeats one."""
    contents = []
    for coarse in np.random.default_rng(0).integers(256, size=(100, 8, 8, 3), dtype=np.uint8):
        content = io.BytesIO()
        Image.fromarray(coarse).resize((96, 80)).save(content, "JPEG")
        contents.append(content.getvalue())
    for index in range(count):
        if index % 1000 == 0:
            (subfolder := folder / str(index // 1000)).mkdir(parents=True)
        (subfolder / f"{index}.jpg").write_bytes(contents[index % len(contents)])


def measure(work: Path, run: str) -> dict[str, float]:
    command = [sys.executable, "-m", "fastmcl", "train", "celeba", "--data", "pictures", "--out", run, "--steps", "100"]
    command += [f"--set={setting}" for setting in (*SETTINGS, "data.cache=cache")]
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=work, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the run failed")
    return {"seconds": round(time.perf_counter() - began, 1), "peak_mib": round(usage.ru_maxrss / 1024)}


def main() -> None:
    sets = []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            write_pictures(Path(folder, "pictures"), count)
            runs = {run: measure(Path(folder), run) for run in ("first", "cached")}
            sets.append({"images": count, "array_mib": round(count * 64 * 64 * 3 / 2**20), **runs})
    print(json.dumps({"machine": describe_machine(torch.device("cpu")), "sets": sets}, indent=1))


if __name__ == "__main__":
    main()
