"""Keeping an error in the broker's own code to the one job that brought it about."""

from collections.abc import Iterator
from contextlib import contextmanager

from broker.jobs import endings
from broker.jobs.model import JobRecord, Outcome, Progress
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.states import State

# The evidence about a job is tried again after so many seconds, since newer evidence may be readable.
RETRY_AFTER = 300
_NOT_JUDGED = "the broker cannot tell how the job is doing"


def _cause(error: Exception) -> str:
    """An error's own words may quote another tenant's data, so only the log has them."""
    return f"an internal error ({type(error).__name__}), which the worker's log describes"


def rejection(table: JobTable, job: JobRecord, stage: str, error: Exception) -> Outcome:
    """Report an error in `planning` or `submitting` a job, and return the outcome for that job."""
    table.report_fault(job, stage, error)
    return Outcome(State.REJECTED, message=f"{stage} the job met {_cause(error)}")


@contextmanager
def planning(table: JobTable, job: JobRecord) -> Iterator[None]:
    """Reject the job if the block fails."""
    try:
        yield
    except Exception as error:
        if not table.has(job, Phase.PLANNING) or job.outcome:
            raise
        endings.end(table, job, job, rejection(table, job, "planning", error))


@contextmanager
def passed_over(table: JobTable, job: JobRecord) -> Iterator[None]:
    """Guard a block that changes nothing, and whose result the job can do without."""
    try:
        yield
    except Exception as error:
        table.report_fault(job, "planning", error)


class Judging:
    """Guards a block that applies evidence to a job, such as a poll's row or a wrapper record.

    If the block fails, the job keeps its state and is left out of polls for a while.
    A change of state that was left half made must never be stored. In that case the error is raised as well,
    so that the site starts again from the database, and then leaves the job out.

    Each poll enters this for every job, and a class costs much less than `contextmanager`.
    """

    def __init__(self, table: JobTable, job: JobRecord, run: Progress) -> None:
        self._table, self._job, self._run = table, job, run

    def _states(self) -> object:
        return self._run.seq, self._run.outcome, self._job.seq, self._job.outcome

    def __enter__(self) -> None:
        self._before = self._states()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        table, job = self._table, self._job
        table.report_fault(job, "judging", error)
        table.unjudged[job.uid] = table.clock() + RETRY_AFTER
        if self._before != self._states():
            return False
        table.set_message(job, f"{_NOT_JUDGED}, because of {_cause(error)}")
        return True


def retry_due(table: JobTable) -> None:
    """Let polls judge again the jobs that were left out after an internal error, once their wait is over.

    Call this before the wrapper records are read, or a poll would judge such a job without its records.
    """
    for uid in [uid for uid, due in table.unjudged.items() if due <= table.clock()]:
        del table.unjudged[uid]
        job, _ = table.allocations.get(uid, (None, None))
        if job and (job.message or "").startswith(_NOT_JUDGED):
            table.set_message(job, None)


def is_unjudged(table: JobTable, uid: str) -> bool:
    """Whether the allocation's job is left out. Its wrapper records must then stay in the spool."""
    owned = table.allocations.get(uid)
    return bool(owned and owned[0].uid in table.unjudged)
