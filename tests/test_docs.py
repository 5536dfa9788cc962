import re
import runpy
import tomllib
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import pytest
from api.networks import Body, Generator

import fastmcl as package
from fastmcl.config.load import OPEN_TABLES, presets, toml_value
from fastmcl.config.resolve import load_config
from fastmcl.config.schema import defaults
from helpers.commands import blobs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_settings_page_has_every_key_with_its_default():
    rows = re.findall(r"^- `(\S+?)=(.*?)`: ", (ROOT / "docs/settings.md").read_text(encoding="utf-8"), re.MULTILINE)
    tables = {table.removesuffix("."): {} for table in OPEN_TABLES}
    assert dict(rows) == {key: toml_value(value) for key, value in (defaults() | tables).items()}


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_settings.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == page, "run `make settings`"


def test_the_api_page_has_every_event_and_every_argument():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    events = [name for name in vars(package.Callback) if name.startswith("on_")]
    arguments = [*signature(package.train).parameters, *list(signature(package.register_model).parameters)[1:]]
    assert [name for name in events + arguments if not re.search(f"`{name}[`(=]", text)] == []


def test_the_api_pages_snippets_run(monkeypatch):
    def briefly(*arguments, settings, **options):
        small = {"data.size": 8, "model.width": 4, "train.batch": 4, "train.latent_batch": 4, "eval.count": 200}
        kind = {} if "model.kind" in settings else {"model.kind": "image-mlp"}
        return train(*arguments, settings=settings | small | kind | {"train.steps": 1}, display=False, **options)

    train, spec = package.train, SimpleNamespace(latent=100, shape=(3, 8, 8), classes=0)
    monkeypatch.setattr(package, "train", briefly)
    names = {"MyGenerator": lambda latent: Generator(spec), "MyDiscriminatorBody": lambda: Body(spec)}
    names |= {"dataset": blobs(200, 8, 3)[0], "__name__": "snippet"}
    for snippet in blocks("docs/api.md", "python"):
        exec(snippet, names)
    assert len(names["images"]) == 16 and "fit.loss" in names["run"].metrics[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_settings_and_presets_exist(page):
    text = page.read_text(encoding="utf-8")
    assert [link for link in re.findall(r"\]\(([^)#:]+)[#)]", text) if not (page.parent / link).exists()] == []
    assert set(re.findall(r"--set (\w+\.\w+)", text)) <= defaults().keys()
    assert set(re.findall(r"fastmcl train ([a-z][\w-]+)\s", text)) <= presets().keys()


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall("^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_linked_sections_exist(page):
    links = re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    assert [(file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in ROOT.glob("docs/*.md")) <= 17_000


def test_the_snippets_run(fastmcl, tiny):
    fastmcl("train", *tiny, "--out", "runs/mine", "--steps", 1)
    for page in ("docs/loss.md", "docs/generating.md"):
        (snippet,) = blocks(page, "python")
        exec(snippet, {})
    Path("mine.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert load_config("mine.toml").model.heads == 20


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent.relative_to(ROOT) for path in [*ROOT.glob("fastmcl/**/*.py"), *ROOT.glob("configs/**/*.toml")]
    }
    assert {".".join(folder.parts).replace("configs", "fastmcl_configs") for folder in folders} <= set(listed)
