"""The search for launch settings, with a made-up clock and made-up times, and its checks in the interpreter."""

import importlib.util
import json
import os
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch

from fastmcl.bench.loss import Shape
from fastmcl_kernels import adam
from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS

needs_interpreter = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
spec = importlib.util.spec_from_file_location("tune_kernels", Path(__file__).parents[2] / "bench" / "tune_kernels.py")
tune = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tune)
TABLE, CPU = Path("table.json"), torch.device("cpu")
FASTEST = LAUNCH_SETTINGS["low_pass"] | {"block": 4096, "tile_rows": 16, "warps": 2}


def search(cost, fault=lambda settings: None, seconds=1000):
    """Each timing takes a second."""
    timed = []

    def timing(name, settings):
        timed.append(settings)
        return cost(settings)

    found = tune.Search(TABLE, lambda _, every: [*map(fault, every)], timing, lambda: len(timed) < seconds)
    return found, found.run(["low_pass"]), timed


def distance(settings):
    return 1 + sum(value != FASTEST[key] for key, value in settings.items())


def written():
    return json.loads(TABLE.read_bytes())


def test_every_entry_of_the_table_is_searched():
    assert tune.ENTRIES.keys() == LAUNCH_SETTINGS.keys()
    assert all(entry.choices.keys() <= LAUNCH_SETTINGS[name].keys() for name, entry in tune.ENTRIES.items())


def test_the_fastest_settings_are_written_and_not_put_to_use():
    _, unsettled, _ = search(distance)
    assert written() == LAUNCH_SETTINGS | {"low_pass": FASTEST} != LAUNCH_SETTINGS and unsettled == []


def test_noise_leaves_the_table_as_it_ships():
    search(lambda settings: 100 + 0.3 * distance(settings))
    assert TABLE.read_bytes() == (files("fastmcl_kernels") / "launch_settings.json").read_bytes()


def test_wrong_settings_are_never_timed():
    _, _, timed = search(distance, lambda settings: "wrong" if settings["warps"] == 2 else None)
    assert written()["low_pass"]["block"] == 4096 and all(settings["warps"] != 2 for settings in timed)


def test_present_settings_that_are_wrong_are_reported():
    found, _, timed = search(distance, lambda settings: "wrong")
    assert found.unsound == ["low_pass"] and timed == []


def test_the_search_stops_on_time_with_its_best_so_far():
    _, unsettled, timed = search(distance, seconds=5)
    assert unsettled == ["low_pass"] and len(timed) <= 5 + 2
    assert distance(written()["low_pass"]) < distance(LAUNCH_SETTINGS["low_pass"])


def test_a_search_that_is_killed_leaves_its_best_so_far():
    def until_killed(settings):
        if settings["tile_rows"] == 16:
            raise KeyboardInterrupt
        return distance(settings)

    with pytest.raises(KeyboardInterrupt):
        search(until_killed)
    assert written()["low_pass"]["block"] == 4096


SMALL = {
    "norm_forward": tune.norm_entry([((6, 40, 7, 7), 2)], backward=False),
    "norm_backward": tune.norm_entry([((6, 40, 7, 7), 2)], backward=True),
    "low_pass": tune.filter_entry([(1, 3, 10, 10)]),
    "adam": tune.Entry(tune.ENTRIES["adam"].choices, lambda device: [], tune.ENTRIES["adam"].pairs),
    **{name: tune.loss_entry(Shape(8, 8, 40, 3, "bf16")) for name in tune.ENTRIES if name.endswith("few_rows")},
}


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize("pick", [min, max])
@pytest.mark.parametrize("name", SMALL)
def test_the_extreme_choices_give_the_right_values(name, pick, monkeypatch):
    settings = LAUNCH_SETTINGS[name] | {key: pick(values) for key, values in tune.ENTRIES[name].choices.items()}
    monkeypatch.setitem(tune.ENTRIES, name, SMALL[name])
    assert tune.fault(name, settings, CPU) is None


@needs_interpreter
def test_a_candidate_with_wrong_values_is_refused(monkeypatch):
    right = adam.launch_adam

    def wrong_at_4096(state, slots, *arguments, **options):
        is_wrong = len(state.weights) == 4096 * len(state.steps)
        right(state, [slot._replace(size=slot.size - 9 * is_wrong) for slot in slots], *arguments, **options)

    monkeypatch.setattr(adam, "launch_adam", wrong_at_4096)
    monkeypatch.setitem(tune.ENTRIES, "adam", SMALL["adam"])
    assert tune.fault("adam", {"block": 1024, "warps": 8}, CPU) is None
    assert "is off by" in tune.fault("adam", {"block": 4096, "warps": 8}, CPU)
