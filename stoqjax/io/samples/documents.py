"""Samples in JSON: counts, lists of rows, data frames, and D-Wave's and Qiskit's results."""

from typing import Any

import numpy as np
from jaxtyping import Int8

from stoqjax.arrays import as_bits
from stoqjax.errors import InvalidInput
from stoqjax.io.samples import cells
from stoqjax.io.samples.binary import bits_of_strings, rows_of
from stoqjax.io.samples.columns import Options
from stoqjax.io.samples.counts import check_bits, check_order, is_count_name, repeated
from stoqjax.io.samples.frames import as_frame, bits_of_frame
from stoqjax.io.text import parse_json, parsing
from stoqjax.machines.labelled_rows import LabelledRows


def parse_samples(
    text: str, options: Options, orient: str | None, bit_order: str | None
) -> Int8[np.ndarray, "samples bits"]:
    """Bit strings are read as written, unless `bit_order` is None and Qiskit is recognised."""
    if '"' not in text:  # As Python prints a dictionary.
        text = text.replace("'", '"')
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    is_flat = any(lines[0].count(a) == lines[0].count(b) == 1 for a, b in ("[]", "{}"))
    if len(lines) > 1 and is_flat and lines[0][0] + lines[0][-1] in ("[]", "{}"):
        text = "[" + ",\n".join(lines) + "]"  # One row a line.
    document = parse_json(text, object_pairs_hook=_without_repeats)
    with parsing("a JSON file of samples"):
        bits = _of_results(document, bit_order) if isinstance(document, dict) else None
        if bits is None and (frame := as_frame(document, orient)):
            return bits_of_frame(frame, options)
        if options.chooses or orient:
            raise InvalidInput("columns, counts and orient apply only to tables")
        if bits is not None:
            return bits
        return _of_list(document) if isinstance(document, list) else _counted(document, bit_order)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise InvalidInput("a key is listed twice; add its counts together")
    return mapping


def _of_list(rows: list[Any]) -> np.ndarray:
    if all(isinstance(row, str) for row in rows):
        return bits_of_strings(rows)
    return rows_of(as_bits(rows, "the rows"))


def _of_results(document: dict[str, Any], bit_order: str | None) -> np.ndarray | None:
    if document.get("type") == "SampleSet":
        return _of_sample_set(document)
    if "solutions" in document:
        return _of_bqpjson(document)
    if isinstance(document.get("results"), list):
        bits = _of_qiskit(document["results"])
        return bits if bit_order else bits[:, ::-1].copy()
    for name, value in document.items():
        if is_count_name(name) and isinstance(value, dict):
            # A frame's column of counts has the numbers of its rows as keys.
            is_alone = not any(isinstance(v, dict) and v is not value for v in document.values())
            if is_alone or all(cells.is_bit_string(key.replace(" ", "")) for key in value):
                return _counted(value, bit_order)
    return None


def _counted(counts: dict[str, Any], bit_order: str | None) -> np.ndarray:
    bits = repeated(bits_of_strings(counts), np.array(list(counts.values())))
    check_order(bits, bit_order)
    return bits


def _of_sample_set(document: dict[str, Any]) -> LabelledRows:
    import dimod
    from dimod.variables import iter_deserialize_variables

    check_bits(len(document["sample_data"]["data"]) * document["num_variables"])
    labels = list(iter_deserialize_variables(document["variable_labels"]))
    reads = dimod.SampleSet.from_serializable(document)  # This sorts the labels.
    bits = rows_of(np.asarray(reads.record))
    return LabelledRows(bits.take(list(map(reads.variables.index, labels)), axis=1), labels)


def _of_bqpjson(document: dict[str, Any]) -> np.ndarray:
    """Solutions assign a value to each id. The results of a QPU list the values in order."""
    reads, labels = document["solutions"], document.get("variable_ids")
    rows = []
    for number, read in enumerate(reads, 1):
        if "assignment" not in read:
            rows.append(read["solution"])
            continue
        values = {entry["id"]: entry["value"] for entry in read["assignment"]}
        labels = labels or list(values)
        if values.keys() != set(labels) or len(read["assignment"]) != len(labels):
            raise InvalidInput(f"solution {number} must assign each of the variable_ids once")
        rows.append([values[label] for label in labels])
    bits = repeated(_of_list(rows), [read.get("num_occurrences", 1) for read in reads])
    return LabelledRows(bits, labels) if labels and rows else bits


def _of_qiskit(results: list[Any]) -> np.ndarray:
    """From `Result.to_dict()`, whose states are hexadecimal. Bit 0 comes last."""
    if len(results) != 1:
        raise InvalidInput(f"it holds the results of {len(results)} circuits; save one to a file")
    counts, width = results[0]["data"]["counts"], results[0]["header"]["memory_slots"]
    check_bits(len(counts) * width)
    strings = [f"{int(key, 16):0{width}b}" if key.startswith("0x") else key for key in counts]
    return repeated(bits_of_strings(strings), list(counts.values()))
