"""Other people's file formats."""

from stoqjax.io.models import read_model
from stoqjax.io.operators import from_netket, from_qiskit
from stoqjax.io.pauli_text import read_paulis
from stoqjax.io.samples import read_samples
from stoqjax.io.uai import read_uai, read_uai_evidence, write_uai, write_uai_evidence
from stoqjax.machines.labelled_rows import LabelledRows

__all__ = [
    "LabelledRows",
    "from_netket",
    "from_qiskit",
    "read_model",
    "read_paulis",
    "read_samples",
    "read_uai",
    "read_uai_evidence",
    "write_uai",
    "write_uai_evidence",
]
