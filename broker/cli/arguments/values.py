"""Values as they are typed on a command line."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated

from cyclopts import Parameter

from broker.cli.arguments.options import UsageError
from broker.messages import index_ranges, units
from broker.messages.job import MAX_TASKS
from broker.messages.states import State

Labels = Annotated[
    tuple[str, ...], Parameter(name=("--label", "-l"), metavar="KEY=VALUE", show_default=False)
]
States = Annotated[tuple[str, ...], Parameter(name=("--state", "-s"), metavar="STATE", show_default=False)]
Cluster = Annotated[str | None, Parameter(alias="-c", metavar="NAME")]
Moment = Annotated[str | None, Parameter(metavar="TIME")]
JobId = Annotated[str, Parameter(metavar="JOB_ID")]


def pairs(option: str, given: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in given:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"{option} takes KEY=VALUE, not {pair!r}")
        if found.setdefault(key, value) != value:
            raise UsageError(f"{option} has two values for {key!r}")
    return found


def items(given: Iterable[str]) -> list[str]:
    """Return the items of an option that may be repeated, and may list several with commas."""
    # Empty items are kept and refused later, because an unset shell variable must not mean "all" or "none".
    return [item.strip() for value in given for item in value.split(",")]


def states(given: Iterable[str]) -> list[State]:
    names = [name.lower().replace("canceled", "cancelled") for name in items(given)]
    if unknown := [name for name in names if name not in list(State)]:
        raise UsageError(f"--state takes {', '.join(State)}, not {unknown[0]!r}")
    return [State(name) for name in names]


def moment(option: str, given: str | None, *, ahead: bool = False) -> datetime | None:
    """Parse an ISO 8601 time, local unless it has a zone, or a span before now (after now, if `ahead`)."""
    if given is None:
        return None
    try:
        return datetime.fromisoformat(given.strip().upper()).astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    try:
        # A span such as 09:30:00 or 01-05 is refused, because it could also be a time of day or a date.
        if ":" not in given and "-" not in given:
            return datetime.now(UTC) + timedelta(seconds=units.parse_duration(given)) * (1 if ahead else -1)
    except ValueError:
        pass
    raise UsageError(f"{option} takes a time such as 2027-01-05T09:30, or a span such as 2h, not {given!r}")


def seconds(option: str, given: str | None) -> float | None:
    if given is None:
        return None
    try:
        return units.parse_duration(f"{given}s" if given.replace(".", "").isdigit() else given)
    except ValueError:
        raise UsageError(f"{option} takes seconds, or a span such as 1h30m, not {given!r}") from None


def indexes(given: Iterable[str]) -> list[int]:
    found: set[int] = set()
    for item in items(given):
        chosen = _range(item)
        if not chosen:
            raise UsageError(f"--index takes numbers and ranges such as 3,7-9, not {item!r}")
        found.update(chosen[: MAX_TASKS + 1])
        if len(found) > MAX_TASKS:
            raise UsageError(f"--index takes at most {MAX_TASKS:,} tasks")
    return sorted(found)


def array(given: str) -> dict[str, object]:
    span, percent, throttle = given.strip().partition("%")
    ranges = index_ranges.parse(span)
    if not ranges or (percent and not re.fullmatch(r"[0-9]{1,10}", throttle)):
        raise UsageError(f"--array takes indexes such as 0-99, 0-99:2%10 or 4,8,12, not {given[:200]!r}")
    fields: dict[str, object]
    if len(ranges) == 1:
        fields = {"start": ranges[0].start, "end": ranges[0].stop - 1, "step": ranges[0].step}
    elif merged := index_ranges.merge(ranges, MAX_TASKS):
        fields = {"indexes": list(merged)}
    else:
        raise UsageError(f"--array takes at most {MAX_TASKS:,} tasks")
    return fields | ({"max_running": int(throttle)} if percent else {})


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:40]} is not a number that JSON has")
    return value


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return fields


# The default decoder keeps the last of two equal keys, and accepts NaN, which would be sent as null.
JSON = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)


def _range(given: str) -> range | None:
    ranges = index_ranges.parse(given)
    return ranges[0] if ranges and len(ranges) == 1 else None
