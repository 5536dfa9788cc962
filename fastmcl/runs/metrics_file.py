"""metrics.jsonl: a run's history, a line for each log."""

import json
import os
from pathlib import Path
from typing import Any

from fastmcl.files import explaining, write_atomically

IN_EVERY_RECORD = ("step", "seconds", "ms_per_step", "images_per_second")


def _parsed(line: bytes) -> Any:
    """None for a line that a kill tore, or for the noise that a power cut can leave."""
    try:
        return json.loads(line)
    except ValueError:
        return None


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), int | float) for key in IN_EVERY_RECORD)


def _lines(path: Path) -> list[bytes]:
    with explaining("read", path):
        return path.read_bytes().splitlines() if path.exists() else []


def read_records(path: Path) -> list[dict[str, Any]]:
    """The lines that a run wrote whole. Any that a user added are passed over."""
    return [value for value in map(_parsed, _lines(path)) if _is_record(value)]


def append_record(path: Path, record: dict[str, Any]) -> None:
    with explaining("write", path), path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def add_scores(path: Path, step: int, scores: dict[str, Any]) -> None:
    """Put them in the step's line, which was written first so that a kill during the scoring cannot lose it."""
    lines = _lines(path)
    for index in reversed(range(len(lines))):
        if _is_record(record := _parsed(lines[index])):
            if record["step"] == step:
                lines[index] = json.dumps(record | {"scores": scores}).encode()
            else:  # The step's own line is lost.
                timings = {key: record[key] for key in IN_EVERY_RECORD}
                lines.append(json.dumps(timings | {"step": step, "scores": scores}).encode())
            break
    write_atomically(path, b"".join(line + b"\n" for line in lines))


def sync(path: Path) -> None:
    with explaining("write", path), path.open("a") as file:
        os.fsync(file.fileno())


def cut_back(path: Path, step: int, undone: Path) -> None:
    """Move the records after `step`, and the lines that are not JSON, to the end of the file `undone`."""
    kept, cut = [], []
    for line in _lines(path):
        value = _parsed(line)
        if value is None or (_is_record(value) and value["step"] > step):
            cut.append(line + b"\n")
        else:
            kept.append(line + b"\n")
    if cut:
        with explaining("write", undone), undone.open("ab") as file:
            file.writelines(cut)
    write_atomically(path, b"".join(kept))
