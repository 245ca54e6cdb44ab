"""The manual's code runs, its links lead somewhere, and the API reference can be written."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import coinstep

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These need a process group, a cluster or a whole race. Other tests run the same calls.
ONLY_PARSED = re.compile(r"distributed|fully_shard|dcp\.|coinstep\.compare\(")


def read(page):
    return page.read_text(encoding="utf-8")


def over_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def readers_own_names():
    """What a snippet may assume that its reader already has."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    libraries = {"torch": torch, "nn": nn, "coinstep": coinstep, "__name__": "__main__"}
    data = {"x": x, "y": y, "loader": [(x, y)] * 2, "loss_fn": nn.functional.mse_loss}
    return libraries | data | {"model": model, "steps": 2, "n": 2}


@over_pages([page for page in PAGES if BLOCK.search(read(page))])
def test_the_code_on_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = readers_own_names()
    for block in BLOCK.finditer(text := read(page)):
        # Padded, so that a traceback gives the line on the page.
        tree = ast.parse("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page))
        if not ONLY_PARSED.search(block[1]):
            exec(compile(tree, str(page), "exec"), names)


@over_pages(PAGES)
def test_each_link_within_the_project_leads_to_a_file(page):
    prose = re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@over_pages(PAGES)
def test_each_link_to_a_section_leads_to_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", read(page)):
        headings = re.findall(r"^#+ (.*)", read(page.parent / (file or page.name)), re.MULTILINE)
        assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def test_the_reference_has_every_public_name_with_its_arguments_and_example():
    written = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["reference"]()
    headings = re.compile(r"^## `coinstep\.(.+)`$", re.MULTILINE)
    assert {*coinstep.__all__, "keras.COCOB", "keras.Schedule"} <= set(headings.findall(written))
    assert "coinstep.Scheduler(optimizer, curve, last_epoch=-1)" in written
    assert "- `floor`: where each cycle ends, as a fraction of the peak." in written
    assert "```pycon\n>>> curve = CosineDecay(" in written
    assert "### `COCOB.game`" in written
    assert read(ROOT / "docs" / "api.md") == written, "run docs/make_api.py"
