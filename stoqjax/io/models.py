"""`read_model`: the front door to every file of a machine or a Hamiltonian."""

import re
from pathlib import Path
from typing import Any

from stoqjax import storage
from stoqjax.errors import InvalidInput
from stoqjax.io.bare_paulis import LIKE_TERM
from stoqjax.io.bqm_files import MAX_BQM_BYTES, of_bqpjson, of_serializable, parse_bqm
from stoqjax.io.edge_lists import parse_edge_list
from stoqjax.io.pauli_text import parse_paulis
from stoqjax.io.text import (
    File,
    is_json,
    is_zip,
    parse_json,
    parsing,
    read_bytes,
    read_text,
    reading,
    without_comments,
)
from stoqjax.io.uai import UAI_START, parse_uai
from stoqjax.quantum import Hamiltonian

_PAULI_STRING = re.compile(r"\[ *([IXYZ][ \t_]*[0-9]|\])", re.IGNORECASE)
_UNKNOWN = (
    "it is none of these: a file of stoqjax.save, a UAI network (MARKOV or BAYES), a Gset edge "
    "list, a model from dimod (binary, JSON or COO), or Pauli terms such as -1.5 [X0 Z1]"
)


def read_model(path: File, *, vartype: Any = None) -> Any:
    """The machine or the Hamiltonian in a file, whose format is found from its content.

    UAI gives an `HBM`; Gset an `Ising` that is lowest at the maximum cut; dimod's binary, JSON and
    COO files an `Ising` or a `BoltzmannMachine`; and Pauli text, or a sparse list in JSON, a
    `Hamiltonian`. A file of `save` gives what was saved. `vartype` is "SPIN" or "BINARY", for a COO
    file that does not state it.
    """
    suffix = Path(path).suffix.lower()
    with reading(path) as file:
        start = file.peek()
        if start.startswith(b"DIMOD"):
            with parsing("a model of dimod's"):
                found: Any = parse_bqm(read_bytes(file, MAX_BQM_BYTES))
        elif is_zip(start) or suffix == ".stoq":
            found = storage.load(path)
        elif is_json(start):
            document = parse_json(read_text(file))
            with parsing("a model in JSON"):
                found = _of_json(document)
        else:
            text = read_text(file)
            bare = without_comments(text)
            if suffix == ".uai" or UAI_START.search(bare, 0, 1 << 16):
                found = parse_uai(bare, {})
            elif _PAULI_STRING.search(bare):
                found = parse_paulis(bare)
            elif (found := parse_edge_list(text, vartype)) is not None:
                return found
            elif "[" in bare or LIKE_TERM.search(bare[: 1 << 16].replace('"', "")):
                found = parse_paulis(bare)
            else:
                raise InvalidInput(_UNKNOWN)
        if vartype is not None:
            raise InvalidInput("vartype applies only to COO files")
        return found


def _of_json(document: Any) -> Any:
    if isinstance(document, list):
        return Hamiltonian.from_paulis(document)
    if "quadratic_biases" in document:
        return of_serializable(document)
    if "quadratic_terms" in document:
        return of_bqpjson(document)
    raise InvalidInput(_UNKNOWN)
