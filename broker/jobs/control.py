"""What a control request means for a job in its present state."""

from collections.abc import Iterable
from enum import Enum, auto

from broker.jobs import submissions, views
from broker.jobs.model import JobRecord, Outcome, Phase
from broker.jobs.table import JobTable
from broker.messages.events import JobUpdated, Refused
from broker.messages.requests import Cancel, Control, Hold, Release, Signal, Update
from broker.messages.states import Code, Refusal, State

CANCELLED = Outcome(State.CANCELLED, message="cancelled on request before it started")


class Next(Enum):
    DONE = auto()
    WAIT = auto()  # for the outcome of a try
    ACT = auto()  # it takes the scheduler, or the job's request from the store


def check(job: JobRecord, request: Control) -> None:
    """Raise a Refusal if the request cannot apply to the job, now or later."""
    if request.if_seq is not None and request.if_seq != job.seq:
        raise Refusal(
            Code.CONFLICT, f"`if_seq` is {request.if_seq}, but the job is at seq {job.seq} ({job.state})"
        )
    check_unfinished(job, request)


def check_unfinished(job: JobRecord, request: Control) -> None:
    if not isinstance(request, Cancel) and (job.outcome or job.cancelling):
        state = job.state if job.outcome else "being cancelled"
        raise Refusal(Code.CONFLICT, f"the job is {state}, so {request.type} has nothing to act on")


def check_indexes(chosen: Iterable[int], tasks: Iterable[int] | None) -> None:
    if unknown := set(chosen).difference(tasks or ()):
        raise Refusal(Code.INVALID, f"`indexes`: the job has no task {min(unknown)}")


def apply(table: JobTable, job: JobRecord, request: Control, traceparent: str | None = None) -> Next:
    """Do what can be done without the cluster. Raises a Refusal."""
    runs = table.tasks[job.pk].values() if job.pk in table.tasks else (job,)
    if isinstance(request, Release) and job.outcome and any(run.start for run in runs):
        return Next.DONE  # it may be this very request that let the job run, with the answer lost
    check(job, request)
    if isinstance(request, Cancel):
        return _cancel(table, job, request, (State.CANCELLED, traceparent) if traceparent else None)
    if job.phase in (Phase.SENDING, Phase.DOUBT):
        return Next.WAIT
    submitted, started = job.phase is Phase.LIVE, job.state in (State.RUNNING, State.SUSPENDED)
    if isinstance(request, Hold | Release):
        goal = State.HELD if isinstance(request, Hold) else State.QUEUED
        job.asked = (goal, traceparent) if traceparent else None
    match request:
        case Signal() if not started:
            raise Refusal(Code.CONFLICT, f"the job is {job.state}; only a running job can take a signal")
        case Hold() if started and job.numbering is None:
            raise Refusal(
                Code.CONFLICT, f"the job is {job.state}; only a job that has not started can be held"
            )
        case Hold() | Release() if not submitted:
            job.hold = isinstance(request, Hold)
            table.touch(job)
            return Next.DONE
        case Release() if started and job.numbering is None:
            return Next.DONE
    return Next.ACT


def _cancel(table: JobTable, job: JobRecord, request: Cancel, asked: tuple[State, str] | None) -> Next:
    if job.outcome:
        return Next.DONE
    if request.indexes is None:
        job.cancelling, job.asked = True, job.asked if job.cancelling else asked
        if not submissions.may_exist(job):
            table.end(job, job, CANCELLED)
    elif job.phase is not Phase.LIVE:
        job.dropped = sorted({*job.dropped, *request.indexes})
    else:
        tasks = table.tasks.get(job.pk, {})
        check_indexes(request.indexes, tasks.keys())
        for index in request.indexes:
            if tasks[index].outcome is None:
                tasks[index].cancelling, tasks[index].asked = True, asked
                table.touch(job, tasks[index])
    table.touch(job)
    return Next.DONE


def held(table: JobTable, job: JobRecord, hold: bool) -> None:
    """The scheduler has taken a hold or a release."""
    old, new = (State.QUEUED, State.HELD) if hold else (State.HELD, State.QUEUED)
    if job.outcome:
        return
    table.stir(job)
    for run in (*table.runs(job), job):
        if run.state is old:
            table.move(job, run, new)


def updated(table: JobTable, job: JobRecord, request: Update, traceparent: str | None = None) -> None:
    job.changes = [*job.changes, request.changes]
    table.touch(job)
    table.announce(
        JobUpdated(changes=request.changes, request_id=request.request_id, **views.about(job, table.clock())),
        job,
        traceparent,
    )


def after_lost_answer(refusal: Refusal) -> Refusal:
    """What stands in the way now may be the request's own work, as when a signal has ended the job."""
    if refusal.code != Code.CONFLICT:
        return refusal
    cause = "it may have taken effect: the cluster's answer was lost, and another try was refused"
    return Refusal(Code.UNCERTAIN, f"{cause} ({refusal.message})")


def refuse(
    table: JobTable, job: JobRecord, request: Control, refusal: Refusal, traceparent: str | None = None
) -> None:
    event = Refused(
        tenant=job.tenant,
        time=views.moment(table.clock()),
        request=request.type,
        job_id=job.job_id,
        request_id=request.request_id,
        code=refusal.code,
        message=refusal.message,
    )
    table.announce(event, job, traceparent)
