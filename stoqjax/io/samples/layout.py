"""From the first lines of a table: its separator, its header, and where its rows begin."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoqjax.errors import InvalidInput
from stoqjax.io.samples import cells
from stoqjax.io.samples.columns import Options, find_roles, is_beside
from stoqjax.io.samples.counts import is_count_name
from stoqjax.io.text import TRAILING, separator_of, without_comments


class Layout(NamedTuple):
    """`start` lines precede the rows. `string_length` is 0 unless one column holds bit strings.

    `first_number` starts an unnamed first column that numbers the rows, and is None without one.
    """

    separator: str
    width: int
    start: int
    header: str | None
    bits: list[int]
    string_length: int
    counts: int | None
    first_number: int | None

    @property
    def is_loose(self) -> bool:
        """Whether the header's words are parted by spaces alone, above single bits."""
        return self.separator == " " and "\t" not in (self.header or "") and not self.string_length


def find_layout(lines: list[str], options: Options) -> Layout:
    stripped = (without_comments(line).rstrip(TRAILING) for line in lines)
    content = {number: line for number, line in enumerate(stripped) if line.strip(cells.PADDING)}
    separator, width = _commonest_shape(list(content.values()))
    last = [*content.values()][-1]
    names: list[Any] | None = None
    header, rows = None, [cells.split(line, separator) for line in content.values()]
    for position, (start, line) in enumerate(content.items()):  # noqa: B007
        row, found = rows[position], _names(line, separator, width, last)
        is_named = names is not None and None not in names
        if "\t" in last and "\t" not in line and _is_title(row, 0) and not _is_title(row, width):
            continue  # As "Run 1" above two columns parted by tabs.
        if not _is_title(row, width):
            below = rows[position + 1 :]
            if is_named or not (found and _are_numbered_names(found, below, options)):
                break
        if found and not (is_named and (None in found or any(map(is_count_name, names or [])))):
            names, header = found, line
    else:
        raise InvalidInput("it holds no rows of bits")
    rows = [row for row in rows[position:] if len(row) == width]
    if not rows:
        raise InvalidInput(f"line {start + 1} does not have the {width} cells of the line above")
    if position and (names is None or width == 1):
        _check_filled([*content.values()][position - 1], lines[start], width)
    if names is None:  # numpy.savetxt writes its header as a comment.
        comments = (_names(line.lstrip("#% "), separator, width) or [] for line in lines[:start])
        comments = (found for found in comments if len(found) > 1)
        names = next((found for found in comments if any(map(is_count_name, found))), None)
    elif separator == " " and options[1:3] == (None, None) and _is_prose(header or "", rows):
        names = None
    if names and names[0] is None and options[1:3] == (None, None) and _are_bits(rows):
        names = [None if is_count_name(name) else name for name in names]  # As a title "Shots".

    bits, counts, index = find_roles(names or [None] * width, rows, options)
    first = [rows[0][column] for column in bits]
    may_be_pandas = separator != " " or "\t" in line or (width == 1 and options.named_csv)
    is_open = not is_named and index is None and options.header is None and len(rows) > 1
    if is_open and may_be_pandas and first in (["0"], ["0", "1"]):
        raise InvalidInput(
            f"line {start + 1}, {line!r:.40}, may be a sample or the header that pandas writes; "
            "give the columns names in a first line, or pass header=True or header=False"
        )
    is_one_name = names is not None and names[0] is None and len(names) == 2
    if is_one_name and separator == "," and bits == [0, 1] and options.columns is None:
        _check_decimal_commas(rows, start)
    is_string = len(bits) == 1 and any(cells.is_bit_string(row[bits[0]]) for row in rows)
    length = len(first[0].strip(cells.PADDING)) if is_string else 0
    if header and not any(character.isalpha() for character in header):
        header = None
    return Layout(separator, width, start, header, bits, length, counts, index)


def _commonest_shape(lines: list[str]) -> tuple[str, int]:
    shapes: Counter[tuple[str, int]] = Counter()
    for line in reversed(lines):  # A tie goes to the later line, which is no title.
        row = cells.split(line, separator := separator_of(line))
        if any(map(cells.is_bit_like, row)):
            shapes[separator, len(row)] += 1
    if not shapes:
        seen = f"; lines such as {lines[-1]!r:.60} have no 0/1, -1/+1 or booleans" if lines else ""
        raise InvalidInput(f"it holds no rows of bits{seen}")
    return shapes.most_common(1)[0][0]


