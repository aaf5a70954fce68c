"""Pauli terms written without brackets, such as `-1.0 Z0 Z1` or `ZZI -1.0`, put into brackets."""

import re

from stoqjax.errors import InvalidInput

_FLAGS = re.IGNORECASE | re.MULTILINE
_GAP = r"[ \t,;:*]"
_FACTORS = r"(?<![A-Z_])[IXYZ]_?[0-9]++(?:[ \t*]*+[IXYZ]_?[0-9]++)*+"
_LABEL = r"\b[IXYZ]++\b"
_STRING = re.compile(rf"(?:(?<!{_GAP}){_GAP}++)?(?:(?P<factors>{_FACTORS})|({_LABEL}))", _FLAGS)
_COEFFICIENT_LAST = re.compile(
    rf"^[ \t]*+({_FACTORS}|{_LABEL}){_GAP}++([-+]?(?:[0-9.(]|nan|inf)[^XYZ\n]*+)$", _FLAGS
)
_LONE_LABEL = re.compile(rf"^[ \t]*+{_LABEL}{_GAP}*+$", _FLAGS)
# Loose enough that a damaged term is not taken for a title.
LIKE_TERM = re.compile(
    rf"{_FACTORS}|{_LABEL}{_GAP}*+([-+]|$)"
    rf"|^[ \t]*+[IXYZ]([IXYZ]\w*+)?{_GAP}++[-+]?([0-9.(]|nan|inf)\S*+{_GAP}*+$",
    _FLAGS,
)


def bracketed(text: str, is_reversed: bool = False) -> str:
    """Lines stay in place. The first letter of a label such as `ZZI` is site 0, or the last."""
    lengths: set[int] = set()

    def fault(found: re.Match, problem: str) -> InvalidInput:
        line = found.string.count("\n", 0, found.end()) + 1
        return InvalidInput(f"line {line}: {found[0].strip()!r:.40} {problem}")

    def bracket(string: re.Match) -> str:
        factors, label = string["factors"], (string[2] or "").upper()[:: -1 if is_reversed else 1]
        if label != "I":
            lengths.add(len(label))
        if len(lengths) > 1:
            raise fault(string, "is unlike the terms before; number every factor, as in Z0 Z1")
        # The last letter tells how many sites there are.
        sites = (
            site for site, letter in enumerate(label) if letter != "I" or site == len(label) - 1
        )
        return f" [{factors or ' '.join(f'{label[site]}{site}' for site in sites)}]"

    if lone := _LONE_LABEL.search(text):
        raise fault(lone, "needs a coefficient, or a # before it if it is a title")
    swapped = _COEFFICIENT_LAST.sub(lambda row: f"{row[2].rstrip(' ,;+')} {row[1]}", text)
    return _STRING.sub(bracket, swapped)
