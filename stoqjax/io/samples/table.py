"""Tables of samples in text, read a block of lines at a time.

A table has few spellings of a bit, so no cell is parsed as a number. Where all rows are alike but
for their digits, the digits are sliced out. Otherwise each spelling is matched against all cells.
"""

import io
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

import numpy as np

from stoqjax.arrays import CODINGS
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.io.samples import cells
from stoqjax.io.samples.blocks import Grid, Ragged, Spelling, Stencil
from stoqjax.io.samples.columns import Options
from stoqjax.io.samples.counts import check_bits, repeated
from stoqjax.io.samples.layout import Layout, find_layout
from stoqjax.io.text import ENCODING, TRAILING, check_bytes, has_comments, size_of, without_comments

MAX_TABLE_BYTES = 2**31
MAX_LINE = 2**22
_BLOCK = 2**19
_THREADS = min(os.cpu_count() or 1, 4)
# The layout is judged from so many lines, or from fewer if they are long.
_HEAD_LINES, _FEWEST_HEAD_LINES = 100, 16
_MAX_EMPTY_LINES = 2**17


def read_table(file: IO[bytes], options: Options) -> np.ndarray:
    check_bytes(size_of(file), MAX_TABLE_BYTES)
    with io.TextIOWrapper(file, encoding=ENCODING) as text:
        head = _head(text)
        table = _Table(find_layout(head, options))
        table.read(_blocks("".join(head[table.layout.start :]), text))
    bits = np.frombuffer(table.bits, np.int8).reshape(-1, table.n_bits)
    if table.layout.counts is None:
        return bits
    # Counts are often all 1, but between spaces their name may be the last word of a title.
    is_sure = min(table.counts) == 1 and not table.layout.is_loose
    if options.counts is None and max(table.counts) <= 1 and not is_sure:
        raise InvalidInput(
            f"column {table.layout.counts + 1} is named as counts but holds only bits; rename it, "
            "remove a title that ends in such a name, or pass counts= or columns="
        )
    return repeated(bits, np.array(table.counts))


def _line(text: IO[str]) -> str:
    line = text.readline(MAX_LINE + 1)
    if len(line) > MAX_LINE:
        raise TooLarge(f"a line is past the limit of {MAX_LINE:,} characters")
    return line


def _head(text: IO[str]) -> list[str]:
    lines: list[str] = []
    filled = size = 0
    while filled < (_HEAD_LINES if size < _BLOCK // 4 else _FEWEST_HEAD_LINES) and (
        line := _line(text)
    ):
        lines.append(line)
        size += len(line)
        filled += bool(without_comments(line).strip(TRAILING))
        if len(lines) - filled > _MAX_EMPTY_LINES or size > _FEWEST_HEAD_LINES * MAX_LINE:
            raise TooLarge("the comments and empty lines before the rows are past the limit")
    return lines


def _blocks(first: str, text: IO[str]) -> Iterator[str]:
    block = first
    while block:
        yield block if block.endswith("\n") else block + "\n"
        block = text.read(_BLOCK) + _line(text)


