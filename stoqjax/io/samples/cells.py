"""What one cell of a table of samples means."""

import csv
import re
from functools import lru_cache

from stoqjax.arrays import CODINGS
from stoqjax.errors import InvalidInput
from stoqjax.io.text import TRAILING

# Spreadsheets keep leading zeros as '0101 or ="0101".
PADDING = " \t\"'=\ufeff\N{NO-BREAK SPACE}"
MISSING = {"nan", "na", "n/a", "<na>", "null", "none", "?"}
# Words that stand for bits in a way that cannot be known, so they are no names.
TWO_STATES = {*"tfynud", "on", "off", "up", "down", "high", "low", "wahr", "falsch", "vrai", "faux"}
TWO_STATES |= {"present", "absent", "positive", "negative", "active", "inactive", "ja", "nein"}

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*|,[0-9]+)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_TEXT = re.compile(r"(?!0[xb]|#|[-+]?inf$).*[^\W\d]|\d+[-/.]\d+[-/.]\d|\d+:\d\d")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LEVELS = {level for coding in CODINGS for level in coding}


def split(line: str, separator: str) -> list[str]:
    line = line.rstrip(TRAILING)
    if separator == " " and "\t" in line and " " in line:
        # Between tabs, a name or a time may hold spaces.
        pieces = (piece.strip(' "') for piece in line.split("\t"))
        return [cell for p in pieces for cell in ([p] if is_text(bare(p)) else p.split())]
    if separator == " ":
        line = line.replace("\t", " ").lstrip(" ")
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InvalidInput(f"a quoted cell cannot be read: {error}") from None


def bare(cell: str) -> str:
    return cell.strip(PADDING).lower().replace("\N{MINUS SIGN}", "-")


def number(cell: str) -> float | None:
    """The value of a number or a truth value. With a leading zero, digits are no number."""
    return _number(text) if len(text := bare(cell)) < 64 else None


@lru_cache(maxsize=4096)
def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else _WORDS.get(text)


def level(cell: str) -> int | None:
    """0, 1, -1 or 255, or None for a cell that is no bit in any coding."""
    value = number(cell)
    return int(value) if value is not None and value in _LEVELS else None


def count(cell: str) -> float | None:
    """A count, or None. 1,000 and 1.000 are refused, since each has two readings."""
    value = None if _THOUSANDS.fullmatch(bare(cell)) else number(cell)
    return value if value is not None and value >= 0 and value.is_integer() else None


def label(name: str) -> int | str:
    return int(name) if _INTEGER.fullmatch(name) else name


def is_text(text: str) -> bool:
    """Whether a `bare` cell is words, a date or a time of day."""
    return bool(_TEXT.match(text)) and any(number(word) is None for word in text.split())


def is_bit_string(cell: str) -> bool:
    text = cell.strip(PADDING)
    return len(text) > 1 and not text.strip("01")


def is_bit_like(cell: str) -> bool:
    return level(cell) is not None or is_bit_string(cell)