def _is_title(row: list[str], width: int) -> bool:
    """Whether a line is words. A damaged row must not pass, or it would be lost."""
    filled = [text for text in map(cells.bare, row) if text]
    values = [cells.is_bit_like(text) or text in cells.MISSING for text in filled]
    if len(row) == width and any(values):
        return False
    if len(filled) == 1 and 2 < len(filled[0]) <= 1 + sum(map(filled[0].count, "01")):
        return False
    words = " ".join(filled).replace(",", " ").replace(";", " ").split()
    numbers = sum(cells.is_bit_like(word) or cells.number(word) is not None for word in words)
    return 2 * numbers <= len(words) or (len(words) == 1 and not any(values))


def _check_filled(above: str, row: str, width: int) -> None:
    """Rows may end in separators, but not where the header names a column."""
    mark = separator_of(above).replace(" ", "\t")
    if width <= above.count(mark) == row.count(mark):
        name = above.rsplit(mark, 1)[1].strip()
        raise InvalidInput(f"the column {name!r:.40} is empty; fill it in, or remove its name")


def _check_decimal_commas(rows: list[list[str]], start: int) -> None:
    """Under one name, rows such as `1,0` and `0,0` may be one column with decimal commas."""
    if all(row[1] == "0" for row in rows):
        raise InvalidInput(
            f"line {start + 1}, {','.join(rows[0])!r:.40}, may be two bits or one number with a "
            "decimal comma; pass columns=[0, 1] for two bits, or columns=[0] for one"
        )


def _is_prose(line: str, rows: list[list[str]]) -> bool:
    """Whether a title such as "A sample of spins" only happens to have a word for each column."""
    words = line.lower().split()
    has_index = words[0] in ("index", "idx", "id") or (line[0] == " " and len(rows) < 3)
    if "\t" in line or '"' in line or has_index or is_count_name(words[-1]):
        return False
    return _are_bits(rows)


def _are_bits(rows: list[list[str]]) -> bool:
    return all(cells.level(cell) is not None for cell in set().union(*rows))


def _names(line: str, separator: str, width: int, row: str = " ") -> list[Any] | None:
    """The line as one name a column. R leaves out that of the row names, which is None here.

    That is an empty name if `row` quotes its first cell alone, as R does, or is flush left under
    an indented line, as from pandas.
    """
    found = cells.split(line, "\t" if separator == " " and "\t" in line else separator)
    if len(found) != width:
        found = cells.split(line, separator)
    if not found or width - len(found) not in (0, 1):
        return None
    is_empty = (line.startswith(" ") and row[0] != " ") or row[0] == '"' != row[-1]
    missing: list[Any] = ["" if is_empty else None]
    return missing * (width - len(found)) + [cells.bare(name) for name in found]


def _are_numbered_names(names: list[Any], below: list[list[str]], options: Options) -> bool:
    """Whether a line with numbers in it is a header such as 0,1,2, which no row can be."""
    if options.header is not None or not below:
        return bool(options.header)
    numerals = [name for name in names if name and name.isdecimal() and len(name) < 19]
    numbers = [int(name) for name in numerals if cells.number(name) is not None]
    if len(set(numbers)) < len(numerals) or not numerals:
        return False
    words = [
        (name, cell)
        for name, cell in zip(names, below[0], strict=False)
        if name is not None and not name.isdecimal() and cell.strip()
    ]
    if any(cells.number(name) is not None or name in cells.MISSING for name, _ in words):
        return False
    if words and all(is_count_name(name) or is_beside(name, True) for name, _ in words):
        return True
    if numbers == [0, 1][: len(numbers)]:
        spellings = {cell.strip(cells.PADDING) for row in below for cell in row}
        is_other_coding = not spellings & {"0", "1"} or bool(spellings & {"-1", "255"})
        are_bits = all(map(cells.is_bit_like, spellings))
        return is_other_coding and are_bits and len(numbers) == len(names)
    # Numbers in a column that the caller has accounted for say nothing.
    if any(isinstance(choice, int) for choice in (options.counts, *_listed(options.columns))):
        return len([number for number in numbers if number > 1]) > max(2, len(names) // 2)
    is_range = numbers == list(range(numbers[0], numbers[0] + len(numbers))) and len(numbers) > 1
    return is_range or sum(cells.level(name) is None for name in numerals) > 1


def _listed(columns: Any) -> Sequence[Any]:
    return [] if columns is None else [0] if isinstance(columns, slice) else columns
