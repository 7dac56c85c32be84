"""How reports are printed."""

from rich.console import Console
from rich.table import Table


def plain_console() -> Console:
    """Text stays text, whatever brackets or colons a model's name has."""
    return Console(highlight=False, markup=False, emoji=False)


def bare_table(*titles: str) -> Table:
    """A title that starts with ">" makes its column right-aligned."""
    table = Table(box=None, pad_edge=False, padding=(0, 1), collapse_padding=True, show_header=any(titles))
    for title in titles:
        table.add_column(title.removeprefix(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
    return table
