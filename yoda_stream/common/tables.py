"""Plain-text tables for the terminal."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

_CONSOLE_WIDTH = 1000  # Wide enough that no cell is wrapped or truncated.


def print_table(header: list[str], rows: Iterable[list[str]], *, is_numeric: bool = False) -> None:
    """Print `rows` under `header`. If `is_numeric`, right-align all columns but the first."""
    table = Table(*header, box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right" if is_numeric else "left"
    for row in rows:
        table.add_row(*row)
    console = Console(width=_CONSOLE_WIDTH, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(map(str.rstrip, capture.get().splitlines())))
