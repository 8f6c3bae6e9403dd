"""Printing. Every `str` that passes through here is shown as text, never as markup or a terminal escape."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from broker.messages.states import Refusal

Cell = Text | str | int | None

# Besides the C0 controls, these can mislead a terminal: DEL, the C1 controls, line separators, overrides of
# the writing direction, and the surrogates that stand for undecodable bytes.
_OTHER_CONTROLS = "\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_CONTROLS = re.compile(f"[\x00-\x1f{_OTHER_CONTROLS}]")
_CONTROLS_BUT_LAYOUT = re.compile(f"[\x00-\x08\x0b\x0c\x0e-\x1f{_OTHER_CONTROLS}]")
_CONTROLS_THAT_JSON_ALLOWS = re.compile(f"[{_OTHER_CONTROLS}]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


out = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def clean(value: str, *, layout: bool = False) -> str:
    """Spell out control characters, as in `\\x1b`. With `layout`, line ends and tabs stay."""
    pattern = _CONTROLS_BUT_LAYOUT if layout else _CONTROLS
    return pattern.sub(lambda found: found[0].encode("unicode_escape").decode(), value)


def text(value: Cell, style: str = "") -> Text:
    """Return one line that is safe to print. Use this for every `Text` that holds someone else's words."""
    shown = _cleaned(value)
    return shown if isinstance(shown, Text) else Text(shown, style)


def line(*parts: Cell) -> Text:
    """Join the parts that are not empty with spaces."""
    return Text(" ").join(shown for part in parts if (shown := text(part)))


def say(*parts: Cell) -> None:
    if out.is_terminal:
        out.print(line(*parts))
    else:
        _print_plain([line(*parts).plain])


def note(*parts: Cell) -> None:
    """Print to standard error, so that the next command of a pipe does not read it."""
    err.print(line(*parts))


def error(message: str) -> None:
    first, *rest = message.strip().split("\n")
    note(text("error:", "bold red"), first)
    for more in rest:
        note(more)


def refusal(job_id: str, refused: Refusal) -> None:
    error(refused.message if job_id in refused.message.split() else f"{job_id}: {refused.message}")


def print_json(value: object) -> None:
    """Print structs or plain values as one line of JSON."""
    encoded = msgspec.json.encode(value).decode()
    write(_CONTROLS_THAT_JSON_ALLOWS.sub(lambda found: f"\\u{ord(found[0]):04x}", encoded).encode() + b"\n")


def write(data: bytes, *, stderr: bool = False) -> None:
    """Write exactly these bytes, except to a terminal, where control characters are spelt out."""
    stream = sys.stderr if stderr else sys.stdout
    if stream.isatty():
        stream.write(clean(data.decode(errors="replace"), layout=True))
    else:
        stream.buffer.write(data)
    stream.flush()


def columns(
    headers: Sequence[str] | None, rows: Iterable[Sequence[Cell]], *, right: Collection[str] = ()
) -> list[Text]:
    """Return aligned lines, without the empty columns. `right` names the columns to align right.

    Unlike rich's tables it never cuts or folds an id, so that each row can be copied or searched.
    """
    lines = [Text.assemble(*parts) for parts in _aligned(headers, rows, right)]
    for shown in lines:
        shown.rstrip()
    return lines


def table(
    headers: Sequence[str] | None, rows: Iterable[Sequence[Cell]], *, right: Collection[str] = ()
) -> None:
    if not out.is_terminal:
        _print_plain("".join(map(str, parts)).rstrip() for parts in _aligned(headers, rows, right))
    elif lines := columns(headers, rows, right=right):
        out.print(Text("\n").join(lines))


def _aligned(
    headers: Sequence[str] | None, rows: Iterable[Sequence[Cell]], right: Collection[str]
) -> list[list[Text | str]]:
    """Return each line's cells with the spaces between them. Only cells that have a style are a `Text`."""
    grid = [[_cleaned(cell) for cell in row] for row in rows]
    lines: list[list[Text | str]] = [[] for _ in range(len(grid) + bool(headers))]
    for position, cells in enumerate(zip(*grid, strict=True)):
        if not any(cells):
            continue
        header = headers[position] if headers else None
        column = [text(header, "bold"), *cells] if headers else cells
        sizes = [cell_len(str(cell)) for cell in column]
        # One very long cell pushes its own row aside, not every row.
        width = max((size for size in sizes if size <= 80), default=0)
        for parts, cell, size in zip(lines, column, sizes, strict=True):
            padding = " " * (width - size)
            parts.extend((padding, cell, "  ") if header in right else (cell, f"{padding}  "))
    return lines if grid else []


def _cleaned(cell: Cell) -> Text | str:
    if isinstance(cell, Text):
        return cell
    return "" if cell is None else clean(str(cell))


def _print_plain(lines: Iterable[str]) -> None:
    """A pipe or a file gets no styles, and rich takes several times as long to find that out."""
    print("".join(f"{shown}\n" for shown in lines), end="", flush=True)
