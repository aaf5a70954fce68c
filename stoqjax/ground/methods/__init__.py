"""The ways to measure a ground state. A new one takes a file here, and a line in `METHODS`."""

from stoqjax.ground.methods.contraction import Contraction
from stoqjax.ground.methods.diagonalisation import Diagonalisation
from stoqjax.ground.methods.matrix_products import MatrixProducts
from stoqjax.ground.methods.protocol import Method
from stoqjax.ground.methods.walkers import Walkers
from stoqjax.ground.methods.world_lines import WorldLines

WORLD_LINES = WorldLines()
# Of two with equal forecasts, the earlier is tried first.
METHODS: list[Method] = [
    Diagonalisation(),
    Contraction(),
    MatrixProducts(),
    WORLD_LINES,
    Walkers(WORLD_LINES),
]
