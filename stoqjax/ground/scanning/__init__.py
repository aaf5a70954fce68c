"""`measure` at each point of a grid: the workers, the table, disorder averages and crossings."""

from stoqjax.ground.scanning.crossings import Crossing
from stoqjax.ground.scanning.result import Scan
from stoqjax.ground.scanning.scans import scan

__all__ = ["Crossing", "Scan", "scan"]
