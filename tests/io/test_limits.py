import subprocess
import sys
from pathlib import Path

import pytest

import stoqjax as sx


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_input_past_every_limit_is_refused_with_little_memory(tmp_path):
    script = Path(__file__).with_name("oversized.py")
    subprocess.run([sys.executable, script], check=True, cwd=tmp_path, timeout=120)


def test_a_table_stops_at_the_limit_on_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("stoqjax.io.samples.counts.MAX_BITS", 1000)
    monkeypatch.setattr("stoqjax.io.samples.table.MAX_BITS", 1000)
    (tmp_path / "shots").write_text("0101\n" * 250)
    assert sx.io.read_samples(tmp_path / "shots").shape == (250, 4)
    (tmp_path / "shots").write_text("0101\n" * 251)
    with pytest.raises(sx.TooLarge, match="1,000 bits"):
        sx.io.read_samples(tmp_path / "shots")
