"""What the evidence says about one attempt.

`running` comes only from the wrapper's start record. A final state needs positive evidence: the scheduler's
word or the wrapper's exit record, and for `completed` both. One of the two is enough if the scheduler has
forgotten the job, or if it saw the wrapper itself exit with 0.
"""

from contextlib import suppress
from signal import Signals

from msgspec.structs import replace

from broker.jobs.evidence import Exit, SchedulerRow, SchedulerState, WrapperRecord
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import Attempt, JobRecord, Outcome, Progress, Task
from broker.jobs.transitions import STARTED_STATES
from broker.messages.states import Reason, State

# A scheduler can leave a job out of one answer by mistake, so it takes several.
POLLS_TO_BE_GONE = 3

_STOPPED = "the script exited with 0, but only after it was told to stop"
_NO_RECORD = "but the job left no record of how"


def apply_record(life: Lifecycle, job: JobRecord, run: Progress, record: WrapperRecord) -> None:
    """Take in a wrapper record of the latest attempt. Records may repeat, and a start may follow its exit."""
    attempt = run.attempts[-1]
    if attempt.outcome or record.start < attempt.start:
        return
    while attempt.start < record.start:
        if run.state in STARTED_STATES:
            _requeue(life, job, run)
        attempt.start += 1
        attempt.started_at, attempt.exit = record.time, None
        attempt.gone_since, attempt.gone_polls = None, 0
        if isinstance(run, Task):
            life.move(job, job, State.RUNNING)
        life.move(job, run, State.RUNNING)
    if not attempt.started_at and record.exit is None:
        attempt.started_at = record.time  # A restore has lost it.
        life.touch(job, run)
    if record.exit and record.start > attempt.requeued and not (attempt.exit and record.exit.from_report):
        attempt.exit = record.exit
        life.touch(job, run)


def apply_row(
    life: Lifecycle,
    job: JobRecord,
    run: Progress,
    row: SchedulerRow | None,
    grace: float,
    *,
    cancel_taken: bool = False,
) -> Outcome | None:
    """Take in what a complete poll shows of the latest attempt. Returns its outcome once there is one.

    The poll must have begun after we last acted on the allocation. `cancel_taken` is the allocation's.
    """
    attempt = run.attempts[-1]
    if row and row.record and row.record != attempt.record:
        # A scheduler changes these two for all the queued tasks of an array at once, and often. They are
        # stored once, with the allocation, and `views` shows them from there.
        old, new = attempt.record, row.record
        attempt.record = new
        alike = old and replace(old, priority=new.priority, expected_start=new.expected_start) == new
        if not (alike and isinstance(run, Task) and run.state is State.QUEUED):
            life.touch(job, run)
    if row and not row.over and row.state is not SchedulerState.STUCK:
        _follow(life, job, run, row)
        return None
    now = life.clock()
    if attempt.gone_since is None:
        attempt.gone_since = now
    attempt.gone_polls += 1
    waited = now - attempt.gone_since >= grace and attempt.gone_polls >= POLLS_TO_BE_GONE
    cancelling = job.cancelling or run.cancelling
    # A row with `unless_started` may be about a script whose start record has yet to show. So it is believed
    # only where the attempt would otherwise end as `lost`.
    if row is None or (row.unless_started and (attempt.start or cancelling or not waited)):
        return _forgotten(attempt, cancelling, cancel_taken or attempt.cancel_taken, waited)
    if row.usage:
        attempt.usage = row.usage
    return _ended(attempt, row, cancelling, waited)


def _requeue(life: Lifecycle, job: JobRecord, run: Progress) -> None:
    attempt = run.attempts[-1]
    run.attempt += 1
    attempt.requeued, attempt.exit = attempt.start, None
    life.move(job, run, State.QUEUED, "the scheduler requeued the job")


def _follow(life: Lifecycle, job: JobRecord, run: Progress, row: SchedulerRow) -> None:
    """Bring the state up to date from a row that shows the attempt as unfinished."""
    attempt = run.attempts[-1]
    if attempt.gone_since is not None:
        attempt.gone_since, attempt.gone_polls = None, 0
        life.touch(job, run)
    if row.state in (SchedulerState.QUEUED, SchedulerState.HELD):
        if run.state in STARTED_STATES:
            _requeue(life, job, run)
        state = State.HELD if row.state is SchedulerState.HELD else State.QUEUED
        if state is not run.state:
            life.move(job, run, state, row.message)
    elif run.state in STARTED_STATES and row.state is not SchedulerState.BUSY:
        life.move(job, run, State.SUSPENDED if row.state is SchedulerState.SUSPENDED else State.RUNNING)


