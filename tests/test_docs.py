import re
from pathlib import Path

import pytest

from fastmcl.config_files import DEFAULTS, load_config, presets, toml_value

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_settings_page_has_every_key_with_its_default():
    rows = re.findall(
        r"^\| `(\S+)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert dict(rows) == {key: toml_value(value) for key, value in DEFAULTS.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_settings_and_presets_exist(page):
    text = page.read_text(encoding="utf-8")
    assert [link for link in re.findall(r"\]\(([^)#:]+)[#)]", text) if not (page.parent / link).exists()] == []
    assert set(re.findall(r"--set (\w+\.\w+)", text)) <= DEFAULTS.keys()
    assert set(re.findall(r"fastmcl train ([a-z][\w-]+)\s", text)) <= presets().keys()


def test_the_snippets_run(fastmcl, tiny):
    fastmcl("train", *tiny, "--out", "runs/mine", "--steps", 1)
    for page in ("docs/loss.md", "docs/runs.md"):
        (snippet,) = blocks(page, "python")
        exec(snippet, {})
    Path("mine.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert load_config("mine.toml").model.heads == 20
