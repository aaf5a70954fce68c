"""Two quick views of a block of lines, neither with a Python object for each cell."""

import re
from collections.abc import Iterator

import numpy as np

from stoqjax.io.samples import cells

_NEWLINE, _SPACE, _QUOTE = b'\n "'
# Past these, a pass over all cells for each spelling and letter costs more than a loop.
_MAX_SPELLINGS, _MAX_LETTERS = 12, 32
_WORD = 8

Spelling = tuple[str, int, np.ndarray | list[int]]


class Stencil:
    """Rows that are alike but for their evenly spaced digits 0 and 1."""

    def __init__(self, row: bytes, digits: slice) -> None:
        self.length, self.digits = len(row), digits
        self.mask = np.zeros(len(row), np.uint8)
        self.mask[digits] = 1
        self.ones = np.frombuffer(row, np.uint8) | self.mask

    @classmethod
    def of(cls, row: str, separator: str, n_bits: int) -> "Stencil | None":
        """From a valid row of 0/1 cells, or of one bit string."""
        is_string = len(cells.split(row, separator)) < n_bits
        # In "1,0;0,0" a comma is the decimal mark, and what follows it is no bit.
        marks = ".+-" if separator == "," else ",.+-"
        pattern = "[01]" if is_string else rf"(?<![\w{marks}])[01]"
        places = [match.start() for match in re.finditer(pattern, row)]
        if len(places) != n_bits or len(set(np.diff(places))) > 1 or not row.isascii():
            return None
        step = places[1] - places[0] if n_bits > 1 else 1
        stencil = cls(row.encode(), slice(places[0], places[-1] + 1, step))
        ones = set(cells.split(stencil.ones.tobytes().decode(), separator))
        return stencil if is_string or all(cells.level(cell) == 1 for cell in ones) else None

    def bits(self, block: str) -> np.ndarray | None:
        """Shape (rows, bits), or None if any row does not fit."""
        letters = np.frombuffer(block.encode(), np.uint8)
        rows, rest = divmod(size := len(letters), self.length)
        if rest:
            return None
        if len(self.mask) < size:  # Flat arrays are quick even where rows are short.
            self.mask = np.tile(self.mask[: self.length], 2 * rows)
            self.ones = np.tile(self.ones[: self.length], 2 * rows)
        if not np.array_equal(letters | self.mask[:size], self.ones[:size]):
            return None
        return letters.reshape(rows, -1)[:, self.digits].copy() & 1


class Ragged(Exception):
    def __init__(self, row: int, width: int) -> None:
        self.row, self.width = row, width


class Grid:
    """Cell `[row, column]` is `content[starts:ends]`. Each row may end in empty cells."""

    def __init__(self, block: str, separator: str, width: int) -> None:
        self.content = (block.replace("\t", " ") if separator == " " else block).encode()
        self.letters = letters = np.frombuffer(self.content, np.uint8)
        is_break, is_end = letters == _NEWLINE, letters == ord(separator)
        if separator == " ":  # Further spaces pad the next cell.
            is_end[1:] &= letters[:-1] > _SPACE
            is_end[0] = False
        if '"' in block:
            is_end &= ~np.logical_xor.accumulate(letters == _QUOTE)
        is_end |= is_break
        ends, self.n_rows = np.flatnonzero(is_end), int(np.count_nonzero(is_break))
        starts = np.empty_like(ends)
        starts[0] = 0
        np.add(ends[:-1], 1, out=starts[1:])
        found, rest = divmod(len(ends), self.n_rows)
        if not rest and found >= width and is_break[ends[found - 1 :: found]].all():
            self.starts, self.ends = starts.reshape(-1, found), ends.reshape(-1, found)
            if np.array_equal(self.starts[:, width:], self.ends[:, width:]):
                return
        widths = np.diff(np.flatnonzero(is_break[ends]), prepend=-1)
        row = int((widths != width).argmax())
        raise Ragged(row, int(widths[row]))

    def column(self, column: int) -> list[str]:
        return self._texts(self.starts[:, column], self.ends[:, column])

    def spellings(self, columns: list[int]) -> Iterator[Spelling]:
        """Each distinct cell, its first place, and a mask or a list of all its places.

        Places count through these columns row by row.
        """
        is_run = columns == list(range(columns[0], columns[-1] + 1))
        chosen = slice(columns[0], columns[-1] + 1) if is_run else columns
        starts, ends = self.starts[:, chosen].ravel(), self.ends[:, chosen].ravel()
        lengths, is_left = ends - starts, np.ones(len(starts), bool)
        letters: list[np.ndarray] = []
        words = None
        for _ in range(_MAX_SPELLINGS):
            first = int(is_left.argmax())
            if not is_left[first] or lengths[first] > _MAX_LETTERS:
                break
            spelling = self.content[starts[first] : ends[first]]
            matches = lengths == len(spelling)
            if len(spelling) > _WORD:
                words = self._words(starts) if words is None else words
                for word, at in zip(words, range(0, len(spelling), _WORD), strict=False):
                    part = spelling[at : at + _WORD]
                    found = word if len(part) == _WORD else word & 256 ** len(part) - 1
                    matches &= found == int.from_bytes(part, "little")
            else:
                for at, letter in enumerate(spelling):
                    if at == len(letters):
                        letters.append(self.letters[at:].take(starts, mode="clip"))
                    matches &= letters[at] == letter
            yield spelling.decode(), first, matches
            is_left ^= matches
        left = np.flatnonzero(is_left)
        places: dict[str, list[int]] = {}
        for place, cell in zip(left.tolist(), self._texts(starts[left], ends[left]), strict=True):
            places.setdefault(cell, []).append(place)
        yield from ((cell, found[0], found) for cell, found in places.items())

    def _words(self, starts: np.ndarray) -> np.ndarray:
        """The letters from each start on, eight to a number, with shape (words, starts)."""
        padded = self.content + bytes(_MAX_LETTERS)
        windows = np.ndarray(len(self.content), f"V{_MAX_LETTERS}", padded, strides=(1,))
        return windows[starts].view("<u8").reshape(len(starts), -1).T.copy()

    def _texts(self, starts: np.ndarray, ends: np.ndarray) -> list[str]:
        bounds = zip(starts.tolist(), ends.tolist(), strict=True)
        return [self.content[start:end].decode() for start, end in bounds]
