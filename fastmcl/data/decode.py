"""Decoding a whole set on every core, into a .npy file, in memory that does not grow with the set."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import numpy as np

from fastmcl.data.pictures import UnreadablePicture
from fastmcl.data.sources import Images

Progress = Callable[[int, int], None]
CHUNK = 32


def usable_cores() -> int:
    """The cores that the job was given, which on a shared node is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _decoded_chunks(images: Images, size: int, channels: int) -> Iterator[list[np.ndarray | str]]:
    """Pixels, or the reason for their absence, in order. Pillow frees the GIL, so threads are enough."""

    def attempt(index: int) -> np.ndarray | str:
        try:
            return images.decode(index, size, channels)
        except UnreadablePicture as error:
            return str(error)

    def decode_chunk(start: int) -> list[np.ndarray | str]:
        results = [attempt(index) for index in range(start, min(start + chunk, images.count))]
        images.end_of_chunk()
        return results

    workers = usable_cores()
    chunk = max(1, min(CHUNK, images.count // (4 * workers)))
    pending: deque[Future[list[np.ndarray | str]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, images.count, chunk):
            pending.append(pool.submit(decode_chunk, start))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_npy_header(file: BinaryIO, shape: tuple[int, ...], dtype: type = np.uint8) -> None:
    """numpy pads the header, so that it can be written again in place with another first dimension."""
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})


def decode_into(file: BinaryIO, images: Images, size: int, channels: int, progress: Progress) -> dict[int, str]:
    """Write the readable images as uint8 NHWC. Return the reason for each of the others, by index."""
    skipped: dict[int, str] = {}
    done = 0
    write_npy_header(file, (0, size, size, channels))
    with warnings.catch_warnings(action="ignore"):  # Pillow's remarks on odd metadata name no file.
        for results in _decoded_chunks(images, size, channels):
            file.write(b"".join(result.tobytes() for result in results if isinstance(result, np.ndarray)))
            skipped |= {index: result for index, result in enumerate(results, done) if isinstance(result, str)}
            done += len(results)
            progress(done, images.count)
    file.seek(0)
    write_npy_header(file, (done - len(skipped), size, size, channels))
    return skipped
