"""What a control request means for a job in its present state."""

from enum import Enum, auto

from broker.jobs import cancels, moves, views
from broker.jobs.model import Allocation, JobRecord
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.jobs.transitions import STARTED_STATES
from broker.messages.events import JobUpdated, Refused
from broker.messages.requests import Cancel, Control, Hold, Release, Signal, Update
from broker.messages.states import Code, Refusal, State


class Next(Enum):
    DONE = auto()
    WAIT = auto()  # The request must wait for the result of a submission, or for a move.
    ACT = auto()  # It needs the scheduler, or the job's request from the database.


def check(job: JobRecord, request: Control) -> None:
    """Raise a Refusal if the request cannot apply to the job, now or later."""
    if request.if_seq is not None and request.if_seq != job.seq:
        raise Refusal(
            Code.CONFLICT, f"`if_seq` is {request.if_seq}, but the job is at seq {job.seq} ({job.state})"
        )
    check_unfinished(job, request)
    if isinstance(request, Update) and moves.is_move(job, request.changes):
        moves.check(job)


def check_unfinished(job: JobRecord, request: Control) -> None:
    if not isinstance(request, Cancel) and (job.outcome or job.cancelling):
        state = job.state if job.outcome else "being cancelled"
        raise Refusal(Code.CONFLICT, f"the job is {state}, so {request.type} has nothing to act on")


def apply(table: JobTable, job: JobRecord, request: Control, traceparent: str | None = None) -> Next:
    """Do what can be done without the cluster. Raises a Refusal."""
    if isinstance(request, Release) and job.outcome and any(run.started for run in table.runs(job)):
        # This very request may have let the job run, in an earlier call whose answer was lost.
        return Next.DONE
    if job.moving and not job.outcome and not isinstance(request, Cancel):
        return Next.WAIT
    check(job, request)
    if isinstance(request, Cancel):
        cancels.request(table, job, request.indexes, traceparent)
        return Next.DONE
    if any(one.phase in (Phase.SENDING, Phase.UNCONFIRMED) for one in job.allocations):
        return Next.WAIT
    started = job.state in STARTED_STATES
    if isinstance(request, Hold | Release):
        goal = State.HELD if isinstance(request, Hold) else State.QUEUED
        job.asked = (goal, traceparent) if traceparent else None
    match request:
        case Signal() if not started:
            raise Refusal(Code.CONFLICT, f"the job is {job.state}; only a running job can take a signal")
        case Hold() if started and not job.counts:
            raise Refusal(
                Code.CONFLICT, f"the job is {job.state}; only a job that has not started can be held"
            )
        case Hold() | Release() if job.phase is not Phase.LIVE:
            held(table, job, [], isinstance(request, Hold))
            return Next.DONE
        case Release() if started and not job.counts:
            return Next.DONE
    return Next.ACT


def passing_on(table: JobTable, job: JobRecord, request_id: int) -> None:
    """Record that the request is about to go to the scheduler.

    If the answer is lost and the request is applied again, this shows that it may already have taken effect.
    """
    job.passed_on = request_id
    table.touch(job)


def held(table: JobTable, job: JobRecord, allocations: list[Allocation], hold: bool) -> None:
    """The scheduler has held or released these allocations. Any that are sent later will be the same."""
    old, new = (State.QUEUED, State.HELD) if hold else (State.HELD, State.QUEUED)
    if job.outcome:
        return
    job.hold = hold
    table.touch(job)
    for allocation in allocations:
        table.acted_on(allocation)
    for run in (*table.unended(job), job):
        if run.state is old:
            table.move(job, run, new)


def updated(table: JobTable, job: JobRecord, request: Update, traceparent: str | None = None) -> None:
    job.changes += (request.changes,)
    table.touch(job)
    table.announce(
        JobUpdated(changes=request.changes, request_id=request.request_id, **views.about(job, table.clock())),
        job,
        traceparent,
    )


def after_lost_answer(refusal: Refusal) -> Refusal:
    """Turn a `conflict` into `uncertain`, for a request that was repeated after its answer was lost.

    The first call may have caused the conflict, as when its signal has ended the job.
    """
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
