"""Operators as Qiskit prints them: a `SparsePauliOp`, its `to_list()`, or terms with `Pauli`."""

import re
from typing import Any

from stoqjax.errors import InvalidInput

_LABEL = r"""['"]([IXYZ]++)['"]"""
# As 1.5, (-1+0j), np.complex128(-1+0j), or "-1. +0.j" in an array.
_NUMBER = re.compile(r"(?:n(?:p|umpy)\.\w+)?\(([^()]*)\)|([^()]*)")
_OPERATOR = re.compile(r"SparsePauliOp\(\s*\[([^\]]*)\],\s*coeffs=\[([^\]]*)\]\s*\)")
_PAIR = re.compile(rf"\(\s*{_LABEL}\s*,\s*+([\w.]*+\([^()]*\)|[^()]*)\s*\)")
_LIST = re.compile(r"(?:SparsePauliOp\.from_list\(\s*)?\[([\s,]*)\](?:\s*\))?")
_PAULI = r"""\bPauli\(['"](-?)([IXYZ]++)['"]\)"""
_LONE_PAULI = re.compile(rf"^[ \t]*+{_PAULI}[ \t]*+$", re.MULTILINE)
_NAME = re.compile(r"\A\s*+\w+\s*+=")

FROM_QISKIT = re.compile(rf"\bSparsePauliOp[(.]|\bPauli\(['\"]|\[\s*+\(\s*+{_LABEL}\s*+,")


def as_bare_terms(text: str) -> str:
    """Terms such as `-1.0 ZZI`, with the labels as they were written."""
    if re.search(_PAULI, text):
        return re.sub(_PAULI, r"\1\2", _LONE_PAULI.sub(r"\g<1>1 \2", text))
    text = _NAME.sub("", text).strip()
    pairs: list[Any] = []
    if operator := _OPERATOR.fullmatch(text):
        labels, numbers = re.findall(_LABEL, operator[1]), operator[2].split(",")
        if len(labels) == len(numbers) == operator[1].count(",") + 1:
            pairs = list(zip(labels, numbers, strict=True))
    elif _LIST.fullmatch(_PAIR.sub("", text)):
        pairs = _PAIR.findall(text)
    if not pairs:
        raise InvalidInput(
            "it looks like Qiskit's, but is not one whole operator; write print(operator.to_list())"
            " to the file, since Qiskit leaves terms out of a long operator"
        )
    return "\n".join(f"{_coefficient(number)} {label}" for label, number in pairs)


def _coefficient(text: str) -> complex:
    found = _NUMBER.fullmatch(text := "".join(text.split()))
    try:
        return complex((found[1] or found[2] or "") if found else text)
    except ValueError:
        raise InvalidInput(f"{text!r:.40} is not a coefficient such as -1.5") from None
