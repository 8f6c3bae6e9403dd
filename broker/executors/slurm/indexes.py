"""Slurm's way of writing array indexes: `0-15:4,20,22-24%2`."""

import re
from collections.abc import Iterator, Sequence

from broker.executors.interface import Indexes
from broker.messages.fields import MAX_INDEX

_RUN = re.compile(r"(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?", re.ASCII)
# Slurm's own ceiling on MaxArraySize.
_MOST = 4_000_001


def parse(text: str, most: int = _MOST) -> Indexes:
    """Raises ValueError for anything else, and for over `most` tasks before it has counted them out."""
    listed, percent, throttle = text.replace("[", "").replace("]", "").partition("%")
    if percent and not re.fullmatch(r"[0-9]{1,9}", throttle):
        raise ValueError("`%` needs a number")
    runs, total = [], 0
    for piece in listed.split(","):
        match = _RUN.fullmatch(piece.strip())
        if not match:
            raise ValueError("expected indexes such as 0-15:4,20%2")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or last > MAX_INDEX or not step:
            raise ValueError(f"{piece} is not an ascending range of indexes")
        runs.append(range(first, last + 1, step))
        total += len(runs[-1])
        if total > most:
            raise ValueError(f"an array has at most {most:,} tasks")
    values = runs[0] if len(runs) == 1 else compact(sorted({index for run in runs for index in run}))
    return Indexes(values, int(throttle or 0) or None)


def compact(values: list[int]) -> Sequence[int]:
    """Ascending values, as a `range` if they are evenly spaced."""
    if not values:
        return values
    even = range(values[0], values[-1] + 1, values[1] - values[0] if len(values) > 1 else 1)
    return even if len(even) == len(values) and list(even) == values else values


def spell(values: Sequence[int], *, steps: bool = True) -> str:
    """Only sbatch reads `:step`; for scancel and scontrol pass `steps=False`."""
    return ",".join(_runs(values, steps))


def _runs(values: Sequence[int], steps: bool) -> Iterator[str]:
    start = 0
    while start < len(values):
        step = values[start + 1] - values[start] if steps and start + 1 < len(values) else 1
        end = start
        while end + 1 < len(values) and values[end + 1] - values[end] == step:
            end += 1
        if end - start < 2:
            yield str(values[start])
            start += 1
        else:
            yield f"{values[start]}-{values[end]}" + (f":{step}" if step > 1 else "")
            start = end + 1
