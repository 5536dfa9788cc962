"""A model that is exported as a folder, and comes back from one or from the Hub."""

import json
import re
import shutil
import threading
import tomllib
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from PIL import Image

from fastmcl import UserError, load_generator, open_run
from fastmcl.config.load import with_settings
from fastmcl.runs.checkpoint import Checkpoint
from helpers.commands import last_checkpoint, settings, small_settings
from helpers.untrained import untrained

COMMIT = "a" * 40


def snippet_of(folder):
    return re.search("```python\n(.*?)```", Path(folder, "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]


@pytest.mark.parametrize("preset", ["ring", "mnist-conditional", "quick", "photos", "text-to-image", "upscale"])
def test_a_folder_gives_the_runs_samples_and_nothing_of_its_data(preset, fastmcl, data_for, hashed_words, monkeypatch):
    data = [] if preset == "ring" else [*data_for(preset), *settings(small_settings(preset))]
    fastmcl("train", preset, *data, "--steps", 1, "--out", "secret-run", "--device", "cpu")
    said = fastmcl("export", "secret-run", "--out", "model")
    files = {path.name: path.read_bytes() for path in Path("model").iterdir()}
    assert files.keys() == {"README.md", "config.json", "model.safetensors"} | (
        set() if preset == "upscale" else {"samples.png"}
    )
    assert ("training images" in said.err) == (preset == "upscale") and "hf upload" in said.out
    for private in (str(Path.cwd()), "secret", "corner", "pictures", "/tmp"):
        assert [name for name, content in files.items() if private.encode() in content] == []
    assert Checkpoint.load(Path("model/model.safetensors")).is_snapshot()
    assert ModelCard.load("model/README.md").data.library_name == json.loads(files["config.json"])["library_name"]

    shutil.rmtree("pictures", ignore_errors=True)
    Image.fromarray(np.arange(35, dtype=np.uint8).reshape(5, 7)).save("model/input.png")
    found, run = {}, open_run("secret-run")
    monkeypatch.chdir("model")
    exec(snippet_of("."), found)
    given = {"text-to-image": {"texts": ["a caption"]}, "upscale": {"inputs": "input.png"}}.get(preset, {"count": 16})
    assert np.array_equal(found["samples"], run.sample(**given))


def test_every_command_takes_a_folder_and_the_card_has_the_scores(fastmcl, tiny):
    fastmcl("train", *tiny, "--steps", 1, "--out", "run", "--set", "model.heads=3")
    fastmcl("eval", "run", "--features", "pixels", "--count", 40, "--json", "scores.json")
    fastmcl("export", "run", "--out", "model")
    card, scores = Path("model/README.md").read_text(encoding="utf-8"), json.loads(Path("scores.json").read_bytes())
    assert f"| Fréchet distance | {scores['distance']:.4g} |" in card and "features: pixels" in card
    assert tomllib.loads(re.search("```toml\n(.*?)```", card, re.DOTALL)[1])["model"]["heads"] == 3

    before = sorted(Path("model").iterdir())
    fastmcl("sample", "model", "--seeds", 1, "--out", "one.png")
    fastmcl("interpolate", "model", "--seeds", "1,2", "--frames", 4, "--out", "walk.gif")
    fastmcl("project", "model", "--input", "one.png", "--steps", 2)
    fastmcl("eval", "model", "--data", "blobs.npz", "--features", "pixels", "--count", 40)
    assert sorted(Path("model").iterdir()) == before
    fastmcl("train", *tiny, "--init-from", "model", "--steps", 1, "--out", "tuned", "--set", "optimizer.lr=1e-12")
    shared, tuned = load_generator("model"), open_run("tuned").checkpoint
    for name, weight in shared.named_parameters():
        torch.testing.assert_close(tuned.tensors[f"network.generator.{name}"], weight)

    Path("model/README.md").write_text("edited")
    assert "not an empty folder" in fastmcl("export", "run", "--out", "model", status=2).err
    assert Path("model/README.md").read_text() == "edited"


@pytest.mark.filterwarnings("ignore:the model card has no scores")
def test_users_text_in_the_card_stays_text():
    names = ("<script>x</script>", "![a](b) `c`\n# d", "_e_ | *f* ~~g~~ &amp;")
    saved = Checkpoint.load(Path(untrained("mnist-conditional", {"data.label_key": "\n```\n<b>"})))
    replace(saved, shapes=replace(saved.shapes, classes=names)).save(Path("odd.safetensors"))
    open_run("odd.safetensors").export("model")
    blocks = MarkdownIt("js-default", {"html": True}).parse(ModelCard.load("model/README.md").text)
    (summary,) = (block for block in blocks if "Its classes" in block.content)
    assert {part.type for part in summary.children} == {"text"}
    assert ", ".join(names).replace("\n", " ") in "".join(part.content for part in summary.children)
    assert tomllib.loads(blocks[-1].content)["data"]["label_key"] == "\n```\n<b>"


def test_a_folder_cannot_point_the_text_encoder_at_its_own_files(monkeypatch):
    saved = Checkpoint.load(Path(untrained("text-to-image")))
    Path("model/encoder").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr("fastmcl.runs.checkpoint.without_local_paths", dict)
        pointing = replace(saved, config=with_settings(saved.config, {"text.encoder": "./model/encoder"}))
        pointing.save(Path("model/model.safetensors"))
    assert Checkpoint.load(Path("model/model.safetensors")).config.text.encoder.endswith("encoder")
    with pytest.raises(UserError, match=r"text\.encoder is a path on the machine"):
        open_run("model").sample(texts=["a"])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A local server that has the folder `model` as someone/digits. It gives the paths that it was asked for."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            is_known = self.path.startswith("/someone/digits/resolve/")
            content = (tmp_path / "model" / self.path.rpartition("/")[2]).read_bytes() if is_known else b""
            self.send_response(200 if is_known else 404)
            headers = {"X-Repo-Commit": COMMIT, "ETag": '"0123"'} if is_known else {"X-Error-Code": "RepoNotFound"}
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield asked
        server.shutdown()


def test_a_model_comes_from_the_hub_by_name(fastmcl, tiny, hub):
    fastmcl("train", *tiny, "--steps", 1, "--out", "run")
    fastmcl("export", "run", "--out", "model")
    fastmcl("sample", "hf://someone/digits", "--count", 3, "--out", "samples.npy")
    assert np.array_equal(np.load("samples.npy"), open_run("run").sample(3))
    assert load_generator("hf://someone/digits@v1").latent == 8
    fastmcl("train", *tiny, "--init-from", "hf://someone/digits", "--steps", 1, "--out", "tuned")
    assert open_run("tuned").config.train.init_from == "hf://someone/digits"
    assert set(hub) == {f"/someone/digits/resolve/{revision}/model.safetensors" for revision in ("main", "v1")}
    fastmcl("train", "--resume", "tuned", "--steps", 2)
    assert last_checkpoint(Path("tuned")).stem.endswith("2")
    assert "hf://someone/absent" in fastmcl("sample", "hf://someone/absent", "--out", "a.png", status=2).err
