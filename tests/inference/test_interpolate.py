import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from fastmcl import UserError, open_run
from fastmcl.inference.interpolate import Walk
from fastmcl.inference.video import write_video
from helpers.untrained import untrained


def path_of(run, frames, **options):
    walk = Walk(run._request(**options), frames)
    return np.stack([walk.latent_at(frame)[0] for frame in range(frames)])


def gif_frames(path, mode):
    with Image.open(path) as gif:
        frames = [(np.asarray(frame.convert(mode)), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
        assert gif.info["loop"] == 0
    return np.stack([pixels for pixels, _ in frames]), [duration for _, duration in frames]


@pytest.mark.parametrize("preset", ["mnist", "mnist-conditional", "photos"])
def test_the_loop_passes_each_seeds_image_and_never_jumps(preset):
    run = open_run(untrained(preset), "cpu")
    options = {"truncation": 0.7} if preset == "photos" else {}
    frames = run.interpolate("1,2,3", frames=36, **options)
    assert np.array_equal(frames[::12], run.sample(seeds="1,2,3", **options))
    changes = np.abs(frames.astype(int) - np.roll(frames, 1, 0)).mean((1, 2, 3))
    assert changes.min() > 0 and (changes < np.roll(changes, 1) + np.roll(changes, -1)).all()


def test_noise_keeps_its_length_and_turns_no_corner():
    path = path_of(open_run(untrained("mnist", {"model.latent": 100}), "cpu"), 300, seeds="1,2,3")
    lengths, at_stops = np.linalg.norm(path, axis=1), np.linalg.norm(path[::100], axis=1)
    assert at_stops.min() - 1e-4 < lengths.min() and lengths.max() < at_stops.max() + 1e-4
    velocity = path - np.roll(path, 1, 0)
    turns = np.linalg.norm(velocity - np.roll(velocity, 1, 0), axis=1) / np.linalg.norm(velocity, axis=1)
    assert turns.max() < 0.1


def test_stylegan2_walks_in_w_through_seeds_and_saved_latents():
    run = open_run(untrained("photos"), "cpu")
    styles = run.generator.styles(torch.tensor(np.stack([np.random.RandomState(s).randn(8) for s in (1, 2)])).float())
    np.save("w.npy", styles[:1])
    np.testing.assert_allclose(path_of(run, 4, latents="w.npy", seeds=2)[1], styles.mean(0), atol=1e-5)


def test_classes_for_the_whole_walk_or_for_each_stop():
    run = open_run(untrained("mnist-conditional"), "cpu")
    assert np.array_equal(run.interpolate("1,2", frames=2, classes="west"), run.sample(seeds="1,2", classes="west"))
    west, between, east, _ = run.interpolate(1, frames=4, classes=["west", "east"])
    assert np.array_equal([west, east], run.sample(seeds=1, classes=["west", "east"]))
    assert np.abs(between - (west / 2 + east / 2)).max() <= 1 < np.abs(west - east.astype(int)).max()


def test_a_gif_holds_every_frame_enlarged_and_loops(fastmcl):
    run = open_run(untrained("mnist"), "cpu")
    walk = ["interpolate", run.path, "--seeds", "1,2", "--frames", 6, "--device", "cpu"]
    assert "drawing 6/6" in fastmcl(*walk, "--fps", 30, "--out", "walk.gif").out
    frames, durations = gif_frames("walk.gif", "L")
    assert np.array_equal(frames, run.interpolate("1,2", frames=6)[..., 0].repeat(16, 1).repeat(16, 2))
    assert sum(durations) == 200
    fastmcl(*walk, "--out", "frames")
    assert np.array_equal(Image.open("frames/000005.png"), frames[5, ::16, ::16])


def test_a_gif_keeps_transparency_and_leaves_no_trail():
    frames = np.zeros((2, 4, 6, 4), np.uint8)
    frames[0, :, :3], frames[1, :, 3:] = (200, 0, 0, 255), (0, 0, 0, 255)
    write_video(Path("a.gif"), frames, (4, 4, 6), None, 1)
    found = gif_frames("a.gif", "RGBA")[0]
    assert np.array_equal(found * (found[..., 3:] > 0), frames)


@pytest.mark.parametrize(
    ("colour", "shown"), [((90,), (90, 90, 90)), ((200, 40, 90), (200, 40, 90)), ((0, 0, 255, 128), (127, 127, 255))]
)
def test_an_mp4_is_h264_420_with_even_sides_and_true_colours(colour, shown):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    out = Path("-a: b.mp4")
    write_video(out, np.full((5, 15, 21, len(colour)), colour, np.uint8), (len(colour), 15, 21), 10, 1)
    about, *frames = ffmpeg.read_frames(out.absolute())
    assert (about["codec"], about["size"], about["fps"], len(frames)) == ("h264", (22, 16), 10, 5)
    assert about["pix_fmt"].startswith("yuv420p(tv, bt709,") and out.read_bytes().index(
        b"moov"
    ) < out.read_bytes().index(b"mdat")
    assert np.abs(np.frombuffer(frames[-1], np.uint8).reshape(-1, 3) - np.array(shown)).max() <= 3


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_frames_are_streamed_and_a_failure_keeps_the_earlier_video(name):
    if name == "a.mp4":
        pytest.importorskip("imageio_ffmpeg")

    def frames():
        made = []
        for _ in range(6):
            frame = np.zeros((8, 8, 3), np.uint8)
            made.append(weakref.ref(frame))
            yield frame
        assert sum(frame() is not None for frame in made) <= 2
        raise KeyboardInterrupt

    Path(name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_video(Path(name), frames(), (3, 8, 8), None, 1)
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_ffmpegs_failure_is_reported(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("imageio_ffmpeg"), "get_ffmpeg_exe", lambda: "false")
    with pytest.raises(UserError, match="ffmpeg ended with status 1"):
        write_video(Path("a.mp4"), np.zeros((3, 8, 8, 3), np.uint8), (3, 8, 8), None, None)
    assert not any(Path().iterdir())


def test_mistakes(fastmcl, monkeypatch):
    run, points = untrained("mnist-conditional"), untrained("ring", name="points.safetensors")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    for *options, cause in [
        ("--seeds", "1", "from 2 to 1,000 stops"),
        ("--frames", 2, "counts the whole loop"),
        ("--frames", 10**9, "to 1,000,000"),
        ("--fps", 60, "from 1 to 50"),
        ("--fps", "nan", "from 1 to 50"),
        ("--scale", 257, "from 1 to 256"),
        ("--class", "east", "--class", "west", "one for each of its 3"),
        ("--truncation", 0.5, "needs a StyleGAN2 run"),
        ("--step", 7, "holds step 1"),
        ("--out", "a.avi", "must end in .gif or .mp4"),
        ("--out", "a.mp4", "extra [video]"),
        ("--out", "a.npy", "--fps", 10, "need a .gif or an .mp4"),
        ("--out", run, "is a checkpoint"),
    ]:
        assert cause in fastmcl("interpolate", run, "--seeds", "1-3", "--out", "a.gif", *options, status=2).err, options
    assert "makes points" in fastmcl("interpolate", points, "--seeds", "1-3", "--out", "a.gif", status=2).err
    assert len(list(Path().iterdir())) == 2
