"""Reads the examples' CSV files, and stops with the file and line of anything unexpected."""

import csv
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def read_csv(
    path: Path, delimiter: str = ",", optional: str | None = None, **columns: Callable[[str], Any]
) -> list[tuple[Any, ...]]:
    """The named columns of every row, each cell through its column's parser.

    A row that lacks the `optional` column is left out, and then no row need remain.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
            stripped = ([cell.strip() for cell in row] for row in reader)
            rows = (row for row in stripped if any(row))
            header = next(rows, None)
            if header is None:
                raise SystemExit(f"{path}: the file is empty")
            names = [name.lower() for name in header]
            if any(names.count(name.lower()) != 1 for name in columns):
                raise ValueError(
                    f"expected the columns {[*columns]}, separated by {delimiter!r}, not {header}"
                )
            places = {name: names.index(name.lower()) for name in columns}
            cells = (_cells(row, header, places) for row in rows)
            parsed = [_parse(row, columns) for row in cells if not optional or row[optional]]
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SystemExit(f"{path}: save it as UTF-8 text") from None
    except (csv.Error, ValueError) as error:
        raise SystemExit(f"{path}, line {reader.line_num}: {error}") from None
    if not parsed and not optional:
        raise SystemExit(f"{path}: no rows below the header")
    return parsed


def integer(text: str) -> int:
    """Also "5.0", as pandas writes it, if a float holds that number exactly."""
    number = int(text.removesuffix(".0"))
    if abs(number) >= (2**53 if text.endswith(".0") else 2**63):
        raise ValueError("too large")
    return number


def word(text: str) -> str:
    """One spelling for what reads the same: in any case, with any form of accent or quote."""
    return unicodedata.normalize("NFKD", text).translate(PLAIN_QUOTES).strip().lower()


def words(text: str) -> list[str]:
    return [word(part) for part in text.split("|") if part.strip()]


def _cells(row: list[str], header: list[str], places: dict[str, int]) -> dict[str, str]:
    if row == header:
        raise ValueError("the header appears again")
    if len(row) != len(header):
        raise ValueError(f"expected {len(header)} cells, not {len(row)}")
    return {name: row[place] for name, place in places.items()}


def _parse(cells: dict[str, str], columns: dict[str, Callable[[str], Any]]) -> tuple[Any, ...]:
    values = []
    for name, parse in columns.items():
        cell = cells[name]
        if not cell:
            raise ValueError(f"{name} is empty")
        try:
            values.append(parse(cell))
        except ValueError as error:
            raise ValueError(f"bad {name} {cell!r}: {error}") from None
    return tuple(values)
