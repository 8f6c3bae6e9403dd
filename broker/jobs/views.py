"""A job as users see it, in events and in replies."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from broker.jobs import usage
from broker.jobs.model import Attempt, JobRecord, Outcome, Progress, Task
from broker.jobs.transitions import PENDING_STATES
from broker.messages.events import JobState, TaskState
from broker.messages.files import Collected
from broker.messages.job import Job
from broker.messages.records import Record
from broker.messages.replies import AttemptStatus, JobStatus
from broker.messages.states import State

FILES_IN_EVENT = 20


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def about(job: JobRecord, time: float, run: Progress | None = None) -> dict[str, Any]:
    """The fields that every message about a job, or about one of its tasks, has."""
    return {
        "tenant": job.tenant,
        "job_id": job.job_id,
        "time": moment(time),
        "cluster": job.cluster,
        "native_id": job.shown_id(run or job),
        "labels": job.labels,
    }


def _state_fields(job: JobRecord, run: Progress) -> dict[str, Any]:
    fields = about(job, run.time, run)
    fields.update(seq=run.seq, state=run.state, previous=run.previous, attempt=run.attempt)
    fields.update(message=run.message, usage=usage.of(run))
    if run.outcome and run.state.final:
        fields.update(exit_code=run.outcome.exit_code, signal=run.outcome.signal, reason=run.outcome.reason)
        result = run.outcome.result and msgspec.json.decode(run.outcome.result)
        fields.update(result=result, result_error=run.outcome.result_error)
    elif run.cause and run.state is State.WAITING:
        fields.update(exit_code=run.cause.exit_code, signal=run.cause.signal, reason=run.cause.reason)
        fields.update(raised=run.raised)
    return fields


def summary(outputs: Collected | None) -> Collected | None:
    return outputs and replace(outputs, files=outputs.files[:FILES_IN_EVENT])


def event(job: JobRecord, run: Progress) -> JobState | TaskState:
    if isinstance(run, Task):
        return TaskState(index=run.index, **_state_fields(job, run))
    counts = job.counts and dict(job.counts)
    return JobState(
        placement=job.placement, tasks=counts, outputs=summary(job.outputs), **_state_fields(job, job)
    )


class _Unknown:
    """A part of a path that only the running job will know. It is shown as its name in braces."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __format__(self, spec: str) -> str:
        return f"{{{self.name}}}"


def _path(template: str, job: JobRecord, task: Task | None) -> str:
    fields = ("id", "array_id", "full_id", "index", "node", "user")
    values: dict[str, object] = {name: _Unknown(name) for name in fields}
    allocation = job.allocation_of(task or job)
    if allocation and allocation.share:  # Jobs in a pool share the scheduler's id, so each uses its own.
        own_id = f"{job.job_id}_{task.index if task else '{index}'}" if job.counts else job.job_id
        values.update(id=own_id, full_id=own_id, array_id=job.job_id)
    elif allocation and (native_id := allocation.native_id):
        numbering = allocation.numbering
        values["array_id"] = int(native_id) if native_id.isdigit() else native_id
        # The ids of PBS are `7.server`, or `7[].server` for an array, whose tasks all have the number 7.
        number, brackets, _ = native_id.partition(".")[0].partition("[]")
        if numbering is None or brackets:
            values["id"] = int(number) if number.isdigit() else number
        if numbering is None:
            values["full_id"] = native_id
        elif task:
            values["full_id"] = native_id.replace("[]", f"[{numbering.native(task.index)}]")
    if task:
        values["index"] = task.index
    return template.format(**values)


def _record(job: JobRecord, run: Progress) -> Record | None:
    """The scheduler's record, with the wrapper's times where the scheduler gave none."""
    if run is job and job.counts and job.outcome is None:
        return _unfinished_array_record(job)
    attempt = run.latest
    record = (attempt.record if attempt else None) or (job.record if run is job else None)
    if record and run is not job and run.state is State.QUEUED:
        allocation = job.allocation_of(run)
        if allocation and (shared := allocation.queued_record):
            record = replace(record, priority=shared.priority, expected_start=shared.expected_start)
    if not attempt or not attempt.started_at or attempt.start == attempt.requeued:
        return record
    record = record or Record()
    ended = record.ended_at or (moment(attempt.exit.time) if attempt.exit and attempt.exit.time else None)
    started = record.started_at or moment(attempt.started_at)
    return replace(record, started_at=started, ended_at=ended, pending_reason=None, expected_start=None)


def _unfinished_array_record(job: JobRecord) -> Record | None:
    """The pieces of an array end in any order, and the tasks that are left may all be waiting for one."""
    records = [one.record for one in job.open_allocations if one.native_id and one.record]
    if going := next((one for one in records if not one.ended_at), None):
        return going
    return job.record and replace(job.record, native_state=None, ended_at=None)


def _attempt_status(job: JobRecord, run: Progress, attempt: Attempt) -> AttemptStatus:
    outcome = attempt.outcome or Outcome(run.state)
    own = (one.native_id for one in job.allocations if one.uid == attempt.allocation and not one.share)
    return AttemptStatus(
        attempt=attempt.number,
        cluster=attempt.cluster,
        native_id=next(own, attempt.native_id),
        resources=attempt.resources,
        state=outcome.state,
        exit_code=outcome.exit_code,
        signal=outcome.signal,
        reason=outcome.reason,
        message=outcome.message,
        record=attempt.record,
        usage=attempt.usage,
    )


def status(job: JobRecord, task: Task | None = None, kind: type[JobStatus] = JobStatus) -> JobStatus:
    run = task or job
    reply = kind(
        name=job.name or job.job_id,
        accepted_at=moment(job.accepted_at),
        cancel_requested=job.cancelling or run.cancelling,
        placement=job.placement,
        record=_record(job, run),
        **_state_fields(job, run),
    )
    allocation = job.allocation_of(run)
    reply.pool = allocation.share.pool if allocation and allocation.share else job.pool
    reply.rerun_of = job.rerun_of
    if job.retry:
        reply.attempts = [_attempt_status(job, run, attempt) for attempt in run.attempts]
    if task:
        reply.index = task.index
    else:
        reply.tasks, reply.outputs, reply.stderr_tail = job.counts, job.outputs, job.stderr_tail
    if job.stuck and run.state in PENDING_STATES:
        reply.message = job.stuck
    if job.paths:
        reply.workdir = job.paths.workdir
        reply.stdout, reply.stderr = _path(job.paths.stdout, job, task), _path(job.paths.stderr, job, task)
    return reply


def without_env_values(request: Job) -> dict[str, Any]:
    """Variables often hold secrets, so only their names are shown."""
    plain: dict[str, Any] = msgspec.to_builtins(request)
    for holder in (plain, *plain.get("array", {}).get("items", ())):
        if "env" in holder:
            holder["env"] = dict.fromkeys(holder["env"])
    return plain
