"""What can be learnt on a cluster: from the scheduler, and from the records that a job itself writes."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from broker.messages.records import Record, Usage
from broker.messages.states import Reason


class SchedulerState(StrEnum):
    """A scheduler's state, cut down to what it takes to decide an outcome."""

    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    SUSPENDED = "suspended"
    # The job is between states (starting, exiting, moving) or in one that we do not know. Nothing changes.
    BUSY = "busy"
    # The job will stay in the queue for good, as in Grid Engine's Eqw. The broker ends it and removes it.
    STUCK = "stuck"
    # The job is over, by its own doing or by a fault, which `SchedulerRow.reason` then names.
    ENDED = "ended"
    # The job is over, because someone removed it.
    CANCELLED = "cancelled"


OVER_STATES = (SchedulerState.ENDED, SchedulerState.CANCELLED)


class SchedulerRow(Struct, kw_only=True, gc=False):
    """One row of a scheduler's answer."""

    # As the submit command printed it and as the wrapper learns it; for an array, the array's id.
    native_id: str
    # The broker's tag, exactly. None only in accounting that was asked by id and does not keep the tag.
    tag: str | None
    state: SchedulerState
    # The array tasks that the row stands for, in the scheduler's numbering. Later rows win over earlier ones.
    indexes: Sequence[int] | None = None
    # How the batch script ended, for ENDED. Zero only if the scheduler calls that a success.
    exit_code: int | None = None
    signal: int | None = None
    # Set when the scheduler ended the job or could not start it; never for the script's own exit code.
    reason: Reason | None = None
    message: str | None = None
    record: Record | None = None
    usage: Usage | None = None
    # The row's final state is true only if the script never began. If the script did begin, the row is
    # treated as if the scheduler had not listed the job.
    unless_started: bool = False
    # The scheduler started the batch script itself, so no login shell or starter has changed `exit_code`.
    direct: bool = False

    @property
    def over(self) -> bool:
        return self.state in OVER_STATES


class Exit(Struct, omit_defaults=True, frozen=True):
    """How a script ended, as its wrapper saw it."""

    code: int
    time: float
    killed: bool = False  # The signal `code - 128` ended it, rather than its own `exit`.
    told_to_stop: bool = False  # The wrapper got a terminating signal while the script ran.
    launch_error: str | None = None  # Why the script never began.
    left_file: bool = False  # The spool has the script's result value, or more about `launch_error`.
    # The exit record is gone, so a restore has rebuilt this from the wrapper's `report` file in the spool.
    # That file tells neither `time` nor `told_to_stop`.
    from_report: bool = False

    @property
    def undisturbed(self) -> bool:
        """The script ended by itself, so nothing that the scheduler might add can matter much."""
        return not (self.killed or self.told_to_stop or self.from_report)

    @property
    def clean(self) -> bool:
        return self.undisturbed and self.code == 0


class WrapperRecord(Struct, frozen=True):
    """A record from a job's wrapper: a start, or with `exit` an end."""

    uid: str
    native_id: str
    index: int | None
    start: int  # This counts the starts of the job or task in its allocation, from 1.
    time: float
    exit: Exit | None = None


class Accepted(Struct, frozen=True):
    native_id: str


class Rejected(Struct, frozen=True):
    """No job was made, and none ever would be."""

    message: str


class Deferred(Struct, frozen=True):
    """Certainly no job was made, but a later submission may work."""

    message: str
    down: bool = False  # The scheduler is away, so there is no point in sending other jobs either.


class Unclear(Struct, frozen=True):
    """A job may have been made. Whatever is not recognised is this."""

    message: str


SubmitResult = Accepted | Rejected | Deferred | Unclear


class RunLock(Struct, frozen=True):
    """An allocation's run lock, as it was found or as it has just been taken."""

    holder: str | None  # A native id or BROKER, or None if the lock is free.
    started: bool = False  # The holder's wrapper has begun.
    closed: bool = False  # The allocation has ended, and may not start again.
    started_tasks: frozenset[int] = frozenset()  # The tasks that have begun, by the user's index.
