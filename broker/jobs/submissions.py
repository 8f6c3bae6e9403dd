"""Getting an allocation into the scheduler once, however many submissions that takes.

A submission's number is stored before it is sent, and sending the same number again only fetches its result.
A submission with no clear result is unconfirmed: it may have made a job, so the next one waits until a search
has found none.
"""

import re

from broker.jobs import allocations, endings
from broker.jobs.evidence import Accepted, Deferred, Rejected, RunLock, SubmitResult, Unclear
from broker.jobs.model import BROKER, Allocation, JobRecord, Layout, Outcome
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.jobs.table import JobTable
from broker.jobs.transitions import UNSENT_STATES
from broker.messages.job import Job
from broker.messages.records import Record
from broker.messages.states import State

# A scheduler that gives the same unknown answer this often, and has no such job, has refused the job.
MAX_UNCLEAR = 5
# These words never count as such an answer, because a scheduler that is too busy has refused nothing.
_NO_ANSWER = re.compile(r"timed? ?out|no answer|not finished|failed receiving|communication|commlib", re.I)


def needs_admission(job: JobRecord) -> bool:
    """Whether the job must be admitted, or have its inputs staged, before it can be sent."""
    ready = job.phase is Phase.READY and not (job.admitted and (job.staged or not job.has_inputs))
    return ready and not job.moving and not job.awaits_retry and not job.internal


def admit(table: JobTable, job: JobRecord) -> None:
    """There is room for the job under the limits."""
    table.set_admitted(job, True)
    if job.has_inputs and not job.staged:
        table.set_phase(job, Phase.STAGING)
    else:
        table.hand_off(job)


def _unsent(job: JobRecord) -> Allocation | None:
    """Return the allocation to send next, preferring one whose submission has no result yet.

    Until the scheduler has taken some of a job, only its first open allocation is sent.
    """
    candidates = job.open_allocations if job.counts else job.open_allocations[:1]
    repeats = (one for one in candidates if one.phase is Phase.SENDING)
    ready = (one for one in candidates if one.phase is Phase.READY and one.retry_at is None)
    return next(repeats, None) or next(ready, None)


def sendable(job: JobRecord) -> bool:
    """Whether the job has an allocation to send, or is due to get one."""
    if job.cancelling or job.moving or job.phase not in OPEN_PHASES or needs_admission(job):
        return False
    return (job.phase is Phase.READY and not job.awaits_retry) or _unsent(job) is not None


def next_allocation(table: JobTable, job: JobRecord, workdir_root: str) -> Allocation:
    """The allocation to send for a `sendable` job. If it has none, one is made for all that is left."""
    if not job.staged and not job.may_exist and not job.counts:
        job.workdir_root = workdir_root
    unsent = _unsent(job)
    if unsent and (unsent.indexes or unsent.may_exist or not job.counts):
        return unsent
    # The tasks of one allocation share their resources and the number of their attempt.
    tasks = allocations.unsent_tasks(table, job)
    alike = (
        task.index for task in tasks if (task.attempt, task.raised) == (tasks[0].attempt, tasks[0].raised)
    )
    if unsent is None:
        return allocations.add(table, job, alike)
    unsent.indexes = tuple(sorted(alike))  # The array has come from another site with this allocation.
    return unsent


def begin(
    table: JobTable, job: JobRecord, allocation: Allocation, request: Job, layout: Layout, sent_at: float
) -> None:
    """Open the next submission, unless one is open. It must be committed before it is sent.

    `layout` has the indexes of the whole array, and the numbering of those that this allocation is to run.
    """
    if allocation.phase is Phase.SENDING:
        return
    job.paths = layout.paths
    if not job.counts:
        job.indexes = tuple(layout.indexes)
        job.dropped = tuple(sorted(set(job.dropped).intersection(job.indexes)))
    allocation.numbering, allocation.sent_held = layout.numbering, layout.held
    allocation.resources, allocation.sent_at = request.resources, allocation.sent_at or sent_at
    allocation.record = Record(queue=request.queue, account=request.account, qos=request.qos)
    allocation.submissions += 1
    table.set_allocation_phase(job, allocation, Phase.SENDING)


