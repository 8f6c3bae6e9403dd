"""Slurm's way of writing array indexes: `0-15:4,20,22-24%2`."""

import re
from collections.abc import Iterator, Sequence

from broker.executors.interface import Indexes
from broker.messages import index_ranges

# Slurm's own ceiling on MaxArraySize.
_MOST = 4_000_001


def parse(text: str, most: int = _MOST) -> Indexes:
    """Raises ValueError for anything else, and for over `most` tasks before it has counted them out."""
    listed, percent, throttle = text.replace("[", "").replace("]", "").partition("%")
    if percent and not re.fullmatch(r"[0-9]{1,9}", throttle):
        raise ValueError("`%` needs a number")
    if not (ranges := index_ranges.parse(listed)):
        raise ValueError("expected ascending ranges of indexes, such as 0-15:4,20%2")
    if not (values := index_ranges.merge(ranges, most)):
        raise ValueError(f"an array has at most {most:,} tasks")
    return Indexes(values, int(throttle or 0) or None)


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
