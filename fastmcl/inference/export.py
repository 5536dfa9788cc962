"""The generator as one file that runs without fastmcl."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from fastmcl.device import is_out_of_memory
from fastmcl.errors import UserError
from fastmcl.files import require_suffix, write_atomically
from fastmcl.inference.generator import TrainedRun

WHERE_FROM = ("stack_trace", "from_node", "source_fn_stack")
"""What torch notes of each operation's origin, with this machine's paths."""
OPSET = 18
LARGEST_ONNX = 2**31 - 2**24
"""Bytes of weights. A protocol buffer holds 2 GiB, with the graph."""


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A user's generator can defeat the tracer in many ways.
        if is_out_of_memory(error):
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UserError(f"{failure}: {cause}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of torchvision's absence, which no user can act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def _traced(trained: TrainedRun) -> torch.export.ExportedProgram:
    inputs = trained.example_inputs()
    if trained.condition.factor:  # The tracer would take a side of 1, at a network's narrowest, for a constant.
        inputs = inputs[0], inputs[1].new_zeros(*inputs[1].shape[:2], 259, 323)
    with _explained("torch.export cannot trace this generator with a dynamic batch"):
        free = [dict.fromkeys((0, 2, 3) if x.ndim == 4 else (0,), torch.export.Dim.DYNAMIC) for x in inputs]
        program = torch.export.export(trained.generator, inputs, dynamic_shapes=free)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in WHERE_FROM:
                node.meta.pop(key, None)
    return program


def _class_names(trained: TrainedRun) -> dict[str, str]:
    """The file takes classes, or heads, by number, and this list gives each number's class."""
    names, condition = trained.shapes.classes, trained.condition
    if not names or (choices := condition.choices(trained)) is None:
        return {}
    return {"classes": json.dumps([names[number] for number in condition.classes_of(trained, choices)])}


def _pt2(trained: TrainedRun) -> bytes:
    content = io.BytesIO()
    torch.export.save(_traced(trained), content, extra_files=_class_names(trained))
    return content.getvalue()


def _onnx(trained: TrainedRun) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError("a .onnx file needs fastmcl's extra [onnx]: `pip install onnx onnxscript`")
    if sum(weight.nbytes for weight in trained.generator.state_dict().values()) > LARGEST_ONNX:
        raise UserError("one .onnx file holds at most 2 GiB, and this generator is larger; write a .pt2 file")
    program = _traced(trained)
    inputs = ["noise", trained.condition.input_name] if trained.condition else ["noise"]
    output = "points" if trained.shapes.are_points else "images"
    with _explained("ONNX cannot express this generator"), _quietly():
        exported = torch.onnx.export(
            program, input_names=inputs, output_names=[output], opset_version=OPSET, verbose=False
        )
    assert exported is not None
    graph: Any = exported.model.graph
    for value in (*graph.inputs, *graph.outputs):
        sides = (side if isinstance(side, int) else f"{value.name}_{axis}" for axis, side in enumerate(value.shape))
        value.shape = type(value.shape)(["batch", *[*sides][1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # The exporter's own notes of where each came from.
    exported.model.metadata_props.update(_class_names(trained))
    return exported.model_proto.SerializeToString()


def export_generator(trained: TrainedRun, out: Path) -> None:
    """A `torch.export` or an ONNX file, as `out` says, with a dynamic batch, and any size of input image."""
    require_suffix(out, ".pt2", ".onnx", option="unless it is a folder, --out")
    write_atomically(out, _pt2(trained) if out.suffix.lower() == ".pt2" else _onnx(trained))
