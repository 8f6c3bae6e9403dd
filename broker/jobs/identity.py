"""Which allocation a row of the scheduler's queue belongs to.

A scheduler that has lost its state hands out the same ids again, so an id alone proves nothing. A row belongs
to the allocation whose tag it carries. A site's filter can rewrite everything that carries the tag, and then
times decide: a job that took over an id was submitted after the last moment at which that id was ours.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from enum import Enum, auto
from operator import attrgetter

from more_itertools import map_reduce
from msgspec.structs import replace

from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.jobs.model import Allocation, JobRecord, Owned
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable

# Times come in whole seconds, so two hosts whose clocks agree may still differ by this much.
ROUNDING = 2
# How far apart their clocks may be where nobody keeps them in step.
CLOCK_SLACK = 120


class Ownership(Enum):
    OURS = auto()
    UNSURE = auto()
    OTHER = auto()


def followed(table: JobTable) -> list[Owned]:
    """The allocations whose native ids a poll asks about."""
    return [
        owned
        for phase in (Phase.LIVE, Phase.CLOSING)
        for owned in table.allocations_in[phase].values()
        if owned[1].native_id and not owned[1].share
    ]


class RowMatcher:
    """Matches one site's rows. `submit_times` has, by uid, when each submit command returned."""

    def __init__(self, table: JobTable, prefix: str) -> None:
        self._table, self._prefix = table, prefix
        self.submit_times: dict[str, float] = {}
        self._most_ahead = math.inf  # In seconds. See `_compare_clocks`.

    def _untagged(self, rows: Sequence[SchedulerRow]) -> list[tuple[Owned, list[SchedulerRow]]]:
        """The allocations whose id is listed without any tag, each with those rows."""
        by_id = map_reduce((row for row in rows if row.tag is None), attrgetter("native_id"))
        if not by_id:
            return []
        tagged = {row.native_id for row in rows if row.tag is not None}
        return [
            (owned, by_id[id])
            for owned in followed(self._table)
            if (id := owned[1].native_id) and id in by_id and id not in tagged
        ]

    def submit_times_wanted(self, rows: Sequence[SchedulerRow]) -> list[Allocation]:
        """The allocations that must be in `submit_times` before these rows can be matched."""
        known = self._table.allocations
        self.submit_times = {uid: time for uid, time in self.submit_times.items() if uid in known}
        return [
            allocation
            for (_, allocation), _ in self._untagged(rows)
            if allocation.uid not in self.submit_times and not _listed_submit_time(allocation)
        ]

    def attribute(
        self, rows: Sequence[SchedulerRow], now: float, grace: float
    ) -> Generator[None, None, dict[str, list[SchedulerRow]]]:
        """Return the rows by uid, with a step for each. `now` is by the cluster's clock.

        A row that is certainly an allocation's gets its tag. A row that only may be is replaced by a BUSY one
        with no tag, so that the allocation learns nothing from it, is not acted on, and is not given up.
        """
        grouped = defaultdict(list)
        # A script can remove the tag from its own task of an array, so one tagged row speaks for the others.
        tags = {row.native_id: row.tag for row in rows if row.tag and row.native_id}
        for row in rows:
            yield
            tag = row.tag or tags.get(row.native_id)
            if not tag or not tag.startswith(self._prefix):
                continue
            uid = tag.removeprefix(self._prefix)
            if row.native_id:
                grouped[uid].append(row if row.tag else replace(row, tag=tag))
            elif owned := self._table.allocations_in[Phase.LIVE].get(uid):
                grouped[uid].append(_unsure(owned[1]))  # The row's id could not be read.
        self._compare_clocks(grouped)
        for (job, allocation), own in self._untagged(rows):
            yield
            ownership = self._ownership(job, allocation, own, now, grace)
            if ownership is Ownership.OURS:
                grouped[allocation.uid] += [replace(row, tag=self._prefix + allocation.uid) for row in own]
            elif ownership is Ownership.UNSURE and allocation.open:
                grouped[allocation.uid].append(_unsure(allocation))
        return dict(grouped)

    def submitted_between(self, job: JobRecord, allocation: Allocation) -> tuple[float, float] | None:
        """A row of accounting with its id and no tag is the allocation's if it was submitted in this span."""
        earliest = (allocation.sent_at or job.accepted_at) - ROUNDING
        latest = self._last_ours(job, allocation)
        return (
            None if latest is None else (min(earliest, _listed_submit_time(allocation) or earliest), latest)
        )

    def _last_ours(self, job: JobRecord, allocation: Allocation) -> float | None:
        """The last moment at which the native id is known to have been this allocation's."""
        # An exit record does not count, since a script can outlive the scheduler's memory of it.
        attempts = self._table.all_attempts(job, allocation)
        times = [attempt.started_at + ROUNDING for _, attempt in attempts if attempt.started_at]
        if listed := _listed_submit_time(allocation):
            times.append(listed)
        elif allocation.uid in self.submit_times:
            times.append(self.submit_times[allocation.uid] + ROUNDING)
        return max(times, default=None)

    def _ownership(
        self, job: JobRecord, allocation: Allocation, rows: Sequence[SchedulerRow], now: float, grace: float
    ) -> Ownership:
        """All the rows of one id are of one job, so the strongest evidence in any of them holds for all."""
        earliest = (allocation.sent_at or job.accepted_at) - CLOCK_SLACK
        latest = self._last_ours(job, allocation) or 0
        attempts = [attempt for _, attempt in self._table.all_attempts(job, allocation)]
        starts = [one.started_at for one in attempts if one.started_at and one.exit is None]
        stops = [one.exit.time for one in attempts if one.exit and one.exit.told_to_stop]
        restarts = (allocation.record and allocation.record.restarts) or 0
        ownership = Ownership.OTHER
        for record in (row.record for row in rows):
            moment = record and (record.submitted_at or record.started_at)
            if not record or not moment:
                ownership = Ownership.UNSURE  # The row could not be read.
                continue
            time = moment.timestamp()
            if earliest <= time <= latest:
                return Ownership.OURS
            if (record.restarts or 0) > restarts:
                # A requeued job may get a new submit time, soon after its script was told to stop.
                if _near(time, stops):
                    return Ownership.OURS
                ownership = Ownership.UNSURE
            elif record.submitted_at is None:
                # Some schedulers show only when a running job started, and its start record may be late.
                ownership = Ownership.UNSURE if now < time + grace else ownership
            elif record.started_at and not _listed_submit_time(allocation):
                # It started when ours did, so the scheduler's clock may just be ahead.
                explained = time <= latest + self._most_ahead and _near(record.started_at.timestamp(), starts)
                ownership = Ownership.UNSURE if explained else ownership
        return ownership

    def _compare_clocks(self, queue: Mapping[str, Sequence[SchedulerRow]]) -> None:
        """Learn from the job that was sent last how far ahead the scheduler's clock can be.

        No job is submitted before it is sent, so the time between the two is an upper bound.
        """
        known = self._table.allocations
        sent = ((known[uid][1].sent_at or 0, uid) for uid in queue if uid in known)
        sent_at, uid = max(sent, default=(0, ""))
        record = queue[uid][0].record if sent_at else None
        if record and record.submitted_at:
            self._most_ahead = max(0, record.submitted_at.timestamp() - sent_at) + ROUNDING


def _unsure(allocation: Allocation) -> SchedulerRow:
    return SchedulerRow(native_id=allocation.native_id or "", tag=None, state=SchedulerState.BUSY)


def _listed_submit_time(allocation: Allocation) -> float | None:
    """The submit time in the last row that was certainly the allocation's, by the scheduler's own clock."""
    record = allocation.record
    return record.submitted_at.timestamp() if record and record.submitted_at else None


def _near(time: float, others: Iterable[float]) -> bool:
    return any(abs(time - other) <= CLOCK_SLACK for other in others)


def shown(allocation: Allocation, queue: Mapping[str, Sequence[SchedulerRow]]) -> list[SchedulerRow]:
    """The rows that prove the native id to be the allocation's. Without one, it may not be acted on."""
    return [row for row in queue.get(allocation.uid, ()) if row.tag and row.native_id == allocation.native_id]
