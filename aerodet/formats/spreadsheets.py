"""CSV files that a spreadsheet opens safely, and reading them as a spreadsheet saves them."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import MAX_BYTES, reading

# A spreadsheet runs text with such a start as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@contextmanager
def writing_rows(
    path: Path, header: Sequence[str], texts: Iterable[object]
) -> Iterator[Callable[[Iterable[Iterable[Any]]], None]]:
    """Yield a function that adds rows. None and NaN become empty cells.

    `texts` are the names that the rows will hold. Excel needs a byte-order mark to read accents,
    but the mark gets in the way of scripts, so a file of plain ASCII has none.
    """
    plain = all(str(text).isascii() for text in (*header, *texts))
    with path.open("w", encoding="utf-8" if plain else "utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        yield lambda rows: writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return value if value == value else None


def as_written(cell: str) -> str:
    """Return a cell's text without the apostrophe that kept it from being a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_columns(
    path: Path, names: Collection[str], needed: str, layout: tuple[Sequence[str], str] | None = None
) -> tuple[dict[str, list[str]], list[int]]:
    """Return the columns that have one of the lower-case `names`, and each row's line number.

    The header is the first line with the column `needed`. It also tells the delimiter. For a file
    without one, `layout` gives the columns and the delimiter.
    """
    with reading(path, MAX_BYTES), path.open(encoding="utf-8-sig", newline="") as file:
        header, delimiter, above = (*layout, 0) if layout else _header(file, needed, path)
        columns: dict[int, list[str]] = {n: [] for n, name in enumerate(header) if name in names}
        rows, lines = csv.reader(file, delimiter=delimiter, skipinitialspace=True), []
        try:
            for row in filter(any, rows):
                if any(row[len(header) :]):
                    raise csv.Error(f"has {len(row)} cells, but the header has {len(header)}")
                lines.append(above + rows.line_num)
                for n, column in columns.items():
                    column.append(row[n].strip() if n < len(row) else "")
        except csv.Error as error:
            raise AerodetError(f"{path}:{above + rows.line_num}: {error}.") from None
    return {header[n]: column for n, column in columns.items()}, lines


def _header(lines: Iterable[str], needed: str, path: Path) -> tuple[list[str], str, int]:
    for number, line in enumerate(lines, 1):
        delimiter = max(",;\t", key=line.count)
        names = [name.strip().strip('"').lower() for name in line.split(delimiter)]
        if needed in names:
            return names, delimiter, number
    raise AerodetError(f"{path}: has no column '{needed}'.")
