"""Reading the file that `--items` names."""

import csv
import io
from pathlib import Path

from broker.cli.arguments import local_files, values
from broker.cli.arguments.options import UsageError
from broker.messages.requests import MAX_REQUEST_BYTES

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def read(path: Path) -> list[object]:
    """The items of an array, from a table with a header, a JSON array, or JSON Lines."""
    text = local_files.read_text(path, MAX_REQUEST_BYTES)
    delimiter = _DELIMITERS.get(path.suffix.lower())
    try:
        items = _table(text, delimiter) if delimiter else _json(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise UsageError(f"{path}: {error}") from None
    if not items:
        raise UsageError(f"{path}: there is no item in it")
    return items


def _table(text: str, delimiter: str) -> list[object]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = (row for row in reader if any(row))
    names = [name.strip() for name in next(rows, [])]
    if len(set(names)) < len(names):
        raise ValueError("two columns have the same name")
    items: list[object] = []
    for row in rows:
        if len(row) != len(names):
            raise ValueError(
                f"line {reader.line_num} has {len(row)} columns, but the header has {len(names)}"
            )
        items.append({"env": dict(zip(names, row, strict=True))})
    return items


def _json(text: str) -> list[object]:
    if text.lstrip().startswith("["):
        return list(values.JSON.decode(text))
    items = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            items += [values.JSON.decode(line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"line {number} is not JSON: {str(error).partition(':')[0]}") from None
    return items
