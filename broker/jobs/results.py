"""A finished job as its spool keeps it, in case the database is restored to before its end."""

from collections.abc import Iterable

from msgspec import Struct

from broker.jobs.model import JobRecord, Numbering, Outcome, Paths, Progress, Task
from broker.messages.files import Collected
from broker.messages.states import State


class End(Struct, frozen=True, omit_defaults=True):
    outcome: Outcome
    previous: State
    seq: int
    attempt: int = 1
    start: int = 0


class Result(Struct, kw_only=True, omit_defaults=True):
    """Later releases must be able to read this, so it may only gain fields that have defaults."""

    tenant: str
    job_id: str
    digest: str
    accepted_at: float
    end: End
    labels: dict[str, str] = {}
    native_id: str | None = None
    paths: Paths | None = None
    numbering: Numbering | None = None
    outputs: Collected | None = None
    tasks: list[tuple[End, list[int]]] = []  # Most tasks end alike, so each end lists its indexes.

    def ends_by_task(self) -> dict[int, End]:
        return {index: end for end, indexes in self.tasks for index in indexes}


def _end(run: Progress) -> End:
    assert run.outcome
    start = run.latest.start if run.latest else 0
    return End(run.outcome, run.previous or State.ACCEPTED, run.seq, run.attempt, start)


def of(job: JobRecord, tasks: Iterable[Task], digest: str) -> Result:
    alike: dict[End, list[int]] = {}
    for task in tasks:
        if task.outcome:
            alike.setdefault(_end(task), []).append(task.index)
    allocation = job.allocation_of(job)
    return Result(
        tenant=job.tenant,
        job_id=job.job_id,
        digest=digest,
        accepted_at=job.accepted_at,
        end=_end(job),
        labels=job.labels,
        native_id=job.native_id,
        paths=job.paths,
        numbering=allocation.numbering if allocation else None,
        outputs=job.outputs,
        tasks=list(alike.items()),
    )
