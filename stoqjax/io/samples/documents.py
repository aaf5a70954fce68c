"""Samples in JSON: dictionaries of counts, lists of rows, and D-Wave's results."""

from typing import Any

import numpy as np

from stoqjax.arrays import as_bits
from stoqjax.errors import InvalidInput
from stoqjax.io.samples.binary import bits_of_strings, rows_of
from stoqjax.io.samples.counts import check_bits, is_count_name, repeated
from stoqjax.io.text import parse_json, parsing


def parse_samples(text: str) -> np.ndarray:
    if '"' not in text:  # As Python prints a dictionary.
        text = text.replace("'", '"')
    lines = text.strip().split("\n")
    if len(lines) > 1 and lines[0].count("[") == lines[0].count("]") == 1 and "{" not in lines[0]:
        text = "[" + ",\n".join(filter(str.strip, lines)) + "]"  # One row a line.
    document = parse_json(text, object_pairs_hook=_without_repeats)
    with parsing("a JSON file of samples"):
        return _of_list(document) if isinstance(document, list) else _of_mapping(document)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise InvalidInput("a key is listed twice; add its counts together")
    return mapping


def _of_list(rows: list[Any]) -> np.ndarray:
    if all(isinstance(row, str) for row in rows):
        return bits_of_strings(rows)
    return rows_of(as_bits(rows, "the rows"))


def _of_mapping(document: dict[str, Any]) -> np.ndarray:
    if document.get("type") == "SampleSet":
        import dimod

        rows = len(document["sample_data"]["data"])
        check_bits(rows * document["num_variables"])
        return rows_of(np.asarray(dimod.SampleSet.from_serializable(document).record))
    if "solutions" in document:  # The results that go with a bqpjson problem.
        reads = document["solutions"]
        bits = _of_list([read["solution"] for read in reads])
        return repeated(bits, [read.get("num_occurrences", 1) for read in reads])
    for name, value in document.items():
        if is_count_name(name) and isinstance(value, dict):
            return _of_mapping(value)
    return repeated(bits_of_strings(document), np.array(list(document.values())))
