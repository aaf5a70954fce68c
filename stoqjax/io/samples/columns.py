"""Which columns of a table hold bits, which holds counts, and which are left out."""

from typing import Any, NamedTuple

from stoqjax.errors import InvalidInput
from stoqjax.io.samples import cells
from stoqjax.io.samples.counts import is_count_name

# Columns that pandas, dimod and people put beside the bits.
_BESIDE = {"", "index", "idx", "id", "row", "shot", "sample", "energy"}
_BESIDE_COUNTS = {"chain_break_fraction", "probability", "prob"}


class Options(NamedTuple):
    """The keywords of `read_samples`, and whether the file's name says CSV or TSV."""

    header: bool | None
    columns: Any
    counts: int | str | None
    named_csv: bool


def is_beside(name: str | None, has_counts: bool) -> bool:
    is_unnamed = name is not None and name.startswith("unnamed:")
    return is_unnamed or name in _BESIDE or (has_counts and name in _BESIDE_COUNTS)


def find_roles(
    names: list[Any], rows: list[list[str]], options: Options
) -> tuple[list[int], int | None, int | None]:
    """The columns of bits, that of the counts, and the first number of an unnamed index."""
    everything = range(len(names))
    chosen = None
    if isinstance(options.columns, slice):
        chosen = list(everything[options.columns])
    elif options.columns is not None:
        chosen = [_position(column, names) for column in options.columns]
    named = [i for i in everything if is_count_name(names[i]) and i not in (chosen or [])]
    if options.counts is not None:
        named = [_position(options.counts, names)]
    if len(named) > 1:
        raise InvalidInput("several columns are named as counts; choose one with counts=")
    counts = named[0] if named else None
    rest = [i for i in (everything if chosen is None else chosen) if i != counts]
    if not rest:
        raise InvalidInput("no column is left for the bits")
    if chosen is not None:
        return rest, counts, None

    beside = [i for i in rest if is_beside(names[i], counts is not None)]
    if beside == rest:  # As in "sample,count".
        beside.remove(next((i for i in rest if names[i] == "sample"), rest[0]))
    for i in beside:
        levels = [cells.level(row[i]) for row in rows]
        if counts is None and None not in levels and len(set(levels)) < len(levels):
            raise InvalidInput(
                f"column {i + 1}, named {names[i]!r}, holds only bits, and may or may not be part "
                "of the samples; rename or remove it, or pass columns="
            )
    bits = [i for i in rest if i not in beside]
    # A spreadsheet's table need not start in its first column.
    while len(bits) > 1 and names[bits[0]] is None and not any(row[bits[0]] for row in rows):
        del bits[0]
    # An index of one or two rows looks like bits, except beside truth values.
    is_clear = len(rows) > 2 or (names[0] is None and all(map(str.isalpha, rows[0][1:])))
    if len(bits) > 1 and bits[0] == 0 and is_clear and not rows[0][0].isalpha():
        for index in (0, 1):
            if [cells.number(row[0]) for row in rows] == list(range(index, index + len(rows))):
                return bits[1:], counts, index
    return bits, counts, None


def _position(column: Any, names: list[Any]) -> int:
    if isinstance(column, str) and cells.bare(column) in names:
        return names.index(cells.bare(column))
    if type(column) is int and -len(names) <= column < len(names):
        return column % len(names)
    raise InvalidInput(
        f"there is no column {column!r}; give a name in the header, or a position from 0 to "
        f"{len(names) - 1}"
    )
