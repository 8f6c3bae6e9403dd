"""Giving a subscriber each event once."""

from collections import OrderedDict
from collections.abc import Hashable

import msgspec

from broker.messages.events import Event, JobState, TaskState

# Beyond this many jobs, one subscription to every job costs the server less than one for each.
MAX_SELECTED_JOBS = 64
# Repeats follow closely on their first delivery, so only the latest jobs need remembering.
REMEMBERED = 200_000


class Deduplicator:
    """Remembers the highest `seq` of recent jobs and tasks, and recent events that have no `seq`."""

    def __init__(self) -> None:
        self._latest: OrderedDict[Hashable, int] = OrderedDict()

    def add(self, event: Event) -> bool:
        """Remember the event, and return whether it is new."""
        key, seq = _identity(event)
        if seq <= self._latest.get(key, 0):
            return False
        self._latest[key] = seq
        self._latest.move_to_end(key)
        if len(self._latest) > REMEMBERED:
            self._latest.popitem(last=False)
        return True

    def skips(self, event: JobState | TaskState) -> bool:
        """Whether a change lies between this one and the last one seen."""
        key, seq = _identity(event)
        return seq > self._latest.get(key, seq) + 1


def _identity(event: Event) -> tuple[Hashable, int]:
    if isinstance(event, JobState):
        return (event.tenant, event.job_id), event.seq
    if isinstance(event, TaskState):
        return (event.tenant, event.job_id, event.index), event.seq
    # Other events are known by their content, including their time, because `history` has no `ce-id`.
    return hash(msgspec.json.encode(event, order="deterministic")), 1
