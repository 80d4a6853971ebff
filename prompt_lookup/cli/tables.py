"""Format figures as Markdown tables."""

from collections.abc import Sequence
from statistics import median

from prompt_lookup.cli.stderr import escape_controls

Table = Sequence[Sequence[str]]  # its first row is the heading


def print_table(table: Table) -> None:
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    for row in (table[0], ["-" * width for width in widths], *table[1:]):
        print(escape_controls("| " + " | ".join(map(str.ljust, row, widths)) + " |"))


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Format the median and the range of the values."""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"
