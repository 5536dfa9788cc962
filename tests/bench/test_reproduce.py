import json
import re
import signal
import statistics
from pathlib import Path

import numpy as np
import pytest

from fastmcl.bench.reproduce.experiments import PAPERS, read_experiments
from fastmcl.bench.reproduce.plan import Choices
from fastmcl.bench.reproduce.run import Reproduction
from fastmcl.config.load import presets
from fastmcl.config.resolve import load_config
from fastmcl.engine.engine import Engine
from fastmcl.run import Run
from helpers.commands import TINY, blobs, last_checkpoint, settings

BENCH = Path(__file__).parents[2] / "bench"
MINE = """
[quick]
scores = ["distance", "modes_covered"]
reduced = { seeds = 2, model.width = 4, train.steps = 6, eval.count = 20, engine.device = "cpu" }
variants."one | <b>" = { preset = "ring", model.heads = 1, paper.quick = ["1.50"] }
variants.many = { preset = "ring", sweep.model.heads = [1, 3] }
variants.theirs = { quoted = true, paper.quick = ["2.5", "7"] }
"""
BRIEF = {"train.steps": 2, "eval.count": 20, "eval.features": "pixels", "engine.device": "cpu"}


def results(name, out="runs/reproduce"):
    return json.loads(Path(out, name, "results.json").read_bytes())


def reproduction(source, name, **choices):
    return Reproduction(read_experiments(source), name, Choices(**choices), Path("out"))


def test_every_table_and_figure_is_listed_by_its_number(fastmcl):
    for paper, tables, figures in (("mcl-gan", 13, 14), ("lcnn-gan", 1, 16)):
        expected = [f"table-{n + 1}" for n in range(tables)] + [f"figure-{n + 1}" for n in range(figures)]
        assert list(read_experiments(paper).experiments) == expected and paper not in presets()
    listing = fastmcl("reproduce").out
    assert "figure-16" in listing and "table-13" in listing


@pytest.mark.parametrize("source", [*PAPERS, *map(str, sorted(BENCH.glob("*.toml")))], ids=lambda s: Path(s).stem)
def test_every_variant_has_valid_settings_at_every_scale(source):
    found = read_experiments(source)
    for name, experiment in found.experiments.items():
        if source in PAPERS and not experiment.variants:
            assert (source, name) == ("mcl-gan", "figure-1")
            continue
        assert found.scales(name) == ["reduced", "full"] if source in PAPERS else found.scales(name)
        for scale in found.scales(name):
            rows = reproduction(source, name, scale=scale).rows
            if source in PAPERS:
                assert all(row.config(0).loss.beta_load == 0 for row in rows if row.seeds)
                assert all(len(row.paper) == len(experiment.scores) * name.startswith("table") for row in rows)


def test_tables_share_their_runs_and_variants_do_not():
    def names(name, scale="full", **choices):
        return {row.variant: row.run_name(0) for row in reproduction("mcl-gan", name, scale=scale, **choices).rows}

    first, seventh = (names(name, sets=["mnist"]) for name in ("table-1", "table-7"))
    assert first["GAN, MCL-GAN, m = 10"] == seventh["MCL-GAN, m = 10"] and len(set(first.values())) == len(first) == 20
    assert names("table-7", sets=["mnist"], data=["elsewhere"], settings={"eval.features": "pixels"}) == seventh
    assert not set(names("table-7", "reduced", sets=["mnist"]).values()) & set(seventh.values())
    assert names("table-6", sets=["cat-to-dog"]) == names("table-6", sets=["dog-to-cat"])


def test_a_variant_has_its_own_seeds_and_settings_at_a_scale(fastmcl):
    Path("mine.toml").write_text(
        MINE + 'variants.brief = { preset = "ring", reduced = { seeds = 1, train.steps = 2 } }'
    )
    out = fastmcl("reproduce", "mine.toml", "quick", "--variant", "many", "--variant", "brief").out
    steps = [[run["scores"]["step"] for run in row["runs"]] for row in results("mine-quick-reduced")["rows"]]
    assert steps == [[6, 6], [6, 6], [2]] and "Up to 2 seeds" in out


