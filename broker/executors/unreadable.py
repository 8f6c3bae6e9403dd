"""Reporting scheduler output that a parser could not read.

A parser that meets such a row carries on with a safe value, so that one odd job does not hide the others.
It must also say so, or a change in a scheduler's format would leave jobs unfinished with nobody told.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from broker.executors.interface import SchedulerError

_MAX_QUOTED = 500


class Row(NamedTuple):
    command: str
    text: str


_collected: ContextVar[list[Row] | None] = ContextVar("unreadable rows", default=None)


def report(command: str, text: str) -> None:
    """Tell the enclosing `collect` block that this part of the command's output could not be read."""
    if (rows := _collected.get()) is not None:
        rows.append(Row(command, text[:_MAX_QUOTED]))


def check(
    command: str,
    fields: Mapping[str, str],
    parsers: Mapping[str, Callable[[str], object]],
    absent: Container[str] = ("",),
) -> None:
    """Report a row if the parser of any of its fields gives None. `absent` are the ways to print no value."""
    odd = [
        name
        for name, parse in parsers.items()
        if name in fields and fields[name] not in absent and parse(fields[name]) is None
    ]
    if odd:
        report_fields(command, fields, *odd)


def report_fields(command: str, fields: Mapping[str, str], *odd: str) -> None:
    """Report a row with the fields that are odd or missing first, since a long one is cut."""
    names = dict.fromkeys([*odd, *fields])
    report(command, ", ".join(f"{name}={fields.get(name, '(missing)')}" for name in names))


@contextmanager
def reading(what: str) -> Iterator[list[Row]]:
    """Collect unreadable rows, and turn an exception in a parser into a SchedulerError.

    A block that is inside another hands its rows on to that one.
    """
    outer = _collected.get()
    with collect() as rows:
        try:
            yield rows
        except (ValueError, LookupError, ArithmeticError) as error:
            report(f"the {what}", repr(error))
            raise SchedulerError(f"the output of the {what} cannot be read") from error
        finally:
            if outer is not None:
                outer += rows


@contextmanager
def collect() -> Iterator[list[Row]]:
    """Gather the rows that parsers report within the block."""
    rows: list[Row] = []
    token = _collected.set(rows)
    try:
        yield rows
    finally:
        _collected.reset(token)
