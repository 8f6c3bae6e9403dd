"""A tracked job as users see it: in events and in replies."""

from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from broker.jobs.model import JobRecord, Progress, Task
from broker.messages.events import JobState, TaskState
from broker.messages.files import Collected
from broker.messages.records import Record
from broker.messages.replies import JobStatus
from broker.messages.states import State

FILES_IN_EVENT = 20


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def about(job: JobRecord, time: float) -> dict[str, Any]:
    """The fields that every message about a job has."""
    return {
        "tenant": job.tenant,
        "job_id": job.job_id,
        "time": moment(time),
        "cluster": job.cluster,
        "native_id": job.native_id,
        "labels": job.labels,
    }


def _standing(job: JobRecord, run: Progress) -> dict[str, Any]:
    fields = about(job, run.time)
    fields.update(seq=run.seq, state=run.state, previous=run.previous, attempt=run.attempt)
    fields.update(message=run.message, usage=run.usage)
    if run.outcome and run.state.final:
        fields.update(exit_code=run.outcome.exit_code, signal=run.outcome.signal, reason=run.outcome.reason)
    return fields


def summary(outputs: Collected | None) -> Collected | None:
    return outputs and replace(outputs, files=outputs.files[:FILES_IN_EVENT])


def event(job: JobRecord, run: Progress) -> JobState | TaskState:
    if isinstance(run, Task):
        return TaskState(index=run.index, **_standing(job, run))
    counts = job.counts and dict(job.counts)
    return JobState(
        placement=job.placement, tasks=counts, outputs=summary(job.outputs), **_standing(job, job)
    )


class _Unknown:
    """Stands in a path for what only the running job will know."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __format__(self, spec: str) -> str:
        return f"{{{self.name}}}"


def _path(template: str, job: JobRecord, task: Task | None) -> str:
    fields = ("id", "array_id", "full_id", "index", "node", "user")
    values: dict[str, object] = {name: _Unknown(name) for name in fields}
    if job.native_id:
        values["array_id"] = int(job.native_id) if job.native_id.isdigit() else job.native_id
        # The ids of PBS are `7.server`, or `7[].server` for an array, whose tasks all have the number 7.
        number, brackets, _ = job.native_id.partition(".")[0].partition("[]")
        if job.numbering is None or brackets:
            values["id"] = int(number) if number.isdigit() else number
        if job.numbering is None:
            values["full_id"] = job.native_id
        elif task:
            values["full_id"] = job.native_id.replace("[]", f"[{job.numbering.native(task.index)}]")
    if task:
        values["index"] = task.index
    return template.format(**values)


def _record(run: Progress) -> Record | None:
    """The scheduler's record, with the wrapper's times where the scheduler gave none."""
    if not run.started_at or run.start == run.requeued:
        return run.record
    record = run.record or Record()
    ended = record.ended_at or (moment(run.exit.time) if run.exit and run.exit.time else None)
    started = record.started_at or moment(run.started_at)
    return replace(record, started_at=started, ended_at=ended, pending_reason=None, expected_start=None)


def status(job: JobRecord, task: Task | None = None) -> JobStatus:
    run = task or job
    reply = JobStatus(
        name=job.name or job.job_id,
        accepted_at=moment(job.accepted_at),
        cancel_requested=job.cancelling or run.cancelling,
        placement=job.placement,
        record=_record(run),
        **_standing(job, run),
    )
    if task:
        reply.index = task.index
    else:
        reply.tasks, reply.outputs, reply.stderr_tail = job.counts, job.outputs, job.stderr_tail
    if job.stuck and run.state is State.QUEUED:
        reply.message = job.stuck
    if job.paths:
        reply.workdir = job.paths.workdir
        reply.stdout, reply.stderr = _path(job.paths.stdout, job, task), _path(job.paths.stderr, job, task)
    return reply
