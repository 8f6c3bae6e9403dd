"""Reporting scheduler output that a parser could not read.

A parser that meets such a row carries on with a safe value, so that one odd job does not hide the others.
It must also say so, or a change in a scheduler's format would leave jobs unfinished with nobody told.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_MAX_QUOTED = 500


class Row(NamedTuple):
    command: str
    text: str


_collected: ContextVar[list[Row] | None] = ContextVar("unreadable rows", default=None)


def report(command: str, text: str) -> None:
    """Tell the enclosing `collect` block that this part of the command's output could not be read."""
    if (rows := _collected.get()) is not None:
        rows.append(Row(command, text[:_MAX_QUOTED]))


@contextmanager
def collect() -> Iterator[list[Row]]:
    """Gather the rows that parsers report within the block."""
    rows: list[Row] = []
    token = _collected.set(rows)
    try:
        yield rows
    finally:
        _collected.reset(token)
