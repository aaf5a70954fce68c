import re
import subprocess
import sys
from pathlib import Path

import pytest

import stoqjax as sx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_importing_changes_nothing_and_loads_nothing_heavy():
    script = """
import sys, jax
before = dict(jax.config.values)
import stoqjax
from jax._src import xla_bridge
assert before.items() <= jax.config.values.items()
assert not xla_bridge.backends_are_initialized()
assert not {"dimod", "dwave", "matplotlib", "cotengra", "networkx"} & set(sys.modules)
assert stoqjax.load("tests/data/version-1.stoq")
assert all(hasattr(stoqjax, name) for name in stoqjax.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        text = "" if path.is_dir() else path.read_text()
        headings = [re.sub(r"[^\w -]", "", h).lower() for h in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    for package in (sx, sx.exact, sx.io, sx.plot, sx.training, sx.dwave):
        assert not set(package.__all__) - listed
