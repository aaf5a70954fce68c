"""Binary quadratic models as dimod saves them, in binary and in JSON, and in bqpjson.

dimod's own loaders trust the sizes and indices in a file. These check them first.
"""

import io
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from stoqjax.errors import InvalidInput
from stoqjax.machines import BoltzmannMachine, Ising
from stoqjax.machines.pairwise import finite_array
from stoqjax.machines.topology import check_node_count, index_rows

MAX_BQM_BYTES = 2**30
_MAGIC = b"DIMODBQM"


def machine_of(
    vartype: str,
    labels: Sequence[Hashable],
    biases: ArrayLike,
    edges: Int[np.ndarray, "edges 2"],
    couplings: ArrayLike,
    offset: float,
) -> Ising | BoltzmannMachine:
    import dimod

    from stoqjax.dwave import from_bqm

    linear = finite_array(biases, "the linear biases", ndim=1)
    quadratic = finite_array(couplings, "the quadratic biases", ndim=1)
    if not len(labels) == len(set(labels)) == len(linear) or len(edges) != len(quadratic):
        raise InvalidInput("it must list each variable once, and a bias for each variable and pair")
    rows, columns = index_rows(edges, len(linear), "interaction {}".format, "variable").T.copy()
    bqm = dimod.BinaryQuadraticModel.from_numpy_vectors(
        linear,
        (rows, columns, quadratic),
        float(offset),
        dimod.Vartype[vartype],
        variable_order=labels,
    )
    return from_bqm(bqm)


def parse_bqm(content: bytes) -> Ising | BoltzmannMachine:
    """What `BinaryQuadraticModel.to_file` writes, in versions 1 and 2."""
    from dimod.serialization.fileview import VariablesSection, read_header
    from dimod.variables import iter_deserialize_variables

    if not content.startswith(_MAGIC):
        raise InvalidInput("of dimod's models only a BinaryQuadraticModel can be read; convert it")
    file = io.BytesIO(content)
    header, version = read_header(file, _MAGIC)
    if version >= (3, 0):
        raise InvalidInput(f"dimod's format {version[0]} is newer than 2; save it with version=2")
    n_nodes, n_edges = header["shape"]
    check_node_count(n_nodes)

    def take(count: int, fields: list[tuple[str, str]]) -> np.ndarray:
        size = count * np.dtype(fields).itemsize
        if not 0 <= size <= len(content) - file.tell():
            raise InvalidInput(f"it is too short for {n_nodes:,} variables and {n_edges:,} pairs")
        return np.frombuffer(file.read(size), fields)

    bias = ("bias", header["dtype"])
    offset = take(1, [bias])["bias"][0]
    nodes = take(n_nodes, [("start", header["ntype"]), bias])
    ends = take(2 * n_edges, [("neighbour", header["itype"]), bias])
    degrees: np.ndarray = np.diff(nodes["start"].astype(np.int64), append=len(ends))
    if degrees.min(initial=0) < 0 or degrees.sum() != len(ends):
        raise InvalidInput("its lists of neighbours are damaged")
    owners = np.repeat(np.arange(n_nodes), degrees)
    is_lower = ends["neighbour"] < owners  # Each pair is listed at both of its ends.
    if is_lower.sum() != n_edges:
        raise InvalidInput("its lists of neighbours are damaged")
    edges = np.stack([ends["neighbour"][is_lower], owners[is_lower]], axis=1)
    labels: Iterable[Hashable] = range(n_nodes)
    if named := header["variables"]:
        is_inline = version < (2, 0)
        labels = iter_deserialize_variables(named) if is_inline else VariablesSection.load(file)
    quadratic = ends["bias"][is_lower]
    return machine_of(header["vartype"], list(labels), nodes["bias"], edges, quadratic, offset)


def of_serializable(document: dict[str, Any]) -> Ising | BoltzmannMachine:
    """What `BinaryQuadraticModel.to_serializable` returns."""
    from dimod.variables import iter_deserialize_variables

    return machine_of(
        document["variable_type"],
        list(iter_deserialize_variables(document["variable_labels"])),
        document["linear_biases"],
        np.stack([document["quadratic_head"], document["quadratic_tail"]], axis=1),
        document["quadratic_biases"],
        document["offset"],
    )


def of_bqpjson(document: dict[str, Any]) -> Ising | BoltzmannMachine:
    """The format of the D-Wave instance generator. `scale` multiplies the whole energy."""
    labels, scale, pairs = document["variable_ids"], document["scale"], document["quadratic_terms"]
    place = {label: position for position, label in enumerate(labels)}
    linear = np.zeros(len(labels))
    for term in document["linear_terms"]:
        linear[place[term["id"]]] += term["coeff"]
    edges = np.array([(place[term["id_tail"]], place[term["id_head"]]) for term in pairs])
    return machine_of(
        {"spin": "SPIN", "boolean": "BINARY"}[document["variable_domain"]],
        labels,
        scale * linear,
        edges.reshape(-1, 2),
        float(scale) * np.array([term["coeff"] for term in pairs], float),
        float(scale) * float(document["offset"]),
    )
