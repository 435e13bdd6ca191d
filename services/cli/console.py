"""Messages and tables for the terminal. Text from users, files and models is shown, and never obeyed."""

import re
import sys
from collections.abc import Sequence
from itertools import chain, repeat
from typing import TextIO

# Control characters other than tab and newline, bidirectional overrides, and surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Makes text safe to print. It works on single characters, so a stream may be escaped piece by piece."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def print_stderr(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_table(rows: list[list[str]], file: TextIO | None = None, min_widths: Sequence[int] = ()) -> None:
    """Prints each row whole, on one line. `min_widths` aligns rows that are printed by separate calls."""
    from rich.console import Console  # `octavo serve` prints no table, and its workers wait for its imports
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for row in rows:
        cells = (cell if cell.isprintable() else ascii(cell) for cell in row)
        widths = chain(min_widths, repeat(0))
        table.add_row(*(Text(cell.ljust(next(widths))) for cell in cells))
    for line in Console(width=sys.maxsize).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip(), file=file, flush=True)
