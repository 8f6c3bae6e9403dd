"""Getting a job into the scheduler once: tries, their receipts, doubt, and the run-once mark."""

import re

from broker.jobs.evidence import Accepted, Deferred, Rejected, RunLock, SubmitResult, Unclear
from broker.jobs.model import BROKER, PLANNER, JobRecord, Outcome, Phase
from broker.jobs.table import JobTable
from broker.messages.states import State

# The same unknown words this often, from a scheduler that answers and has no such job, are a refusal.
MAX_UNCLEAR = 5
# But a scheduler that is too busy to answer has refused nothing.
_NO_ANSWER = re.compile(r"timed? ?out|no answer|not finished|failed receiving|communication|commlib", re.I)


def begin(table: JobTable, job: JobRecord) -> None:
    """Open the next try, unless one is open. It must be committed before it is sent."""
    if job.phase is not Phase.SENDING:
        job.tries += 1
        table.set_phase(job, Phase.SENDING)


def sendable(job: JobRecord) -> bool:
    return job.phase in (Phase.READY, Phase.SENDING) and not job.cancelling


def is_open(job: JobRecord, number: int) -> bool:
    return job.phase is Phase.SENDING and job.tries == number


def apply_result(
    table: JobTable, job: JobRecord, receipt: SubmitResult | None, time_limit: float, *, fresh: bool
) -> Outcome | None:
    """Close the open try. An outcome that comes back is for `give_up`.

    With no receipt the batch did not reach the job. Only a `fresh` try, never sent before, is then void.
    """
    match receipt:
        case None if fresh:
            table.set_phase(job, Phase.READY)
        case Accepted(native_id):
            adopt(table, job, native_id)
        case Rejected(message) if job.doubted:
            return Outcome(State.REJECTED, message=message)
        case Rejected(message):
            table.end(job, job, Outcome(State.REJECTED, message=message))
        case Deferred(message):
            job.unclear = 0
            table.set_phase(job, Phase.READY)
            table.move(job, job, State.WAITING, message)
        case Unclear(words):
            message = f"checking whether the scheduler took the job: {words}"
            repeated = message == job.message and not _NO_ANSWER.search(words)
            job.unclear = job.unclear + 1 if repeated else 1
            doubt(table, job, time_limit)
            table.set_phase(job, Phase.DOUBT)
            table.move(job, job, job.state, message)
    return None


def doubt(table: JobTable, job: JobRecord, time_limit: float) -> None:
    job.doubt_until = table.clock() + time_limit
    table.touch(job)


def not_found(table: JobTable, job: JobRecord, poll_began: float) -> Outcome | None:
    """A complete search found no trace of a try in doubt. An outcome that comes back is for `give_up`."""
    if job.cancelling or poll_began < (job.doubt_until or 0):
        return None
    if job.unclear >= MAX_UNCLEAR:
        return Outcome(State.REJECTED, message=(job.message or "").partition(": ")[2])
    table.set_phase(job, Phase.READY)
    return None


def may_exist(job: JobRecord) -> bool:
    """Whether the scheduler may have the job, so that only the mark can settle its fate."""
    return job.native_id is not None or job.doubted or job.phase is Phase.SENDING


def adopt(table: JobTable, job: JobRecord, native_id: str) -> None:
    """Follow this native job from now on."""
    known, job.native_id = job.native_id, native_id
    table.stir(job)
    table.touch(job)
    if known is not None:
        # What was seen of the other job says nothing about this one.
        for run in (job, *table.runs(job)):
            run.gone_since, run.gone_polls, run.cancel_taken = None, 0, False
        return
    if job.numbering:
        tasks = table.tasks[job.pk] = table.add_tasks(job, job.indexes)
        for index in tasks.keys() & job.dropped:
            tasks[index].cancelling = True
        job.indexes, job.dropped = [], []
    table.set_phase(job, Phase.LIVE)
    table.move(job, job, State.HELD if job.sent_held else State.QUEUED)


def apply_lock(table: JobTable, job: JobRecord, mark: RunLock) -> None:
    if job.outcome or mark.holder is None:
        return
    job.mark = mark.holder
    table.touch(job)
    if mark.holder not in (BROKER, job.native_id):
        adopt(table, job, mark.holder)


def give_up(table: JobTable, job: JobRecord, outcome: Outcome, mark: RunLock | None) -> None:
    """End a job that has not started, if none can exist or the broker has its mark. Or follow whoever has."""
    if mark:
        apply_lock(table, job, mark)
    if job.outcome is None and (job.mark == BROKER if may_exist(job) else job.phase is Phase.READY):
        table.end(job, job, outcome)


def can_withdraw(job: JobRecord) -> bool:
    """Whether the broker chose the job's cluster, and no try can have made a job there."""
    return job.placement is not None and job.phase is Phase.READY and not may_exist(job)


def withdraw(table: JobTable, job: JobRecord, cause: str) -> None:
    """Give the job back to be placed again."""
    message = f"leaving {job.cluster}: {cause}"
    job.cluster = job.placement = job.paths = job.numbering = job.record = job.sent_at = None
    job.staged, job.indexes, job.placed_queue, job.workdir_root = False, [], None, None
    table.move(job, job, State.WAITING, message)
    table.hand_over(job, PLANNER)
