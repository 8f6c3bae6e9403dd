"""What the runner in a pool's allocation writes to its log. Times are by the compute node's clock.

A record may appear twice, if a write to the log failed part of the way.
"""

from typing import NamedTuple

from msgspec import Struct

from broker.jobs.evidence import Exit
from broker.messages.records import Usage


class Key(NamedTuple):
    """One offer of a job or a task to one runner. It names the lock that the runner or the broker takes."""

    uid: str  # The attempt's folder in the spool.
    task: int | None  # The user's index.
    number: int  # This counts from 1, and goes up each time that the broker has taken the work back.


class Began(Struct, frozen=True):
    time: float
    ends_at: float  # A job starts only if its walltime is over by then.
    node: str


class Started(Struct, frozen=True, gc=False):
    key: Key
    time: float


class Exited(Struct, frozen=True, gc=False):
    """With `exit.told_to_stop` the allocation was being stopped, and only the scheduler knows why."""

    key: Key
    exit: Exit
    usage: Usage
    timed_out: bool = False  # The runner stopped it at its walltime.
    cancelled: bool = False  # The runner stopped it for a cancel in the feed.


class Declined(Struct, frozen=True):
    """The runner will never start this work, and has not taken its lock."""

    key: Key
    # `time` if too little is left, `size` if it can never fit, `locked` if another has the lock, `closed` if
    # the job has ended, and `spool` if the lock cannot be written.
    cause: str


class Signalled(Struct, frozen=True):
    request: int
    key: Key
    delivered: bool  # Otherwise the job was not running.


class Left(Struct, frozen=True):
    """The runner starts nothing more. The exits of jobs that still run may follow."""

    time: float
    stopped: bool


RunnerRecord = Began | Started | Exited | Declined | Signalled | Left
