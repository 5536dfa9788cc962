"""Writing frames, one at a time, as a GIF or an MP4."""

import math
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image

from fastmcl.errors import UserError
from fastmcl.files import atomic_file, atomic_path, require_suffix
from fastmcl.inference.arguments import whole_number
from fastmcl.inference.write import as_pil

FPS = 25
MOST_FPS = {".gif": 50, ".mp4": 120}
"""Browsers slow a GIF's frame that is shorter than 20 ms to 100 ms."""
VIEWABLE_SIDE, LARGEST_SIDE = 256, 4096
CLEAR = 255
"""The palette's entry for transparent pixels."""
RESTORE_BACKGROUND = 2

# H.264 in 4:2:0, with its colours labelled and its index first, is what browsers, phones and QuickTime all play.
TO_BT709 = "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd,format=yuv420p"
LABEL_BT709 = "setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709"
H264 = ("-vf", f"{TO_BT709},{LABEL_BT709}", "-c:v", "libx264", "-crf", "17", "-movflags", "+faststart", "-f", "mp4")


def _enlarged(image: Image.Image, scale: int) -> Image.Image:
    return image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)


def _with_palette(frame: np.ndarray) -> Image.Image:
    has_alpha = frame.shape[2] == 4
    image = as_pil(frame).convert("RGB").quantize(CLEAR if has_alpha else 256)
    image.putpalette(bytes(image.getpalette() or []).ljust(3 * 256, b"\0"))
    if has_alpha:
        image.paste(CLEAR, mask=Image.fromarray(frame[..., 3] < 128))
    return image


def _write_gif(out: Path, frames: Iterable[np.ndarray], fps: float, scale: int) -> None:
    """Pillow's `save_all` would hold every frame, so this joins its encoded frames."""
    with atomic_file(out) as file:
        for number, frame in enumerate(frames):
            image = _enlarged(_with_palette(frame), scale)
            if number == 0:
                file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
            # Durations are whole hundredths of a second. Rounding the times keeps their errors from adding up.
            duration = 10 * (round(100 * (number + 1) / fps) - round(100 * number / fps))
            clear = {"transparency": CLEAR, "disposal": RESTORE_BACKGROUND} if frame.shape[2] == 4 else {}
            file.writelines(GifImagePlugin.getdata(image, (0, 0), duration=duration, include_color_table=True, **clear))
        file.write(b";")


def _even_rgb(frame: np.ndarray, scale: int) -> bytes:
    """On white, with the last row or column repeated if a side is odd."""
    image = as_pil(frame).convert("RGBA")
    image = _enlarged(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"), scale)
    return np.pad(np.asarray(image), ((0, image.height % 2), (0, image.width % 2), (0, 0)), mode="edge").tobytes()


def _ffmpeg() -> str:
    try:
        import imageio_ffmpeg

        return imageio_ffmpeg.get_ffmpeg_exe()
    except (ImportError, RuntimeError) as error:
        raise UserError(
            "an MP4 needs imageio-ffmpeg, which is fastmcl's extra [video]: `pip install imageio-ffmpeg`. "
            "A .gif needs nothing more"
        ) from error


def _write_mp4(out: Path, frames: Iterable[np.ndarray], shape: tuple[int, ...], fps: float, scale: int) -> None:
    """imageio-ffmpeg's own writer ignores ffmpeg's exit status, and so would keep a file that a full disk cut short."""
    height, width = (side * scale + side * scale % 2 for side in shape[1:])
    reading = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps), "-i", "-"]
    command = [_ffmpeg(), "-y", "-v", "error", "-xerror", *reading, *H264]
    with atomic_path(out) as partial, tempfile.TemporaryFile() as log:
        encoder = subprocess.Popen([*command, f"file:{partial}"], stdin=subprocess.PIPE, stderr=log)
        assert encoder.stdin is not None
        try:
            with suppress(BrokenPipeError), encoder.stdin as pipe:  # If ffmpeg has given up, its log says why.
                for frame in frames:
                    pipe.write(_even_rgb(frame, scale))
        finally:
            status = encoder.wait()
        log.seek(0)
        complaint = " ".join(log.read(300).decode(errors="replace").split())
        if status or complaint:
            raise UserError(f"cannot write {out}: ffmpeg ended with status {status}: {complaint}")


def write_video(
    out: Path, frames: Iterable[np.ndarray], shape: tuple[int, ...], fps: float | None, scale: int | None
) -> None:
    """uint8 HWC frames of a sample's `shape`. Each pixel becomes `scale` × `scale`, by default enough to see."""
    require_suffix(out, *MOST_FPS)
    suffix, side = out.suffix.lower(), max(shape[1:])
    fps, scale = FPS if fps is None else fps, math.ceil(VIEWABLE_SIDE / side) if scale is None else scale
    if not 1 <= fps <= MOST_FPS[suffix]:
        raise UserError(f"--fps must be from 1 to {MOST_FPS[suffix]} for a {suffix} file; got {fps:g}")
    if not 1 <= whole_number("--scale", scale, 0) <= max(1, LARGEST_SIDE // side):
        raise UserError(f"--scale must be from 1 to {max(1, LARGEST_SIDE // side)} for these images; got {scale}")
    if suffix == ".gif":
        _write_gif(out, frames, fps, scale)
    else:
        _write_mp4(out, frames, shape, fps, scale)
