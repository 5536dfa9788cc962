"""The commands of docs/photos-to-video.md, as they are written, on a tiny network."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from helpers import nvidia
from helpers.commands import blobs, settings

GUIDE = Path(__file__).parents[2] / "docs/photos-to-video.md"
TINY = {"data.size": [20, 32], "train.batch": 4, "train.steps": 2, "engine.compile": False}
SCORING = {"eval.every": 2, "eval.count": 24, "eval.features": "pixels"}
BRIEFLY = {"train": settings(TINY | SCORING), "project": ["--steps", 8], "interpolate": ["--frames", 6]}


@pytest.mark.slow
def test_a_folder_of_photos_becomes_a_video(fastmcl):
    ffmpeg, onnxruntime = pytest.importorskip("imageio_ffmpeg"), pytest.importorskip("onnxruntime")
    guide = GUIDE.read_text(encoding="utf-8")
    Path("mine.toml").write_text(re.search("```toml\n(.*?)```", guide, re.DOTALL)[1])
    nvidia.write("source.pkl", nvidia.snapshot())
    Path("pictures").mkdir()
    for index, pixels in enumerate(blobs(25, 64, 3)[0]):
        Image.fromarray(pixels[:36]).save(f"pictures/{index}.jpg" if index else "photo.jpg")
    for command in re.findall("^fastmcl (.*)", guide, re.MULTILINE):
        name, *arguments = shlex.split(command)
        fastmcl(name, *arguments, *BRIEFLY.get(name, []))
    about, *frames = ffmpeg.read_frames("walk.mp4")
    assert (about["size"], len(frames)) == ((256, 160), 6)
    assert onnxruntime.InferenceSession("generator.onnx").get_outputs()[0].shape == ["batch", 3, 20, 32]
    assert all(Path(name).exists() for name in ("pairs.png", "chosen/seed0022.png", "from-photo.gif"))
