"""The one guard on what a command writes: never an input, and never a file that a run keeps, under any name."""

import os
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

from fastmcl.config import Config
from fastmcl.config.load import read_settings
from fastmcl.config.schema import keys_marked
from fastmcl.config.values import NAME_OR_PATH
from fastmcl.data.cache import cache_folder
from fastmcl.errors import UserError
from fastmcl.files import explaining, nearest_existing
from fastmcl.runs.checkpoint import is_checkpoint
from fastmcl.runs.folder import RunFolder, is_shared
from fastmcl.runs.shared import WEIGHTS

Input = str | PathLike[str] | None
NEVER_DATA = (".html", ".pt2")
NAMES_AN_INPUT = ("data.path", "data.target", "train.init_from")


def _real(path: str | PathLike[str]) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))


def _spellings(path: Path) -> set[Path]:
    """As typed, with its folders' links followed, and with its own link followed too. A run may own any of them."""
    return {Path(os.path.normpath(path.absolute())), _real(path.parent) / path.name, _real(path)}


def _runs_above(path: Path) -> Iterator[RunFolder]:
    for folder in map(RunFolder, path.parents):
        with suppress(PermissionError):
            if folder.is_run():
                yield folder


def _files_in(folder: Path) -> Iterator[Path]:
    """Through links, and each folder once."""
    seen: set[Path] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(_real(parent))
        folders[:] = [name for name in folders if _real(Path(parent, name)) not in seen]
        yield from (Path(parent, name) for name in files)


def _same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return _real(first) == _real(second)


def _check_writable(out: Path) -> None:
    if out.exists() and not (out.is_file() or out.is_dir()):
        raise UserError(f"cannot write {out}: it is not an ordinary file")
    folder = nearest_existing(out if out.is_dir() else out.parent)
    if not folder.is_dir():
        raise UserError(f"cannot write {out}: {folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"cannot write {out}: there is no permission to write in {folder}")


def _check_not_kept(out: Path) -> None:
    for spelling in _spellings(out):
        for run in _runs_above(spelling):
            if run.keeps(spelling):
                raise UserError(f"{out} belongs to the run {run.path}; write somewhere else")
    if is_checkpoint(out):
        raise UserError(f"{out} is a checkpoint; write somewhere else")


def _check_not_in_set(out: Path, folder: Path) -> None:
    """A file added to a dataset changes it, and its runs could no longer be resumed."""
    is_results = out.suffix.lower() == ".json" and out.name.lower() != "dataset.json" and not out.exists()
    if is_results or out.suffix.lower() in NEVER_DATA:
        return
    for spelling in _spellings(out):
        if spelling.is_relative_to(folder):
            if any(run.path.is_relative_to(folder) for run in _runs_above(spelling)):
                return  # A run's folder is no part of the dataset around it.
            raise UserError(f"{out} lies in {folder}, which is an input; write outside it")
    if out.is_file() and (name := next((file for file in _files_in(folder) if _same_file(out, file)), None)):
        raise UserError(f"{out} would overwrite the data itself: it is {name}; write somewhere else")


def _check_not_input(out: Path, given: Path) -> None:
    if _same_file(out, given):
        raise UserError(f"{out} would overwrite the data itself, or another input: it is {given}; write somewhere else")
    if not given.is_dir():
        return
    run = RunFolder(given)
    if not run.is_run():
        _check_not_in_set(out, given)
    elif out.is_file() and any(run.keeps(file) and _same_file(out, file) for file in _files_in(given)):
        raise UserError(f"{out} belongs to the run {given}; write somewhere else")


def check_output(out: Path | None, *inputs: Input) -> None:
    """Raise a UserError unless writing the file or folder `out` is possible and destroys nothing.

    `inputs` are the files and folders that the command reads. Those that are None or empty are passed over.
    """
    if out is None:
        return
    with explaining("write", out):
        _check_writable(out)
        _check_not_kept(out)
        for given in inputs:
            if given:
                _check_not_input(out, _real(given))


def run_inputs(path: Path, config: Config | None = None) -> list[Input]:
    """A run or a checkpoint, with all that its settings name, whether or not this command reads them."""
    inputs: list[Input] = [path / WEIGHTS if is_shared(path) else path]
    stated = [] if config is None else [config.flat()]
    whole = _real(path)
    for run in (RunFolder(whole), *_runs_above(whole)):
        if run.is_run() and run.config_file.is_file():
            inputs.append(run.path)
            with suppress(UserError):  # A checkpoint can be used when the run's config.toml is broken.
                stated.append(read_settings(run.config_file))
    for settings in stated:
        named = (settings.get(key) for key in (*NAMES_AN_INPUT, *keys_marked(NAME_OR_PATH)))
        names = (name for value in named for name in (value if isinstance(value, list) else [value]))
        inputs += [name for name in names if isinstance(name, str) and name and _real(name).exists()]
        cache = _real(cache_folder(str(settings.get("data.cache", ""))))
        if not Path.cwd().is_relative_to(cache):
            inputs.append(cache)
    return list(dict.fromkeys(inputs))
