import os
import signal

if "PYTEST_XDIST_WORKER" in os.environ:  # Before numpy loads its BLAS, whose idle threads spin on the other workers.
    os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
import torch

from fastmcl.distributed.stopping import STOP_SIGNALS

# Triton reads this when it is imported. With a card the kernels run on it, and the interpreter's tests are skipped.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs that tests hang up on would inherit ignoring it.
pytest.register_assert_rewrite("helpers")
WITHOUT_BF16 = {name: value for name, value in torch.cpu.get_capabilities().items() if "bf16" not in name}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where the kernels run: in the interpreter, and again on a card."""
    if request.param == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
    return request.param


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FASTMCL_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    # The tests' tolerances are fp32's, whatever this processor could do.
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: WITHOUT_BF16)
    torch.manual_seed(0)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    torch.compiler.reset()
    for number, handler in handlers.items():  # A command that was stopped keeps its own.
        signal.signal(number, handler)


@pytest.fixture
def fastmcl(capsys):
    """Runs a command, and checks its exit status."""
    from helpers.commands import command_runner

    return command_runner(capsys)


@pytest.fixture
def tiny(tmp_path):
    """The arguments that train a very small DCGAN on the CPU."""
    from helpers.commands import TINY, blobs, settings

    images, labels = blobs(44)
    np.savez(tmp_path / "blobs.npz", images=images, labels=labels)
    return ["mnist", "--data", tmp_path / "blobs.npz", *settings(TINY | {"engine.device": "cpu"})]


@pytest.fixture
def traced_only(monkeypatch):
    """torch.compile with its tracing and autograd, but without Inductor's slow C++ builds. Counts the graphs."""
    from helpers.engines import trace_without_inductor

    return trace_without_inductor(monkeypatch.setattr)


@pytest.fixture
def hashed_words(monkeypatch):
    """A stand-in for the sentence encoder, which would need the network."""

    def embed(texts, encoder):
        return np.stack([np.random.default_rng(list(text.encode())).standard_normal(6, np.float32) for text in texts])

    monkeypatch.setattr("fastmcl.data.sentences.embed", embed)


@pytest.fixture
def data_for(tmp_path):
    """A preset's data arguments: captioned pictures in a sub-folder for each class, and a second domain if needed."""
    from PIL import Image

    from helpers.commands import blobs

    def arguments(preset):
        for index, (image, label) in enumerate(zip(*blobs(24), strict=True)):
            path = tmp_path / "pictures" / ("east", "north", "south", "west")[label] / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).resize((32, 32) if preset == "upscale" else (16, 16)).save(path)
            path.with_suffix(".txt").write_text(f"corner {label}\npicture {index}")
        np.save(tmp_path / "target.npy", 255 - blobs(28)[0])
        return [
            "--data",
            tmp_path / "pictures",
            *(["--target", tmp_path / "target.npy"] if preset == "translation" else []),
        ]

    return arguments
