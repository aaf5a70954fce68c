"""What the readers share: text, comments, separators, and errors that name the file."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

from stoqjax.errors import InvalidInput, TooLarge

# Whether bit 0 is written first or last in a string.
BitOrder = Literal["plain", "qiskit"] | None
File = str | os.PathLike[str]

MAX_BYTES = 2**27
ENCODING = "utf-8-sig"
# What may follow the last cell of a row.
TRAILING = " \t,;|\n"

# A spreadsheet's #N/A or #DIV/0! is a damaged cell, and its row must not vanish as a comment.
_COMMENTS = re.compile(r"#(?!N/A\b|(DIV/0|VALUE|REF|NUM|NULL)!|NAME\?).*|//.*|%(?<![^\n]%).*")
_QUOTED = re.compile('"[^"]*"')
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|\[\s*([\[{\"']|(true|false|-?[\d.]+)\s*[,\]]))")


@contextmanager
def reading(path: File) -> Iterator[io.BufferedReader]:
    """The open file. Errors about its content gain its name."""
    with open(path, "rb") as file:
        try:
            yield file
        except UnicodeDecodeError:
            raise InvalidInput(
                f"{path} is not UTF-8 text; unpack it, or save it as UTF-8 (in Excel, CSV UTF-8)"
            ) from None
        except (InvalidInput, TooLarge) as error:
            if str(error).startswith(f"{path} "):  # `load` names it already.
                raise
            joint = "," if str(error).startswith("line ") else ":"
            raise type(error)(f"{path}{joint} {error}") from None


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Damage surfaces as almost any type of error, from zipfile, NumPy or a missing field."""
    try:
        yield
    except (InvalidInput, TooLarge, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise InvalidInput(f"it is damaged, or is not {kind} ({cause})") from None


def check_bytes(size: int, limit: int, what: str = "the file") -> None:
    if size > limit:
        raise TooLarge(f"{what} is past the limit of {limit >> 20:,} MiB")


def size_of(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def read_bytes(file: IO[bytes], limit: int = MAX_BYTES) -> bytes:
    check_bytes(size_of(file), limit)
    content = file.read(size_of(file) or limit + 1)  # A pipe has no size.
    check_bytes(len(content), limit)
    return content


def read_text(file: IO[bytes]) -> str:
    """The file as UTF-8, with plain line ends and minus signs."""
    text = io.TextIOWrapper(io.BytesIO(read_bytes(file)), ENCODING).read()
    return text.replace("\N{MINUS SIGN}", "-")


def is_zip(start: bytes) -> bool:
    return start.startswith((b"PK\3\4", b"PK\5\6"))


def check_bit_order(bit_order: object) -> None:
    if bit_order not in (None, "plain", "qiskit"):
        raise InvalidInput(f"bit_order must be 'plain' or 'qiskit', not {bit_order!r}")


def is_json(start: bytes) -> bool:
    return bool(_JSON.match(start))


def parse_json(text: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise InvalidInput(f"its JSON cannot be read: {error}") from None


def without_comments(text: str) -> str:
    """Comments start with `#` or `//`, or with `%` at the start of a line. Lines stay in place."""
    return _COMMENTS.sub("", text) if "#" in text or "/" in text or "%" in text else text


def separator_of(line: str) -> str:
    """What parts the cells of a row. A space stands for any run of spaces and tabs."""
    bare = _QUOTED.sub("_", line).strip(" \t").rstrip(TRAILING)
    # Between tabs, a comma that touches the next digit is a decimal one.
    has_commas = "," in bare and ("\t" not in bare or ",\t" in bare or ", " in bare)
    return next((mark for mark in ";|" if mark in bare), "," if has_commas else " ")
