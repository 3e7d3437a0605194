"""Runs every Python example of the README and the manual, and follows their links."""

import logging
import os
import re
import sys
import types
from pathlib import Path

import pytest

import gpu_shuffle as gs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?P<before>.*)\n```python\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
NOT_RUN = re.compile(r"<!-- not run: \w.* -->")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    """Each block, compiled with the page's own line numbers, and whether it is to be run."""
    text = "\n" + page.read_text()
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"^\s*```py", text, re.MULTILINE)), "Open a block with an unindented ```python"
    for block in blocks:
        code = "\n" * (text.count("\n", 0, block.start("code")) - 1) + block["code"]
        yield compile(code, str(page), "exec"), not NOT_RUN.fullmatch(block["before"].strip())


@every_page
def test_examples_run(page, tmp_path, monkeypatch):
    # A real module, since dataclasses and pickle look up the one that a class was defined in.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    environment, level = dict(os.environ), logging.getLogger("gpu_shuffle").level
    try:
        for code, runs in examples(page):
            if runs:
                exec(code, vars(module))
    finally:
        vars(module).clear()
        logging.getLogger("gpu_shuffle").setLevel(level)
        os.environ.clear()
        os.environ.update(environment)


@every_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = [link.partition("#")[0] for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    members = [name for name in dir(gs.Loader) if not name.startswith("_")]
    assert [name for name in [*gs.__all__, *members] if not re.search(rf"`(loader\.)?{name}\b", reference)] == []


@every_page
def test_source_files_that_are_named_exist(page):
    packages = "|".join(path.name for path in (ROOT / "gpu_shuffle").iterdir() if path.is_dir())
    named = re.findall(rf"`((?:{packages})/[\w/]*(?:\.py|\.cu)?)`", page.read_text())
    assert [path for path in named if not (ROOT / "gpu_shuffle" / path).exists()] == []
