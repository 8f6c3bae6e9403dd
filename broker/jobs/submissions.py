"""Getting a job into the scheduler once: tries, their receipts, doubt, and the run-once mark."""

import re

from broker.jobs.evidence import Accepted, Deferred, Mark, Receipt, Rejected, Unclear
from broker.jobs.model import BROKER, PLANNER, Outcome, Phase, Tracked
from broker.jobs.table import Book
from broker.messages.states import State

# The same unknown words this often, from a scheduler that answers and has no such job, are a refusal.
MAX_UNCLEAR = 5
# But a scheduler that is too busy to answer has refused nothing.
_NO_ANSWER = re.compile(r"timed? ?out|no answer|not finished|failed receiving|communication|commlib", re.I)


def begin(book: Book, job: Tracked) -> None:
    """Open the next try, unless one is open. It must be committed before it is sent."""
    if job.phase is not Phase.SENDING:
        job.tries += 1
        book.set_phase(job, Phase.SENDING)


def sendable(job: Tracked) -> bool:
    return job.phase in (Phase.READY, Phase.SENDING) and not job.cancelling


def is_open(job: Tracked, number: int) -> bool:
    return job.phase is Phase.SENDING and job.tries == number


def take_receipt(
    book: Book, job: Tracked, receipt: Receipt | None, time_limit: float, *, fresh: bool
) -> Outcome | None:
    """Close the open try. An outcome that comes back is for `give_up`.

    With no receipt the batch did not reach the job. Only a `fresh` try, never sent before, is then void.
    """
    match receipt:
        case None if fresh:
            book.set_phase(job, Phase.READY)
        case Accepted(native_id):
            adopt(book, job, native_id)
        case Rejected(message) if job.doubted:
            return Outcome(State.REJECTED, message=message)
        case Rejected(message):
            book.end(job, job, Outcome(State.REJECTED, message=message))
        case Deferred(message):
            job.unclear = 0
            book.set_phase(job, Phase.READY)
            book.move(job, job, State.WAITING, message)
        case Unclear(words):
            message = f"checking whether the scheduler took the job: {words}"
            repeated = message == job.message and not _NO_ANSWER.search(words)
            job.unclear = job.unclear + 1 if repeated else 1
            doubt(book, job, time_limit)
            book.set_phase(job, Phase.DOUBT)
            book.move(job, job, job.state, message)
    return None


def doubt(book: Book, job: Tracked, time_limit: float) -> None:
    job.doubt_until = book.clock() + time_limit
    book.touch(job)


def not_found(book: Book, job: Tracked, poll_began: float) -> Outcome | None:
    """A complete search found no trace of a try in doubt. An outcome that comes back is for `give_up`."""
    if job.cancelling or poll_began < (job.doubt_until or 0):
        return None
    if job.unclear >= MAX_UNCLEAR:
        return Outcome(State.REJECTED, message=(job.message or "").partition(": ")[2])
    book.set_phase(job, Phase.READY)
    return None


def may_exist(job: Tracked) -> bool:
    """Whether the scheduler may have the job, so that only the mark can settle its fate."""
    return job.native_id is not None or job.doubted or job.phase is Phase.SENDING


def adopt(book: Book, job: Tracked, native_id: str) -> None:
    """Follow this native job from now on."""
    known, job.native_id = job.native_id, native_id
    book.stir(job)
    book.touch(job)
    if known is not None:
        # What was seen of the other job says nothing about this one.
        for run in (job, *book.runs(job)):
            run.gone_since, run.gone_polls, run.cancel_taken = None, 0, False
        return
    if job.numbering:
        tasks = book.tasks[job.pk] = book.add_tasks(job, job.indexes)
        for index in tasks.keys() & job.dropped:
            tasks[index].cancelling = True
        job.indexes, job.dropped = [], []
    book.set_phase(job, Phase.LIVE)
    book.move(job, job, State.HELD if job.sent_held else State.QUEUED)


def take_mark(book: Book, job: Tracked, mark: Mark) -> None:
    if job.outcome or mark.holder is None:
        return
    job.mark = mark.holder
    book.touch(job)
    if mark.holder not in (BROKER, job.native_id):
        adopt(book, job, mark.holder)


def give_up(book: Book, job: Tracked, outcome: Outcome, mark: Mark | None) -> None:
    """End a job that has not started, if none can exist or the broker has its mark. Or follow whoever has."""
    if mark:
        take_mark(book, job, mark)
    if job.outcome is None and (job.mark == BROKER if may_exist(job) else job.phase is Phase.READY):
        book.end(job, job, outcome)


def can_withdraw(job: Tracked) -> bool:
    """Whether the broker chose the job's cluster, and no try can have made a job there."""
    return job.placement is not None and job.phase is Phase.READY and not may_exist(job)


def withdraw(book: Book, job: Tracked, cause: str) -> None:
    """Give the job back to be placed again."""
    message = f"leaving {job.cluster}: {cause}"
    job.cluster = job.placement = job.paths = job.numbering = job.record = job.sent_at = None
    job.staged, job.indexes, job.placed_queue, job.workdir_root = False, [], None, None
    book.move(job, job, State.WAITING, message)
    book.hand_over(job, PLANNER)
