"""What the evidence says about one job or task.

`running` comes only from the wrapper's start record. A final state needs positive evidence: the scheduler's
word, the wrapper's exit record, or for `completed` both. One of the two is enough if the scheduler has
forgotten the job, or if it saw the wrapper itself exit with 0.
"""

from collections.abc import Collection
from contextlib import suppress
from signal import Signals

from msgspec.structs import replace

from broker.jobs.evidence import Exit, SchedulerRow, SchedulerState, WrapperRecord
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import JobRecord, Outcome, Progress, Task
from broker.messages.states import Reason, State

# One empty answer can be a fluke.
POLLS_TO_BE_GONE = 3

_STARTED = (State.RUNNING, State.SUSPENDED)


def apply_record(life: Lifecycle, job: JobRecord, run: Progress, note: WrapperRecord) -> None:
    """Take in a record of the mark's holder. Records may repeat, and a start may show after its exit."""
    if run.outcome or note.start < run.start:
        return
    while run.start < note.start:
        if run.state in _STARTED:
            life.requeue(job, run)
        run.start += 1
        run.started_at, run.exit = note.time, None
        run.gone_since, run.gone_polls = None, 0
        if isinstance(run, Task):
            life.move(job, job, State.RUNNING)
        life.move(job, run, State.RUNNING)
    if not run.started_at and note.exit is None:
        run.started_at = note.time  # A restore has lost it.
        life.touch(job, run)
    if note.exit and note.start > run.requeued and not (run.exit and note.exit.from_report):
        run.exit = note.exit
        life.touch(job, run)


def apply_row(
    life: Lifecycle, job: JobRecord, run: Progress, seen: SchedulerRow | None, grace: float
) -> Outcome | None:
    """Take in a complete poll, begun after the run's last change. Returns the outcome once there is one."""
    if seen and seen.record and seen.record != run.record:
        run.record = seen.record
        life.touch(job, run)
    if seen and not seen.over and seen.seen is not SchedulerState.STUCK:
        _follow(life, job, run, seen)
        return None
    now = life.clock()
    if run.gone_since is None:
        run.gone_since = now
    run.gone_polls += 1
    waited = now - run.gone_since >= grace and run.gone_polls >= POLLS_TO_BE_GONE
    cancelling = job.cancelling or run.cancelling
    # Such a row may be about a run whose start record has yet to show, so it only ever stands in for `lost`.
    if seen is None or (seen.unless_started and (run.start or cancelling or not waited)):
        return _forgotten(run, cancelling, job.cancel_taken or run.cancel_taken, waited)
    if seen.usage:
        run.usage = seen.usage
    return _ended(run, seen, cancelling, waited)


def _follow(life: Lifecycle, job: JobRecord, run: Progress, seen: SchedulerRow) -> None:
    if run.gone_since is not None:
        run.gone_since, run.gone_polls = None, 0
        life.touch(job, run)
    if seen.seen in (SchedulerState.QUEUED, SchedulerState.HELD):
        if run.state in _STARTED:
            life.requeue(job, run)
        state = State.HELD if seen.seen is SchedulerState.HELD else State.QUEUED
        if state is not run.state:
            life.move(job, run, state, seen.message)
    elif run.state in _STARTED and seen.seen is not SchedulerState.BUSY:
        life.move(job, run, State.SUSPENDED if seen.seen is SchedulerState.SUSPENDED else State.RUNNING)


def _own_end(exit: Exit) -> Outcome:
    """The outcome if the script's own ending is all there is to it."""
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


def _imposed(run: Progress, state: State, reason: str | None, message: str | None) -> Outcome:
    """An end that came from outside. The script's code is kept, except a zero that could pass for success."""
    own = _own_end(run.exit) if run.exit else Outcome(state)
    return Outcome(state, own.exit_code or None, own.signal, reason, message)


def _ended(run: Progress, seen: SchedulerRow, cancelling: bool, waited: bool) -> Outcome | None:
    exit = run.exit
    if exit and exit.launch_error:
        return _own_end(exit)
    if seen.seen is SchedulerState.CANCELLED or seen.reason is Reason.DEPENDENCY:
        return _imposed(run, State.CANCELLED, seen.reason, seen.message)
    if seen.reason or seen.seen is SchedulerState.STUCK:
        return _imposed(run, State.FAILED, seen.reason or Reason.LAUNCH_FAILURE, seen.message)
    success = seen.exit_code == 0 and not seen.signal
    # Grid Engine and Torque tell a cancel from any other kill only by who asked for it.
    if cancelling and (not exit.undisturbed if exit else not success):
        return _imposed(run, State.CANCELLED, None, seen.message)
    differs = exit and not seen.signal and seen.exit_code not in (None, exit.code)
    if exit and differs and (success or not exit.undisturbed) and not waited:
        return None  # the record may be of an earlier start, with those of the latest yet to show
    if exit and (exit.code or success):
        return _own_end(exit)
    if seen.signal:
        return _signalled(seen.signal)
    if exit and exit.told_to_stop:
        return _imposed(run, State.FAILED, Reason.SIGNAL, seen.message or _STOPPED)
    if success and seen.direct and exit is None and run.start > run.requeued:
        return Outcome(State.COMPLETED, 0)  # the wrapper exits with 0 only if the script did
    if not waited:
        return None  # the two disagree, or a record is missing: shared file systems lag
    if success or seen.exit_code is None:
        return (
            _own_end(exit)
            if exit
            else Outcome(State.LOST, message=f"the scheduler says that it ended, {_NO_RECORD}")
        )
    if run.start:
        return Outcome(State.FAILED, seen.exit_code, None, Reason.EXIT_CODE, seen.message)
    message = (
        f"the job ended with {seen.exit_code} before its script began; can the compute nodes see the spool?"
    )
    return Outcome(State.FAILED, reason=Reason.LAUNCH_FAILURE, message=message)


_STOPPED = "the script exited with 0, but only after it was told to stop"
_NO_RECORD = "but the job left no record of how"


def _forgotten(run: Progress, cancelling: bool, cancel_taken: bool, waited: bool) -> Outcome | None:
    exit = run.exit
    if exit and exit.undisturbed:
        return _own_end(exit)
    if cancelling and (cancel_taken or waited):
        return _imposed(run, State.CANCELLED, None, None)
    if not waited:
        return None  # accounting may yet name the cause, or a record may yet show
    if exit is None or (exit.from_report and exit.code == 0):
        return Outcome(State.LOST, message=f"the scheduler no longer knows it, {_NO_RECORD} it ended")
    if exit.code == 0:
        return _imposed(run, State.FAILED, Reason.SIGNAL, _STOPPED)
    return _own_end(exit)


def never_started(run: Progress, seen: SchedulerRow | None, cancelling: bool) -> Outcome | None:
    """The outcome of a run that the scheduler calls failed, should its mark show that it never began.

    With no start there is no record to wait for, so a failure need not sit out the grace period.
    """
    if run.start or seen is None or not seen.over or seen.exit_code in (0, None):
        return None
    return _ended(run, seen, cancelling, waited=True)


def array_outcome(job: JobRecord, tasks: Collection[Task]) -> Outcome:
    """How an array ended, once all its tasks have."""
    for state in (State.CANCELLED,) * job.cancelling + (State.FAILED, State.LOST, State.CANCELLED):
        ended = [task for task in tasks if task.state is state]
        if ended and (first := ended[0].outcome):
            message = f"{len(ended)} of {len(tasks)} tasks {state}, first task {ended[0].index}"
            return replace(first, message=f"{message}: {first.message}" if first.message else message)
    return Outcome(State.COMPLETED, 0)
