"""Other people's file formats."""

from stoqjax.io.pauli_text import read_paulis
from stoqjax.io.samples import read_samples
from stoqjax.io.uai import read_uai, read_uai_evidence, write_uai, write_uai_evidence

__all__ = [
    "read_paulis",
    "read_samples",
    "read_uai",
    "read_uai_evidence",
    "write_uai",
    "write_uai_evidence",
]