def test_it_stops_continues_and_reports_each_figure_beside_the_papers(fastmcl, monkeypatch):
    Path("mine.toml").write_text(MINE)
    step, taken = Engine.step, []

    def counted_step(engine):
        taken.append(engine.steps_done)
        if len(taken) == 9:
            signal.raise_signal(signal.SIGTERM)
        step(engine)

    monkeypatch.setattr(Engine, "step", counted_step)
    assert "stopped at step 3" in fastmcl("reproduce", "mine.toml", "quick", status=75).out
    assert not results("mine-quick-reduced")["finished"]
    out = fastmcl("reproduce", "mine.toml", "quick", "--json", "copy.json").out
    found = results("mine-quick-reduced")
    assert taken == [*range(6)] * 4 and found["finished"] and found == json.loads(Path("copy.json").read_bytes())

    one, same, three, theirs = found["rows"]
    assert one["runs"] == same["runs"] and three["variant"] == "many, heads = 3" and theirs["runs"] == []
    runs = [Run(Path("runs/reproduce/runs", run["run"]), "cpu", warn=print) for run in three["runs"]]
    assert [(run.config.train.seed, run.config.model.heads) for run in runs] == [(0, 3), (1, 3)]
    assert three["runs"][1]["scores"]["distance"] == runs[1].evaluate()["distance"]
    page = Path("runs/reproduce/mine-quick-reduced/results.md").read_text()
    cells = next(line for line in page.splitlines() if line.startswith(r"| one \| \<b\> |")).split(" | ")
    distances = [run["scores"]["distance"] for run in one["runs"]]
    expected = statistics.mean(distances), statistics.stdev(distances)
    assert [*map(float, cells[1].split(" ± "))] == pytest.approx(expected, abs=0.006) and cells[2] == "1.50"
    assert "| theirs | – | 2.5 | – | 7 |" in page and "1.50" in out and cells[1] in out

    monkeypatch.setattr(Run, "evaluate", None)
    fastmcl("reproduce", "mine.toml", "quick", "--seeds", 1, "--seed", 1, "--variant", "many")
    assert results("mine-quick-reduced")["rows"][1]["runs"] == three["runs"][1:] and len(taken) == 24


def test_a_small_set_gets_the_settings_that_train_would_derive(fastmcl):
    variants = 'variants.quick = { preset = "cifar10", sweep.optimizer.orthogonalise = ["all", "auto"] }'
    Path("mine.toml").write_text(f'[few]\nscores = ["distance"]\nreduced = {{ seeds = 1 }}\n{variants}')
    np.save("few.npy", blobs(20)[0])
    fastmcl("reproduce", "mine.toml", "few", *settings(TINY | BRIEF), "--data", "few.npy")
    rows = results("mine-few-reduced")["rows"]
    saved = [load_config(Path("runs/reproduce/runs", row["runs"][0]["run"], "config.toml")) for row in rows]
    assert [config.optimizer.orthogonalise for config in saved] == ["all", "none"]
    assert rows[1]["settings"]["optimizer.orthogonalise"] == "none"


