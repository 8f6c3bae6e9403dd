"""How much more memory or time a retry asks for."""

import math
from collections.abc import Callable

from msgspec import Struct

from broker.messages import units
from broker.messages.job import Resources
from broker.messages.records import Record
from broker.messages.retry import Retry
from broker.messages.states import Reason

# Says why the cluster could never run the job with these resources, or returns None if it could.
Obstacle = Callable[[Resources], str | None]

_MEBIBYTE = 1024**2


class CannotRaise(Exception):
    """The job cannot be given more of what it ran out of. The message says why."""


class _Resource(Struct, frozen=True):
    field: str
    noun: str
    step: int  # Amounts are whole multiples of this, which every scheduler takes as they are.
    most: int
    parse: Callable[[str], int]
    format: Callable[[int], str]

    def of(self, amount: int) -> Resources:
        text = self.format(amount)
        return Resources(memory=text) if self.field == "memory" else Resources(walltime=text)


_MEMORY = _Resource("memory", "memory", _MEBIBYTE, units.MAX_SIZE, units.parse_size, units.format_size)
_TIME = _Resource("walltime", "time", 1, units.MAX_DURATION, units.parse_duration, units.format_duration)


def needs_more(retry: Retry, reason: str | None) -> bool:
    if reason == Reason.OUT_OF_MEMORY:
        return retry.memory_factor > 1
    return reason == Reason.TIME_LIMIT and retry.walltime_factor > 1


def more(
    retry: Retry,
    reason: str | None,
    asked: Resources,
    record: Record,
    obstacle: Obstacle,
    *,
    may_leave: bool = False,
) -> Resources | None:
    """The exhausted resource alone, raised as far as the factor, the cap and the cluster allow.

    The scheduler's `record` tells what the job had if that came from a directive or from a default. A job
    that `may_leave` asks for more than this cluster has, rather than end.
    """
    if not needs_more(retry, reason):
        return None
    if reason == Reason.OUT_OF_MEMORY:
        kind, factor, cap = _MEMORY, retry.memory_factor, retry.max_memory
        per_node = (record.memory_bytes or 0) // (record.node_count or 1)
        had = max(kind.parse(asked.memory) if asked.memory else 0, per_node)
    else:
        kind, factor, cap = _TIME, retry.walltime_factor, retry.max_walltime
        # A scheduler may have rounded the limit up, and the same limit again would be no more time.
        had = max(kind.parse(asked.walltime) if asked.walltime else 0, record.walltime_seconds or 0)
    cannot = f"it cannot be given more {kind.noun}"
    if not had:
        raise CannotRaise(f"{cannot}, because its limit is not known; set `resources.{kind.field}`")
    low = had // kind.step
    high = min(math.ceil(had * factor / kind.step), (kind.parse(cap) if cap else kind.most) // kind.step)
    if high <= low:
        raise CannotRaise(f"{cannot} than `max_{kind.field}`, {cap or kind.format(kind.most)}")
    wanted = kind.of(high * kind.step)
    if not (why := obstacle(wanted)):
        return wanted
    least = low
    while high - low > 1:
        middle = (low + high) // 2
        if found := obstacle(kind.of(middle * kind.step)):
            high, why = middle, found
        else:
            low = middle
    if low > least:
        return kind.of(low * kind.step)
    if may_leave:
        return wanted
    raise CannotRaise(f"{cannot} than {kind.format(had)} ({why})")
