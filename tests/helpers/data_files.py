"""Writers of the files that datasets come in."""

import io
import json
import tarfile
from pathlib import Path

import pytest
from PIL import Image


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members, mode="w"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_parquet(path, names=None, **columns):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"label": {"_type": "ClassLabel", "names": names}} if names else {}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(
        arrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), path
    )


def classes_of(dataset):
    """Each sample's class as the files name it."""
    return None if dataset.labels is None else dataset.classes[dataset.labels]
