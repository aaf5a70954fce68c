"""Counts of samples, and the limit on what they expand to."""

import numpy as np
from jaxtyping import Int8
from numpy.typing import ArrayLike

from stoqjax.arrays import real_array
from stoqjax.errors import InvalidInput, TooLarge

MAX_BITS = 2**30

_NAMES = {"count", "occurrence", "frequency", "freq", "multiplicity"}


def is_count_name(name: str | None) -> bool:
    word = (name or "").lower().replace(" ", "_").removeprefix("num_").removeprefix("n_")
    return word == "shots" or word.removesuffix("s") in _NAMES


def check_bits(count: float) -> None:
    if count > MAX_BITS:
        raise TooLarge(f"the samples hold more than the limit of {MAX_BITS:,} bits")


def repeated(
    bits: Int8[np.ndarray, "rows bits"], counts: ArrayLike
) -> Int8[np.ndarray, "samples bits"]:
    """Each row as many times as its count says."""
    counts = np.asarray(real_array(counts, "the counts"))
    if counts.shape != (len(bits),):
        raise InvalidInput(f"{len(bits)} rows need as many counts, not shape {counts.shape}")
    if (faulty := ~((counts >= 0) & (counts == np.floor(counts)))).any():
        raise InvalidInput(
            f"counts must be whole numbers, none negative, not {counts[faulty][0]:g}; "
            "multiply probabilities by the number of shots"
        )
    check_bits(counts.clip(max=MAX_BITS + 1).sum() * max(bits.shape[1], 1))
    return np.repeat(bits, counts.astype(np.int64), axis=0)


def check_order(bits: Int8[np.ndarray, "samples bits"], bit_order: str | None) -> None:
    """Bit strings with counts may well be Qiskit's, in whatever file they were put."""
    if bit_order is None and not np.array_equal(bits, bits[:, ::-1]):
        raise InvalidInput(
            "its counts do not say at which end of a string bit 0 is; pass bit_order='qiskit' if "
            "it is last, as Qiskit writes it, or bit_order='plain' if it is first"
        )