def own_end(exit: Exit) -> Outcome:
    """The outcome if nothing but the script's own exit counts."""
    if exit.launch_error:
        return Outcome(State.FAILED, reason=Reason.LAUNCH_FAILURE, message=exit.launch_error)
    if exit.killed:
        return _signalled(exit.code - 128)
    if exit.code:
        return Outcome(State.FAILED, exit.code, None, Reason.EXIT_CODE, f"the script exited with {exit.code}")
    return Outcome(State.COMPLETED, 0)


def _signalled(number: int) -> Outcome:
    name = f"signal {number}"
    with suppress(ValueError):
        name = Signals(number).name
    return Outcome(State.FAILED, 128 + number, number, Reason.SIGNAL, f"the script was ended by {name}")


def imposed(attempt: Attempt, state: State, reason: str | None, message: str | None) -> Outcome:
    """An end that came from outside. The script's code is kept, except a zero that could pass for success."""
    own = own_end(attempt.exit) if attempt.exit else Outcome(state)
    return Outcome(state, own.exit_code or None, own.signal, reason, message)


def _ended(attempt: Attempt, row: SchedulerRow, cancelling: bool, waited: bool) -> Outcome | None:
    """The outcome when the scheduler says that the attempt is over. `waited` means that grace has run out."""
    exit = attempt.exit
    if exit and exit.launch_error:
        return own_end(exit)
    if row.state is SchedulerState.CANCELLED or row.reason is Reason.DEPENDENCY:
        return imposed(attempt, State.CANCELLED, row.reason, row.message)
    if row.reason or row.state is SchedulerState.STUCK:
        return imposed(attempt, State.FAILED, row.reason or Reason.LAUNCH_FAILURE, row.message)
    success = row.exit_code == 0 and not row.signal
    # Some schedulers report a cancel like any other kill, so only our own request tells the two apart.
    if cancelling and (not exit.undisturbed if exit else not success):
        return imposed(attempt, State.CANCELLED, None, row.message)
    differs = exit and not row.signal and row.exit_code not in (None, exit.code)
    if exit and differs and (success or not exit.undisturbed) and not waited:
        return None  # The record may be of an earlier start, while those of the latest have yet to show.
    if exit and (exit.code or success):
        return own_end(exit)
    if row.signal:
        return _signalled(row.signal)
    if exit and exit.told_to_stop:
        return imposed(attempt, State.FAILED, Reason.SIGNAL, row.message or _STOPPED)
    if success and row.direct and exit is None and attempt.start > attempt.requeued:
        return Outcome(State.COMPLETED, 0)  # The wrapper exits with 0 only if the script did.
    if not waited:
        return None  # The two disagree or a record is missing, and the shared file system may only be late.
    if success or row.exit_code is None:
        return (
            own_end(exit)
            if exit
            else Outcome(State.LOST, message=f"the scheduler says that it ended, {_NO_RECORD}")
        )
    if attempt.start:
        return Outcome(State.FAILED, row.exit_code, None, Reason.EXIT_CODE, row.message)
    message = (
        f"the job ended with {row.exit_code} before its script began; can the compute nodes see the spool?"
    )
    return Outcome(State.FAILED, reason=Reason.LAUNCH_FAILURE, message=message)


def _forgotten(attempt: Attempt, cancelling: bool, cancel_taken: bool, waited: bool) -> Outcome | None:
    """The outcome when neither the queue nor accounting shows the attempt."""
    exit = attempt.exit
    if exit and exit.undisturbed:
        return own_end(exit)
    if cancelling and (cancel_taken or waited):
        return imposed(attempt, State.CANCELLED, None, None)
    if not waited:
        return None  # Accounting may yet name the cause, or a record may yet show.
    if exit is None or (exit.from_report and exit.code == 0):
        return Outcome(State.LOST, message=f"the scheduler no longer knows it, {_NO_RECORD} it ended")
    if exit.code == 0:
        return imposed(attempt, State.FAILED, Reason.SIGNAL, _STOPPED)
    return own_end(exit)


def never_started(attempt: Attempt, row: SchedulerRow | None, cancelling: bool) -> Outcome | None:
    """The outcome of an attempt that the scheduler calls failed, if the run lock shows that it never began.

    Without a start there is no record to wait for, so such a failure need not wait for `grace_period`.
    """
    if attempt.start or row is None or not row.over or row.exit_code in (0, None):
        return None
    return _ended(attempt, row, cancelling, waited=True)