def set_scope(allocation: Allocation, scope: str) -> None:
    """Record which cap the allocation counts towards. The submission that follows stores it."""
    allocation.scope = scope


def dropped_tasks(table: JobTable, job: JobRecord, allocation: Allocation) -> list[int]:
    """The tasks that were cancelled before they were sent. The wrapper refuses to start them."""
    if tasks := table.tasks.get(job.pk):
        return [index for index in allocation.indexes if tasks[index].cancelling or tasks[index].outcome]
    return list(job.dropped)


def is_open(allocation: Allocation, number: int) -> bool:
    return allocation.phase is Phase.SENDING and allocation.submissions == number


def apply_result(
    table: JobTable,
    job: JobRecord,
    allocation: Allocation,
    result: SubmitResult | None,
    timeout: float,
    *,
    first_send: bool,
) -> Outcome | None:
    """Close the open submission. If an outcome comes back, take the run lock and pass both to `give_up`.

    With no result, the batch was cut off before it reached this submission. That proves that it made no job
    only if this was its `first_send`.
    """
    match result:
        case None if first_send:
            table.set_allocation_phase(job, allocation, Phase.READY)
        case Accepted(native_id):
            allocations.adopt(table, job, allocation, native_id)
        case Rejected(message) if allocation.unconfirmed_until is not None:
            return Outcome(State.REJECTED, message=message)
        case Rejected(message):
            endings.abandon(table, job, allocation, Outcome(State.REJECTED, message=message))
        case Deferred(message):
            allocation.unclear, allocation.message = 0, message
            table.set_allocation_phase(job, allocation, Phase.READY)
            wait(table, job, message)
        case Unclear(words):
            message = f"checking whether the scheduler took the job: {words}"
            repeated = message == allocation.message and not _NO_ANSWER.search(words)
            allocation.unclear, allocation.message = allocation.unclear + 1 if repeated else 1, message
            set_unconfirmed(table, job, allocation, timeout)
            table.set_allocation_phase(job, allocation, Phase.UNCONFIRMED)
            table.set_message(job, message)
    return None


def wait(table: JobTable, job: JobRecord, why: str) -> None:
    """Say why the job cannot be sent now. An array that the scheduler has in part keeps its state."""
    table.move(job, job, State.WAITING if job.state in UNSENT_STATES else job.state, why)


def set_unconfirmed(table: JobTable, job: JobRecord, allocation: Allocation, timeout: float) -> None:
    allocation.unconfirmed_until = table.clock() + timeout
    table.touch(job)


def not_found(table: JobTable, job: JobRecord, allocation: Allocation, poll_began: float) -> Outcome | None:
    """A complete search found no trace of an unconfirmed submission, so the next one may be made.

    An outcome comes back instead if the scheduler keeps giving the same unknown answer.
    """
    if job.cancelling or poll_began < (allocation.unconfirmed_until or 0):
        return None
    if allocation.unclear >= MAX_UNCLEAR:
        return Outcome(State.REJECTED, message=(allocation.message or "").partition(": ")[2])
    table.set_allocation_phase(job, allocation, Phase.READY)
    return None


def give_up(
    table: JobTable, job: JobRecord, allocation: Allocation, outcome: Outcome, lock: RunLock | None
) -> None:
    """End an allocation that was refused, if it can never start. If a copy has the lock, follow that copy."""
    if not table.has(job, *OPEN_PHASES):
        return
    if lock:
        allocations.apply_lock(table, job, allocation, lock)
    if allocation.open and (allocation.lock_holder == BROKER or not allocation.may_exist):
        endings.abandon(table, job, allocation, outcome)