class _Table:
    """The rows so far. `line` numbers the next line, from 1."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.line = layout, layout.start + 1
        self.n_bits = layout.string_length or len(layout.bits)
        self.bits, self.levels = bytearray(), set[int]()
        self.counts: list[float] = []
        self.stencil: Stencil | None = None

    def read(self, blocks: Iterator[str]) -> None:
        """Unless a stencil fits, other threads split the blocks ahead into their cells."""
        ahead: deque[tuple[str, Future | None]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            for block in blocks:
                is_slow = self.bits and not (self.stencil or self.layout.string_length)
                ahead.append((block, pool.submit(self._split, block) if is_slow else None))
                while len(ahead) > (_THREADS if is_slow else 0):
                    self._add(*ahead.popleft())
            while ahead:
                self._add(*ahead.popleft())

    def _split(self, block: str) -> tuple[Grid, list[Spelling]]:
        grid = Grid(block, self.layout.separator, self.layout.width)
        return grid, [] if self.layout.string_length else list(grid.spellings(self.layout.bits))

    def _add(self, block: str, split: Future | None) -> None:
        if not has_comments(block):
            try:
                self.line += self._add_rows(block, range(self.line, self.line + len(block)), split)
                return
            except InvalidInput:
                pass  # Most often an empty row. A real fault is found again below.
        lines = without_comments(block).split("\n")[:-1]
        kept = {
            number: row
            for number, line in enumerate(lines, self.line)
            if (row := line.rstrip(TRAILING)).strip(cells.PADDING + TRAILING)
            and row != self.layout.header
        }
        if kept:
            self._add_rows("\n".join(kept.values()) + "\n", list(kept))
        self.line += len(lines)

    def _add_rows(self, block: str, lines: Sequence[int], split: Future | None = None) -> int:
        bits = self.stencil.bits(block) if self.stencil else None
        if bits is None:
            bits = self._matched(block, lines, split)
        check_bits(len(self.bits) + bits.size)
        self.bits += np.ascontiguousarray(bits).data
        return len(bits)

    def _matched(self, block: str, lines: Sequence[int], split: Future | None) -> np.ndarray:
        layout = self.layout
        try:
            grid, spellings = split.result() if split else self._split(block)
        except Ragged as ragged:
            raise InvalidInput(
                f"line {lines[ragged.row]} has {ragged.width} cell(s) where the others have "
                f"{layout.width}: {block.split(chr(10))[ragged.row]!r:.60}; complete it, or "
                "start it with # if it is a remark"
            ) from None
        if layout.string_length:
            bits, levels = self._strings(grid, lines), {0, 1}
        else:
            bits, levels = self._cells(grid, spellings, lines)
        counts = [] if layout.counts is None else self._counts(grid.column(layout.counts), lines)
        if layout.first_number is not None:
            first = layout.first_number + len(self.bits) // self.n_bits
            for row, cell in enumerate(grid.column(0)):
                if cell != str(first + row) and cells.number(cell) != first + row:
                    raise self._not_a_bit(cell, lines[row], 0)
        if levels == {0, 1} != self.levels and layout.bits == list(range(layout.width)):
            example = block[: block.index("\n") + 1]
            self.stencil = Stencil.of(example, layout.separator, self.n_bits)
        self.levels = levels
        self.counts += counts
        return bits

    def _cells(
        self, grid: Grid, spellings: list[Spelling], lines: Sequence[int]
    ) -> tuple[np.ndarray, set[int]]:
        columns, levels = self.layout.bits, set(self.levels)
        bits = np.zeros(grid.n_rows * len(columns), bool)
        for cell, first, places in spellings:
            row, column = divmod(first, len(columns))
            if (level := cells.level(cell)) is None:
                raise self._not_a_bit(cell, lines[row], columns[column])
            if not any(levels | {level} <= set(coding) for coding in CODINGS):
                raise InvalidInput(
                    f"line {lines[row]} has {level} after {' and '.join(map(str, sorted(levels)))}"
                    "; use 0/1 or -1/+1 throughout"
                )
            levels.add(level)
            if level > 0 and isinstance(places, list):
                bits[places] = True
            elif level > 0:
                bits |= places
        return bits.reshape(grid.n_rows, -1), levels

    def _strings(self, grid: Grid, lines: Sequence[int]) -> np.ndarray:
        strings = [cell.strip(cells.PADDING) for cell in grid.column(self.layout.bits[0])]
        bits = np.frombuffer("".join(strings).encode(), np.uint8) - ord("0")
        if set(map(len, strings)) != {self.n_bits} or bits.max() > 1:
            for line, string in zip(lines, strings, strict=False):
                if string.strip("01"):
                    raise self._not_a_bit(string, line, self.layout.bits[0])
                if len(string) != self.n_bits:
                    raise InvalidInput(
                        f"line {line} has {len(string)} bits where the first row has {self.n_bits}"
                        "; if a spreadsheet dropped leading zeros, save the column as text"
                    )
        return bits.reshape(-1, self.n_bits)

    def _counts(self, column: list[str], lines: Sequence[int]) -> list[float]:
        known = {}
        for cell in dict.fromkeys(column):
            if (count := cells.count(cell)) is None:
                raise InvalidInput(
                    f"line {lines[column.index(cell)]} has the count {cell!r:.30}; counts must be "
                    "whole numbers, none negative, with no mark between thousands"
                )
            known[cell] = count
        return [known[cell] for cell in column]

    def _not_a_bit(self, cell: str, line: int, column: int) -> InvalidInput:
        text, last = cells.bare(cell), self.layout.width - 1
        remedy = "bits are 0/1, -1/+1 or booleans; pass columns= to leave a column out"
        if not text or text in cells.MISSING:
            remedy = "drop or fill in the rows with missing values"
        elif line == self.layout.start + 1 and text.isalpha():
            remedy = f"start the line with # if it is a title; {remedy}"
        elif cells.is_bit_string(cell) and self.layout.counts is not None:
            remedy = "beside bit strings and their counts, remove other columns or pass columns="
        elif (
            text.isascii()
            and text.isdecimal()
            and column in (0, last)
            and last
            and self.layout.counts is None
        ):
            place = 0 if column == 0 and not cells.is_bit_string(cell) else -1
            remedy = (
                "an outer column of numbers may be counts or labels. For counts, name the column "
                f"'count' in a header or pass counts={place}; for labels, remove it or pass "
                "columns="
            )
        return InvalidInput(
            f"line {line}, column {column + 1} holds {cell.strip()!r:.30}, not a bit: {remedy}"
        )
