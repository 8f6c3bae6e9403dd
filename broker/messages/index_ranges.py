"""Lists of array indexes such as `0-15:4,20,22-24`, as the schedulers and the command line write them."""

import re
from collections.abc import Iterable, Sequence

from broker.messages.fields import MAX_INDEX

_RANGE = re.compile(r"\s*(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?\s*", re.ASCII)


def parse(text: str) -> list[range] | None:
    """The ranges as written, none of them empty, or None if the text is no such list."""
    ranges = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)):
            return None
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or not step or (found := range(first, last + 1, step))[-1] > MAX_INDEX:
            return None
        ranges.append(found)
    return ranges


def merge(ranges: Iterable[range], most: int) -> Sequence[int] | None:
    """Each index once and ascending, as a `range` if they are evenly spaced. None if there are over `most`.

    Ranges with steps count in full even where they overlap, so that the work never exceeds the limit.
    """
    joined: list[range] = []
    for part in sorted(set(ranges), key=lambda part: (part.step, part.start)):
        if joined and part.step == 1 and part.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, part.stop))
        else:
            joined.append(part)
    if sum(map(len, joined)) > most:
        return None
    return joined[0] if len(joined) == 1 else compact(sorted(set().union(*joined)))


def expand(text: str, most: int) -> Sequence[int] | None:
    """`parse` and `merge` in one."""
    ranges = parse(text)
    return merge(ranges, most) if ranges else None


def compact(values: Sequence[int]) -> Sequence[int]:
    """The same ascending values, as a `range` if they are evenly spaced."""
    if not values or isinstance(values, range):
        return values
    even = range(values[0], values[-1] + 1, values[1] - values[0] if len(values) > 1 else 1)
    return even if len(even) == len(values) and list(even) == list(values) else values
