import json

import pytest

from tests.dwave.helpers import random_rbm


@pytest.fixture
def rbm():
    return random_rbm(4, 3)


@pytest.fixture
def recorded(reference_data):
    return json.loads((reference_data / "dwave/solver/Advantage2_system1.5.json").read_text())


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds of each back-off, none of which is really waited."""
    seconds = []
    monkeypatch.setattr("stoqjax.dwave.adapter.transport.sleep", seconds.append)
    return seconds
