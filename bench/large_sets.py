"""Time and peak memory of a short streamed run, on 20,000 and 200,000 images in each form, and again from the cache.

python bench/large_sets.py > bench/results/large-sets.json
"""

import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from fastmcl.bench.machine import describe_machine

COUNTS = (20_000, 200_000)
SETTINGS = ("model.width=4", "train.latent_batch=8", "train.batch=256", "data.placement=stream", "engine.device=cpu")


def jpegs() -> list[bytes]:
    """A hundred smooth random images of 96×80, which every dataset repeats."""
    contents = []
    for coarse in np.random.default_rng(0).integers(256, size=(100, 8, 8, 3), dtype=np.uint8):
        content = io.BytesIO()
        Image.fromarray(coarse).resize((96, 80)).save(content, "JPEG")
        contents.append(content.getvalue())
    return contents


def write_folder(folder: Path, count: int) -> None:
    for index, content in enumerate(jpegs() * (count // 100)):
        if index % 1000 == 0:
            (subfolder := folder / str(index // 1000)).mkdir()
        (subfolder / f"{index}.jpg").write_bytes(content)


def write_tar(folder: Path, count: int) -> None:
    with tarfile.open(folder / "set.tar.gz", "w:gz", compresslevel=1) as archive:
        for index, content in enumerate(jpegs() * (count // 100)):
            member = tarfile.TarInfo(f"{index}.jpg")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_parquet(folder: Path, count: int) -> None:
    rows = pa.table({"image": [{"bytes": content} for content in jpegs() * 100]})
    with pq.ParquetWriter(folder / "set.parquet", rows.schema, use_dictionary=False) as writer:
        for _ in range(count // len(rows)):
            writer.write_table(rows)


def write_hdf5(folder: Path, count: int) -> None:
    pixels = np.stack([np.asarray(Image.open(io.BytesIO(content))) for content in jpegs()])
    with h5py.File(folder / "set.h5", "w") as file:
        images = file.create_dataset("images", (count, *pixels.shape[1:]), np.uint8)
        for start in range(0, count, len(pixels)):
            images[start : start + len(pixels)] = pixels


WRITERS = {"folder": write_folder, "tar.gz": write_tar, "parquet": write_parquet, "hdf5": write_hdf5}


def measure(work: Path, run: str) -> dict[str, float]:
    command = [sys.executable, "-m", "fastmcl", "train", "benchmark", "--data=images", f"--out={run}", "--steps=100"]
    command += [f"--set={setting}" for setting in (*SETTINGS, "data.cache=cache")]
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=work, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the run failed")
    return {"seconds": round(time.perf_counter() - began, 1), "peak_mib": round(usage.ru_maxrss / 1024)}


def main() -> None:
    sets = []
    for form, count in itertools.product(WRITERS, COUNTS):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "images").mkdir()
            WRITERS[form](Path(folder, "images"), count)
            runs = {run: measure(Path(folder), run) for run in ("first", "cached")}
            sets.append({"form": form, "images": count, "array_mib": round(count * 64 * 64 * 3 / 2**20), **runs})
    print(json.dumps({"machine": describe_machine(torch.device("cpu")), "sets": sets}, indent=1))


if __name__ == "__main__":
    main()
