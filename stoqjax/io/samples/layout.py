"""From the first lines of a table: its separator, its header, and where its rows begin."""

from collections import Counter
from typing import NamedTuple

from stoqjax.errors import InvalidInput
from stoqjax.io.samples import cells
from stoqjax.io.samples.columns import (
    Columns,
    Names,
    Options,
    find_columns,
    is_beside,
    is_name_or_time,
    labels_from,
)
from stoqjax.io.samples.counts import is_count_name
from stoqjax.io.text import TRAILING, separator_of, without_comments


class Layout(NamedTuple):
    """`start` lines precede the rows. `header` may come again among them."""

    separator: str
    start: int
    header: str | None
    columns: Columns

    @property
    def is_loose(self) -> bool:
        """Whether the header's words are parted by spaces alone, above single bits."""
        is_spaced = self.separator == " " and "\t" not in (self.header or "")
        return is_spaced and not self.columns.string_length


def find_layout(lines: list[str], options: Options) -> Layout:
    stripped = (without_comments(line).rstrip(TRAILING) for line in lines)
    content = {number: line for number, line in enumerate(stripped) if line.strip(cells.PADDING)}
    separator, width = _commonest_shape(list(content.values()))
    last = [*content.values()][-1]
    names: Names | None = None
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
        # A rule or a row of units may lie under the names.
        is_worse = not found or None in found or len(set(found)) < len(set(names or []))
        if found and not (is_named and (is_worse or any(map(is_count_name, names or [])))):
            names, header = found, line
    else:
        raise InvalidInput("it holds no rows of bits")
    rows = [row for row in rows[position:] if len(row) == width]
    if not rows:
        raise InvalidInput(f"line {start + 1} does not have the {width} cells of the line above")
    if position and (names is None or width == 1):
        _check_filled([*content.values()][position - 1], lines[start], width)
    unused: Names | None = None
    if names is None:  # numpy.savetxt writes its header as a comment.
        comments = [_names(line.lstrip("#% "), separator, width) or [] for line in lines[:start]]
        comments = [found for found in comments if len(found) > 1]
        names = next((found for found in comments if any(map(is_count_name, found))), None)
        unused = comments[-1] if comments and not names else None
    elif separator == " " and not options.chooses and _is_prose(header or "", rows):
        names, unused = None, names
    if names and names[0] is None and not options.chooses and _are_bits(rows):
        names = [None if is_count_name(name) else name for name in names]  # As a title "Shots".

    columns = find_columns(names or [None] * width, rows, options)
    if unused and not columns.string_length:  # Words that may be a title leave no column out.
        columns = columns._replace(labels=labels_from(unused, columns.bits))
    bits, index = columns.bits, columns.first_number
    first = [rows[0][column] for column in bits]
    may_be_pandas = separator != " " or "\t" in line or (width == 1 and options.named_csv)
    is_open = not is_named and index is None and options.header is None and len(rows) > 1
    if is_open and may_be_pandas and first in (["0"], ["0", "1"]):
        raise InvalidInput(
            f"line {start + 1}, {line!r:.40}, may be a sample or the header that pandas writes; "
            "give the columns names in a first line, or pass header=True or header=False"
        )
    is_one_name = width == 2 and (names is None or names[0] is None) and options.header is None
    if is_one_name and separator == "," and bits == [0, 1] and options.columns is None:
        _check_decimal_commas(rows, start, is_named=names is not None)
    if header and not any(character.isalpha() for character in header):
        header = None
    return Layout(separator, start, header, columns)


def _commonest_shape(lines: list[str]) -> tuple[str, int]:
    shapes: Counter[tuple[str, int]] = Counter()
    for line in reversed(lines):  # A tie goes to the later line, which is no title.
        row = cells.split(line, separator := separator_of(line))
        if "\t" in line and not any(map(cells.is_bit_like, row)):  # A name may hold a comma.
            row = cells.split(line, separator := " ")
        if any(map(cells.is_bit_like, row)):
            shapes[separator, len(row)] += 1
    if not shapes:
        seen = f"; lines such as {lines[-1]!r:.60} have no 0/1, -1/+1 or booleans" if lines else ""
        if any(line.lstrip().startswith(("{", "[")) for line in lines[-1:] + lines[:2]):
            seen += "; if it is JSON, remove the titles and comments around it"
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


def _check_decimal_commas(rows: list[list[str]], start: int, is_named: bool) -> None:
    """Under one name or none, rows `1,0` and `0,0` may be one column with decimal commas."""
    if all(row[1] == "0" for row in rows) and (is_named or len({row[0] for row in rows}) > 1):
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


def _names(line: str, separator: str, width: int, row: str = " ") -> Names | None:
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
    missing = ["" if is_empty else None]
    return missing * (width - len(found)) + [name.strip(cells.PADDING) for name in found]


def _are_numbered_names(names: Names, below: list[list[str]], options: Options) -> bool:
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
    if any(cells.number(name) is not None or name.lower() in cells.MISSING for name, _ in words):
        return False
    if words and all(
        is_count_name(n) or is_beside(n, True) or is_name_or_time(n) for n, _ in words
    ):
        return True
    if numbers == [0, 1][: len(numbers)]:
        spellings = {cell.strip(cells.PADDING) for row in below for cell in row}
        is_other_coding = not spellings & {"0", "1"} or bool(spellings & {"-1", "255"})
        are_bits = all(map(cells.is_bit_like, spellings))
        return is_other_coding and are_bits and len(numbers) == len(names)
    # Numbers in a column that the caller has accounted for say nothing.
    listed = [0] if isinstance(options.columns, slice) else options.columns or []
    if any(isinstance(choice, int) for choice in (options.counts, *listed)):
        return len([number for number in numbers if number > 1]) > max(2, len(names) // 2)
    is_range = numbers == list(range(numbers[0], numbers[0] + len(numbers))) and len(numbers) > 1
    is_range |= len(numbers) > 2 and sorted(numbers) == list(range(len(numbers)))
    others = [
        at
        for at, name in enumerate(names)
        if name and name.isdecimal() and len(name) < 19 and cells.level(name) is None
    ]
    if is_range and len(others) == 1 and all(row[others[0] :][:1] == ["1"] for row in below):
        raise InvalidInput(
            f"its first row may be the header that pandas writes, or a sample with the count "
            f"{names[others[0]]}; pass header=True, or header=False and counts={others[0]}"
        )
    return is_range or len(others) > 1
