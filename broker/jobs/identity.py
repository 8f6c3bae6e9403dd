"""Whose job a row of the scheduler's queue is.

A scheduler that has lost its state hands out the same ids again, so an id alone proves nothing. A row belongs
to the job whose tag it carries. A site's filter can rewrite everything that carries the tag, and then times
decide: whatever took an id over was submitted after the last moment at which it is known to have been ours.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from msgspec.structs import replace

from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.jobs.model import JobRecord, Progress
from broker.jobs.table import JobTable

# Times come in whole seconds, from hosts whose clocks are kept in step.
ROUNDING = 2
# How far apart those clocks may be where nobody keeps them in step.
CLOCK_SLACK = 120


class Ownership(Enum):
    OURS = auto()
    UNSURE = auto()
    OTHER = auto()


class RowMatcher:
    """What one site knows of its jobs. `receipts` tells when each one's submit command returned."""

    def __init__(self, table: JobTable, prefix: str) -> None:
        self._table, self._prefix = table, prefix
        self.receipts: dict[str, float] = {}

    def untagged(self, rows: Iterable[SchedulerRow]) -> list[tuple[JobRecord, list[SchedulerRow]]]:
        """The jobs whose id is listed without any tag, each with those rows."""
        by_id, tagged = defaultdict(list), set()
        for row in rows:
            if row.tag is None:
                by_id[row.native_id].append(row)
            else:
                tagged.add(row.native_id)
        jobs = self._table.jobs.values() if by_id else ()
        return [
            (job, by_id[id]) for job in jobs if (id := job.native_id) and id in by_id and id not in tagged
        ]

    def receipts_wanted(self, rows: Iterable[SchedulerRow]) -> list[JobRecord]:
        """The jobs whose receipt's time `attribute` needs for these rows."""
        self.receipts = {uid: time for uid, time in self.receipts.items() if uid in self._table.by_uid}
        return [job for job, _ in self.untagged(rows) if job.uid not in self.receipts and not _seen_at(job)]

    def attribute(
        self, rows: Sequence[SchedulerRow], now: float, grace: float
    ) -> dict[str, list[SchedulerRow]]:
        """The rows by uid. `now` is by the cluster's clock.

        A row that is shown to be a job's has its tag. One that only may be is BUSY and has none, so that the
        job takes nothing from it, is not acted on, and is not given up either.
        """
        grouped = defaultdict(list)
        # A script can change what its own task of an array carries.
        tags = {row.native_id: row.tag for row in rows if row.tag and row.native_id}
        for row in rows:
            tag = row.tag or tags.get(row.native_id)
            if not tag or not tag.startswith(self._prefix):
                continue
            uid = tag.removeprefix(self._prefix)
            if row.native_id:
                grouped[uid].append(row if row.tag else replace(row, tag=tag))
            elif (job := self._table.by_uid.get(uid)) and job.native_id and job.outcome is None:
                grouped[uid].append(_unsure(job))  # the row's id could not be read
        for job, own in self.untagged(rows):
            tie = self._tie(job, own, now, grace)
            if tie is Ownership.OURS:
                grouped[job.uid] += [replace(row, tag=self._prefix + job.uid) for row in own]
            elif tie is Ownership.UNSURE and job.outcome is None:
                grouped[job.uid].append(_unsure(job))
        return dict(grouped)

    def submitted_between(self, job: JobRecord) -> tuple[float, float] | None:
        """The submit times with which a row of accounting that has the job's id and no tag is its own."""
        earliest, latest = (job.sent_at or job.accepted_at) - ROUNDING, self._last_ours(job)
        return None if latest is None else (min(earliest, _seen_at(job) or earliest), latest)

    def _runs(self, job: JobRecord) -> Iterable[Progress]:
        return (job, *self._table.tasks.get(job.pk, {}).values())

    def _last_ours(self, job: JobRecord) -> float | None:
        # An exit record does not count, since a script can outlive the scheduler's memory of it.
        times = [run.started_at + ROUNDING for run in self._runs(job) if run.started_at]
        if seen_at := _seen_at(job):
            times.append(seen_at)
        elif job.uid in self.receipts:
            times.append(self.receipts[job.uid] + ROUNDING)
        return max(times, default=None)

    def _tie(self, job: JobRecord, rows: Sequence[SchedulerRow], now: float, grace: float) -> Ownership:
        """All the rows of one id are of one job, so the strongest tie holds for them all."""
        earliest, latest = (job.sent_at or job.accepted_at) - CLOCK_SLACK, self._last_ours(job) or 0
        starts = [run.started_at for run in self._runs(job) if run.started_at and run.exit is None]
        stops = [run.exit.time for run in self._runs(job) if run.exit and run.exit.told_to_stop]
        restarts = (job.record and job.record.restarts) or 0
        tie = Ownership.OTHER
        for record in (row.record for row in rows):
            moment = record and (record.submitted_at or record.started_at)
            if not record or not moment:
                tie = Ownership.UNSURE  # the row could not be read
                continue
            time = moment.timestamp()
            if earliest <= time <= latest:
                return Ownership.OURS
            if (record.restarts or 0) > restarts:
                # Slurm gives a requeued job a new submit time, soon after it has told the script to stop.
                if _near(time, stops):
                    return Ownership.OURS
                tie = Ownership.UNSURE
            elif record.submitted_at is None:
                # Grid Engine shows only when a running job started, and its start record may be late.
                tie = Ownership.UNSURE if now < time + grace else tie
            elif not _seen_at(job) and record.started_at and _near(record.started_at.timestamp(), starts):
                tie = Ownership.UNSURE  # the scheduler's clock may be ahead
        return tie


def _unsure(job: JobRecord) -> SchedulerRow:
    return SchedulerRow(native_id=job.native_id or "", tag=None, seen=SchedulerState.BUSY)


def _seen_at(job: JobRecord) -> float | None:
    """The submit time in the last row that was shown to be the job's, by the scheduler's own clock."""
    return job.record.submitted_at.timestamp() if job.record and job.record.submitted_at else None


def _near(time: float, others: Iterable[float]) -> bool:
    return any(abs(time - other) <= CLOCK_SLACK for other in others)


def shown(job: JobRecord, queue: Mapping[str, Sequence[SchedulerRow]]) -> list[SchedulerRow]:
    """The rows that show the job's id to be its own. Without one, nothing may be done to that id."""
    return [row for row in queue.get(job.uid, ()) if row.tag and row.native_id == job.native_id]
