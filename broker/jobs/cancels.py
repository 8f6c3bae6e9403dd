"""The steps of a cancel on the cluster.

A job that has not started is cancelled by taking its run-once mark: from then on it cannot run, whatever the
scheduler does. One that has started is cancelled when a poll shows that it has ended.
"""

from collections.abc import Iterable

from broker.jobs import submissions
from broker.jobs.control import CANCELLED
from broker.jobs.model import BROKER, JobRecord, Phase, Progress, Task
from broker.jobs.table import JobTable

UNFINISHED = (Phase.READY, Phase.STAGING, Phase.SENDING, Phase.DOUBT, Phase.LIVE)


def under_way(table: JobTable, job: JobRecord) -> bool:
    return job.cancelling or bool(job.counts and any(task.cancelling for task in table.runs(job)))


def locks_wanted(jobs: Iterable[JobRecord]) -> dict[str, str]:
    return {
        job.uid: BROKER for job in jobs if job.cancelling and job.mark is None and submissions.may_exist(job)
    }


def targets(table: JobTable, job: JobRecord) -> list[tuple[str, int | None, Progress]]:
    """What the scheduler is to remove: its id, its index for a task, and the run that they stand for."""
    if job.native_id is None or job.outcome:
        return []
    if job.cancelling:
        return [(job.native_id, None, job)]
    return [
        (job.native_id, job.numbering.native(task.index), task)
        for task in table.runs(job)
        if isinstance(task, Task) and task.cancelling and job.numbering
    ]


def taken(table: JobTable, job: JobRecord, run: Progress, native_id: str) -> bool:
    """The scheduler has taken a cancel. Returns whether a poll must now show the end."""
    if native_id != job.native_id or run.cancel_taken:
        return False
    run.cancel_taken = True
    table.stir(job)
    table.touch(job, run)
    return job.mark != BROKER


def end_if_unstarted(table: JobTable, job: JobRecord, time_limit: float) -> bool:
    """Returns whether the job has ended while the scheduler may still have it."""
    may_exist = submissions.may_exist(job)
    if not job.cancelling or job.outcome or (may_exist and job.mark != BROKER):
        return False
    if job.phase is Phase.SENDING:
        submissions.doubt(table, job, time_limit)
    table.end(job, job, CANCELLED)
    return may_exist and not job.cancel_taken
