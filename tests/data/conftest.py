from pathlib import Path

import pytest
from PIL import Image

from fastmcl.config.resolve import build_config
from fastmcl.tasks.real_data import load_real_data


@pytest.fixture
def load():
    """Loads a path as a run at 16 pixels does. Keywords are data settings, and `run` holds any others."""

    def samples(path, run=None, **data):
        settings = {"data.path": str(path), "data.size": 16, "train.batch": 1, "train.latent_batch": 1}
        return load_real_data(
            build_config(settings | {f"data.{key}": value for key, value in data.items()} | (run or {}))
        )

    return samples


@pytest.fixture
def write():
    """Writes files in a folder: an array as an image, and text or bytes as they are."""

    def files(contents, folder="set"):
        for name, content in dict(contents).items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str | bytes):
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            else:
                Image.fromarray(content).save(path)

    return files
