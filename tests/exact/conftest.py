import pytest

from stoqjax.exact import engine
from stoqjax.runtime.hardware import VARIABLE, hardware


@pytest.fixture
def compiled(monkeypatch):
    """Sends even the smallest concrete machine to XLA."""
    monkeypatch.setattr(engine, "HOST_WORK", -float("inf"))
    monkeypatch.setattr(engine, "HOST_WORK_BESIDE_A_CARD", -float("inf"))


@pytest.fixture
def on_the_card(request):
    """With an accelerator's shapes, machines this small would otherwise stay in NumPy."""
    if not hardware().is_cpu:
        request.getfixturevalue("compiled")


@pytest.fixture
def accelerator(monkeypatch, compiled):
    monkeypatch.setenv(VARIABLE, "accelerator")
