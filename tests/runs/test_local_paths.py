"""No file that may leave a run's folder names a path, and the run still finds its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from api.networks import Body, Generator
from api.running import IMAGES, resume, train

import fastmcl
from fastmcl.config.local_paths import WITHHELD, without_local_paths
from fastmcl.config.resolve import build_config

SCORING = {"features": "pixels", "count": 20}


@pytest.mark.parametrize(
    "text", ["/home/ada/w.pt", "~/w.pt", "~ada", "../ada/w", r"C:\Users\ada", r"\\host\ada", "a=/ada", "file:///ada"]
)
def test_a_path_is_withheld_however_it_is_spelt(text):
    public = without_local_paths({"model.options.file": text, "model.options.files": [1, text]})
    assert public == {"model.options.file": WITHHELD, "model.options.files": [1, WITHHELD]}


@pytest.mark.parametrize("text", ["relu", "1/2", "a / b", "timm/resnet18.a1_in1k@64", "https://example.org/w.pt"])
def test_other_text_stays(text):
    assert without_local_paths({"model.options.kind": text}) == {"model.options.kind": text}


def test_a_relative_network_is_found_from_anywhere_and_withheld():
    Path("ada").mkdir()
    config = build_config({"eval.features": "ada@64", "text.encoder": Path("ada")})
    assert (config.eval.features, config.text.encoder) == (str(Path.cwd() / "ada@64"), str(Path.cwd() / "ada"))
    assert "ada" not in str([*without_local_paths(config.flat()).values()])


def test_only_the_config_names_paths_and_a_moved_run_with_moved_data_goes_on(tmp_path):
    Path("lovelace").mkdir()
    np.save("lovelace/set.npy", IMAGES)
    train(data="lovelace/set.npy", out="lovelace/source")
    fastmcl.register_model("from-file")(lambda spec: spec.options["file"] and (Generator(spec), Body(spec)))
    places = {"model.kind": "from-file", "data.cache": "lovelace/cache", "train.init_from": "lovelace/source"}
    places |= {"model.options.file": tmp_path / "lovelace/w", "eval.every": 2, "eval.features": "pixels"}
    train(places | {"eval.count": 20, "train.keep_checkpoints": 1}, data="lovelace/set.npy", out="run")
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"lovelace" in path.read_bytes()] == ["config.toml"]

    Path("run").rename("moved")
    Path("lovelace").rename("elsewhere")
    now = {"data.cache": "elsewhere/cache", "model.options.file": "/elsewhere/w"}
    fastmcl.train(resume="moved", data="elsewhere/set.npy", settings=now, display=False)
    for path in ("moved", "moved/best.safetensors", "moved/snapshots/step-0000000002.safetensors"):
        run = fastmcl.open_run(path)
        assert run.evaluate(**SCORING)["distance"] > 0 and run.config.model.options == {"file": "/elsewhere/w"}
    assert resume("moved", 5).step == 5 and not Path("lovelace").exists()


def test_a_lone_file_samples_and_says_how_to_give_it_its_paths():
    np.save("set.npy", IMAGES)
    run = train(data="set.npy", out="run")
    shutil.copy("run/snapshots/step-0000000004.safetensors", "lone.safetensors")
    assert np.array_equal(fastmcl.open_run("lone.safetensors").sample(2), run.sample(2))
    with pytest.raises(fastmcl.UserError, match="--data"):
        fastmcl.open_run("lone.safetensors").evaluate(**SCORING)
    Path("lone.toml").write_text('data.path = "set.npy"')
    assert fastmcl.open_run("lone.safetensors").evaluate(**SCORING)["distance"] == run.evaluate(**SCORING)["distance"]
