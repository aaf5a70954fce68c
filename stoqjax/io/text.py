"""Reading the text of an input file."""

import os

from stoqjax.errors import InvalidInput, TooLarge

MAX_BYTES = 2**27


def read_text(path: str | os.PathLike[str]) -> str:
    """The file as UTF-8, without a byte order mark."""
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TooLarge(f"{path} is past the limit of {MAX_BYTES >> 20} MiB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{path} is not UTF-8 text (at byte {error.start}); unpack it, or save it as UTF-8"
        ) from None
