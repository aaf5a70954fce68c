"""Figures of scans hold the table's numbers, and users' names as plain text."""

import numpy as np
import pytest

import stoqjax as sx
from stoqjax.ground.scanning.result import ScanPoint

FIELDS = (2.0, 0.0, 3.0, 0.5)


def point(L, h):
    if (L, h) == (8, 3.0):
        return ScanPoint({}, None, "on purpose")
    found = sx.Measurement({"$U^$": sx.Estimate(L * (1 - h), 0.01)}, "chains", {}, 0)
    return ScanPoint({"n_sites": L}, found)


SCAN = sx.Scan(
    {"h": FIELDS, "_L": (4, 8)}, None, tuple(point(L, h) for h in FIELDS for L in (4, 8)), (), ""
)


def test_curves_and_their_crossing():
    ax = sx.plot.crossing(SCAN)
    ax.figure.canvas.draw()
    np.testing.assert_allclose(ax.containers[0][0].get_xydata().T, [[0, 0.5, 2, 3], [4, 2, -4, -8]])
    assert {text.get_text() for text in ax.get_legend().texts} == {" _L = 4", " _L = 8", "failed"}
    assert "Crossing at h = 1.00" in ax.get_title("left")
    across = sx.plot.curves(SCAN, lambda v: 2 * v["$U^$"], along="_L")
    np.testing.assert_allclose(across.containers[1][0].get_xydata(), [[4, 8], [8, 16]])


def test_structure_factors_along_a_line_and_over_a_plane():
    q = np.pi * np.moveaxis(np.indices((3, 4)), 0, -1)
    values = sx.Estimate(np.arange(12.0).reshape(3, 4), np.full((3, 4), 0.1))
    mesh = sx.plot.structure_factor(q, values).collections[0]
    np.testing.assert_allclose(mesh.get_array(), values.value)
    np.testing.assert_allclose(mesh.get_coordinates()[-1, -1], [2.5, 3.5])
    line = sx.plot.structure_factor(q[1, ::-1], values.value[1]).lines[0]
    np.testing.assert_allclose(line.get_xydata().T, [[0, 1, 2, 3], [7, 6, 5, 4]])
    with pytest.raises(sx.InvalidInput, match="for each value"):
        sx.plot.structure_factor(q[0], values)
