"""The Python examples of the README, the manual and the docstrings."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?s)```python\n(.*?)```")
MODULES = [path for path in sorted(ROOT.glob("stoqjax/**/*.py")) if ">>>" in path.read_text()]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_a_page_s_examples_run_in_order(page, tmp_path, monkeypatch, users_promotion):
    monkeypatch.chdir(tmp_path)
    # There is no cluster to join, and tests/runtime has real processes.
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)
    exec("\n".join(BLOCK.findall(page.read_text())), {"__name__": "example"})


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.stem)
def test_docstrings_are_right(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed
