"""Jobs run at once, or are recorded by a graph's capture and run at each of its replays."""

import ctypes
from collections import Counter

import torch

STUB = ctypes.CDLL("libcuda.so.1")
done = Counter()
"""How many jobs of each kind have run, and how many replays."""
_recording = None


class NotRedone(Exception):
    pass


def is_recording():
    return _recording is not None


def on_host(value):
    """A CPU tensor at a CUDA tensor's address. As in a real graph, it does not keep that memory alive."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not torch.is_tensor(value):
        return value
    if not value.is_cuda:
        return value.clone() if is_recording() else value  # A graph freezes what the host hands it.
    storage = value.untyped_storage()
    if not storage.nbytes():
        return torch.empty(value.shape, dtype=value.dtype)
    raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(raw, value.storage_offset(), value.shape, value.stride())


def follow_seed():
    """Once the GPU's generator has been seeded, seed the CPU's alike."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    if generator.get_offset() == 0:
        torch.default_generator.manual_seed(generator.initial_seed())
        generator.set_offset(4)


def _run(kind, name, job):
    done[kind] += 1
    try:
        job()
    except Exception as error:
        raise NotRedone(f"{name}: {error!r}") from error


def submit(kind, name, job):
    if is_recording():
        _recording.append((kind, name, job))
    else:
        _run(kind, name, job)


def _replay(graph):
    """Whatever the allocator holds as free is first filled with NaN, so that a stale address shows."""
    done["replays"] += 1
    for segment in torch.cuda.memory_snapshot():
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                ctypes.memset(block["address"], 0xFF, block["size"])
    follow_seed()
    for job in graph.jobs:
        _run(*job)


def install():
    graphs = torch.cuda.CUDAGraph
    begin, end = graphs.capture_begin, graphs.capture_end

    def capture_begin(graph, *arguments, **options):
        global _recording
        begin(graph, *arguments, **options)
        _recording = graph.jobs = []

    def capture_end(graph):
        global _recording
        _recording = None
        end(graph)

    graphs.capture_begin, graphs.capture_end, graphs.replay = capture_begin, capture_end, _replay
    STUB.stub_expect_redoing()
