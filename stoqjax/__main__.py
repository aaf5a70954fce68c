"""`python -m stoqjax`."""

from stoqjax.cli import run

run()
