"""Reads as rows of bits in the machine's order, and in the order of time where that is known."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import dimod
import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from stoqjax.arrays import as_bits
from stoqjax.dwave.reads.diagnostics import QPUDiagnostics
from stoqjax.dwave.reads.energies import Bits, all_nodes, distinct_rows
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines import Ising
from stoqjax.sampling import Samples

MAX_BITS = 2 * 10**9

# Reads that were taken earlier. Arrays and data frames hold bits or spins, a read to a row.
Record: TypeAlias = dimod.SampleSet | Samples | ArrayLike


class Reads(NamedTuple):
    """`series` counts the consecutive rows that came from one copy in one job."""

    bits: Bits
    series: Int[np.ndarray, " series"]
    copies: int = 1
    in_time_order: bool = True


def check_size(reads: float, n_nodes: int) -> None:
    if reads * max(n_nodes, 16) > MAX_BITS:
        raise TooLarge(
            f"{reads:,.0f} reads of {n_nodes:,} nodes are past the limit of {MAX_BITS:.0e} bits, "
            "at 16 or more a read; take fewer at a time"
        )


def as_reads(
    ising: Ising, source: Record, rng: np.random.Generator, *, needs_hidden: bool = True
) -> Reads:
    """From a `SampleSet`, `Samples` or bits. Unless they are needed, the last nodes may lack."""
    fewest = ising.n_nodes if needs_hidden else max(ising.n_visible, 1)
    if isinstance(source, dimod.SampleSet):
        labels = (ising.labels or ())[: max(len(source.variables), fewest)]
        bits, is_timed = sampleset_bits(source, labels, rng)
    else:
        if not isinstance(source, Samples | list | tuple) and np.ndim(source) != 2:
            raise InvalidInput(
                "expected a SampleSet, Samples, or bits of shape (reads, nodes), not "
                f"{source!r:.60}"
            )
        rows = all_nodes(source) if isinstance(source, Samples) else source
        bits = np.asarray(as_bits(rows, "reads"), np.int8)
        if bits.ndim != 2 or not fewest <= bits.shape[1] <= ising.n_nodes:
            remedy = "; this needs the hidden nodes too, so sample with hidden=True"
            raise InvalidInput(
                f"reads must have shape (n, {ising.n_nodes}), visible nodes first, not {bits.shape}"
                + remedy * (bits.shape[1:] == (ising.n_visible,))
            )
        report = getattr(source, "diagnostics", None)
        if isinstance(report, QPUDiagnostics) and report.series.sum() == len(bits) > 1:
            return Reads(bits, report.series, report.copies, report.in_time_order)
        is_timed = not _is_grouped(bits)
        bits = bits if is_timed else rng.permutation(bits)
    if len(bits) < 2:
        raise InvalidInput(f"statistics need at least 2 reads, not {len(bits)}")
    return Reads(bits, np.array([len(bits)]), 1, is_timed)


def sampleset_bits(
    sampleset: dimod.SampleSet, labels: Sequence[Hashable], rng: np.random.Generator
) -> tuple[Bits, bool]:
    """One row for each occurrence, and whether they are in time order. If not they are shuffled."""
    position = {label: at for at, label in enumerate(sampleset.variables)}
    if missing := [label for label in labels if label not in position]:
        raise InvalidInput(
            f"the reads lack {len(missing)} of the variables of to_bqm(machine) that are needed "
            f"here, such as {missing[0]!r}"
        )
    if len(position) > len(labels):
        raise InvalidInput(
            f"the reads have {len(position)} variables and the machine {len(labels)}; unembed "
            "them, or drop the others with dimod.keep_variables"
        )
    record, columns = sampleset.record, [position[label] for label in labels]
    values, counts = record.sample, record.num_occurrences
    is_one = values == 1
    if not np.all(is_one | (values == (-1 if sampleset.vartype is dimod.SPIN else 0))):
        raise InvalidInput(f"the reads hold values that are not {sampleset.vartype.name}")
    if np.any(counts < 0) or np.any(counts != np.floor(counts)):
        raise InvalidInput("num_occurrences must be whole numbers that are not negative")
    check_size(counts.sum(dtype=float), len(labels))
    bits = is_one.view(np.int8)
    if columns != list(range(len(columns))):
        bits = bits.take(columns, axis=1)
    steps = np.diff(record.energy)
    is_sorted = steps.any() and (np.all(steps >= 0) or np.all(steps <= 0))
    if np.all(counts == 1) and not is_sorted and not _is_grouped(bits):
        return bits, True
    return bits[rng.permutation(np.repeat(np.arange(len(bits)), counts.astype(int)))], False


def _is_grouped(bits: Bits) -> bool:
    """Whether a histogram was written out: states repeat in runs, and then never come back.

    A sticky chain on a large machine does that too, but its runs are all of a like length.
    """
    starts = np.flatnonzero(np.append(True, (bits[1:] != bits[:-1]).any(axis=1)))
    if not 1 < len(starts) < len(bits) or len(starts) > 2 ** bits.shape[1]:
        return False
    states = bits[starts]
    if len(distinct_rows(states)[0]) < len(states):
        return False
    lengths = np.diff(starts, append=len(bits))
    has_long_runs = lengths.max() > lengths.mean() * (np.log(len(states)) + 8)
    return bool(has_long_runs or len(states) < 64 or 16 * len(states) > 2 ** bits.shape[1])