def test_other_data_under_the_same_name_is_refused(fastmcl):
    command = ["reproduce", "mcl-gan", "table-13", "--variant", "DCGAN", *settings(TINY | BRIEF), "--data"]
    for seed in (0, 1):
        np.save(f"{seed}.npy", blobs(20, seed=seed)[0])
    assert "0.4412" in fastmcl(*command, "0.npy").out
    assert results("mcl-gan-table-13-reduced")["rows"][0]["runs"][0]["scores"]["seconds_per_step"] > 0
    saved = last_checkpoint(next(Path("runs/reproduce/runs").iterdir()))
    before = saved.read_bytes()
    assert "the data differs" in fastmcl(*command, "1.npy", status=2).err and saved.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mcl", "table-1"], "give mcl-gan, lcnn-gan or a TOML file"),
        (["mcl-gan", "table1"], "the nearest is 'table-1'"),
        (["mcl-gan", "figure-1"], "It is a drawing"),
        (["mcl-gan", "table-8", "--scale", "huge"], "--scale must be reduced or full"),
        (
            ["mcl-gan", "table-1"],
            "--data celeba=PATH: CelebA's 202,599 aligned and cropped faces\nOr run only the rest",
        ),
        (["mcl-gan", "table-4", "--data", "yosemite=."], "--data yosemite=PATH --target yosemite=PATH: Yosemite's"),
        (["mcl-gan", "table-7", "--data", "."], "NAME is one of mnist, fashion-mnist"),
        (["mcl-gan", "table-8", "--data", "absent"], "absent does not exist"),
        (["mcl-gan", "table-8", "--data", ".", "--out", "results"], "which is an input"),
        (["mcl-gan", "table-8", "--on", "celeba"], "--on must be one of 'mnist'"),
        (["mcl-gan", "table-2", "--variant", "MGAN"], "has a run"),
        (["mcl-gan", "table-11", "--set", "model.heads=2"], "'m = 5, k = 3' on mnist: loss.experts is 3"),
        (["mcl-gan", "table-8", "--set", "train.seed=2"], "--seed and --seeds"),
    ],
)
def test_a_mistake_is_named_before_any_work(fastmcl, arguments, message):
    assert message in fastmcl("reproduce", *arguments, status=2).err and list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[quick]", "[quick", "is not valid TOML"),
        ("[quick]", '["../quick"]', "should match pattern"),
        ("scores", "score", "quick.score: there is no such field"),
        ('"distance"', '"distanse"', "the nearest is 'distance'"),
        ('"distance"', '"variety"', "needs a judge"),
        ("[quick]", '[quick]\nsets = ["moon"]', "there is no [sets.moon]"),
        ("[quick]", '[quick]\npictures = ["all"]', "a picture is one of"),
        ("[quick]", '[quick]\ncheckpoint = "best"', "needs eval.every"),
        ("[quick]", "[quick]\nsettings.model.heads = 1", "quick: write each setting by its own name"),
        ("[1, 3]", "3", "over a list of values"),
        ("[1, 3]", f"{[1] * 200}, sweep.model.depth = {[1] * 200}", "more than 10,000 runs"),
        ("model.width", "model.wide", "the nearest is 'model.width'"),
        ('preset = "ring", sweep', "sweep", "it needs a preset"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_explained(fastmcl, old, new, message):
    Path("mine.toml").write_text(MINE.replace(old, new))
    assert message in fastmcl("reproduce", "mine.toml", "quick", status=2).err and not Path("runs").exists()


def test_the_docs_example_is_valid():
    (example,) = re.findall(r"```toml\n(.*?)```", (BENCH.parent / "docs/sweeps.md").read_text("utf-8"), re.DOTALL)
    Path("mine.toml").write_text(example)
    assert [row.config(0).model.heads for row in reproduction("mine.toml", "heads").rows] == [1, 5, 10, 20]


def test_a_dry_run_shows_the_papers_figures_and_writes_nothing(fastmcl):
    out = fastmcl("reproduce", "lcnn-gan", "table-1", "--scale", "full", "--dry-run").out
    assert "7.68" in out and "runs: 21;" in out and list(Path().iterdir()) == []


def test_the_results_name_no_path_and_a_stop_does_not_change_them(fastmcl, tmp_path, monkeypatch):
    fastmcl("train", "ring", "--steps", 1, "--set", "model.width=4", "--out", "lovelace")
    Path("lovelace.toml").write_text('base = "ring"')
    Path("mine.toml").write_text(f"""
        [quick]
        scores = ["distance", "generator_loss"]
        reduced = {{ seeds = 1, model.width = 4, train.steps = 6, eval.count = 20, eval.every = 3 }}
        variants.tuned = {{ preset = "{tmp_path}/lovelace.toml", sweep.train.init_from = ["{tmp_path}/lovelace"] }}
    """)
    fastmcl("reproduce", "mine.toml", "quick", "--out", "whole")
    assert not [path for path in Path("whole").glob("*/results.*") if "lovelace" in path.read_text()]
    step = Engine.step

    def stopping(engine):
        step(engine)
        if engine.steps_done == 3:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Engine, "step", stopping)
    for status in (75, 0):
        fastmcl("reproduce", "mine.toml", "quick", "--out", "stopped", status=status)
    whole, stopped = (results("mine-quick-reduced", out)["rows"][0] for out in ("whole", "stopped"))
    assert whole["variant"] == "tuned, init_from = path 1"
    assert stopped["runs"][0]["history"] == whole["runs"][0]["history"] and len(whole["runs"][0]["history"]) == 2
    assert stopped["runs"][0]["scores"]["generator_loss"] == whole["runs"][0]["scores"]["generator_loss"]
