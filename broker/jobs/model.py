"""All that the broker remembers of a job, apart from the request itself. This is what the store keeps."""

from bisect import bisect_left
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from broker.jobs.evidence import Exit
from broker.messages import index_ranges
from broker.messages.files import Collected
from broker.messages.job import Changes, Job
from broker.messages.records import Record, Usage
from broker.messages.states import State

# The pseudo-site of jobs that wait for a parent or for a cluster to be chosen.
PLANNER = "_planner"
# The holder of a run-once mark that the broker took itself: nothing can run any more.
BROKER = "broker"
UID_LENGTH = 16


class Phase(StrEnum):
    """What the job's site has to do next. States are for users; phases are for the broker."""

    NEW = "new"  # its site has not seen it yet
    RESTORED = "restored"  # the store has gone back in time; no site has it until the spools have been read
    RETURNED = "returned"  # after that, its site has its folder and has yet to take it up
    PLANNING = "planning"
    READY = "ready"  # waits for room under the limits, then for a try
    STAGING = "staging"
    SENDING = "sending"  # a try is stored and its outcome is not; repeat that try
    DOUBT = "doubt"  # the try may have made a job; look for it
    LIVE = "live"
    COLLECTING = "collecting"
    CLOSING = "closing"  # final; the scheduler must still let go of it, and tell its usage
    DONE = "done"
    SWEPT = "swept"  # its folder in the spool is gone


class Outcome(Struct, omit_defaults=True, frozen=True):
    state: State
    exit_code: int | None = None
    signal: int | None = None
    reason: str | None = None
    message: str | None = None


class Progress(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a job and a task of an array have in common."""

    state: State
    seq: int = 0
    previous: State | None = None
    time: float = 0.0
    attempt: int = 1
    message: str | None = None
    outcome: Outcome | None = None  # set before the final state while outputs are collected
    start: int = 0  # the number of the latest start that the wrapper recorded
    requeued: int = 0  # starts up to this number belong to earlier attempts
    started_at: float | None = None
    exit: Exit | None = None  # of the latest start
    asked: tuple[State, str] | None = None  # the state that a control request is after, and its traceparent
    cancelling: bool = False
    cancel_taken: bool = False  # the scheduler took our cancel, so it was still there
    gone_since: float | None = None  # the first of the polls in a row that showed it ended or absent
    gone_polls: int = 0
    record: Record | None = None
    usage: Usage | None = None


class Task(Progress, kw_only=True):
    index: int


class Numbering(Struct, frozen=True, omit_defaults=True):
    """How a scheduler numbers an array: the user's index is `offset + scale * native index`.

    Uneven indexes cannot be computed, so they are `listed`, and the formula gives a position in that list.
    """

    offset: int = 0
    scale: int = 1
    plain: bool = False  # one task, sent as an ordinary job; its index is `offset`
    listed: tuple[int, ...] = ()

    @classmethod
    def counting(cls, indexes: Sequence[int], first: int = 0) -> "Numbering":
        """Return the numbering under which the scheduler counts these ascending indexes up from `first`."""
        if isinstance(even := index_ranges.compact(indexes), range):
            return cls(offset=even.start - first * even.step, scale=even.step)
        return cls(offset=-first, listed=tuple(indexes))

    def index(self, native: int | None) -> int | None:
        if self.plain:
            return self.offset
        if native is None:
            return None
        value = self.offset + self.scale * native
        if not self.listed:
            return value
        return self.listed[value] if 0 <= value < len(self.listed) else None

    def native(self, index: int) -> int | None:
        value = bisect_left(self.listed, index) if self.listed else index
        return None if self.plain else (value - self.offset) // self.scale


class Paths(Struct, frozen=True, omit_defaults=True):
    """Absolute. The two streams are templates, as in an executor's directives."""

    workdir: str
    stdout: str
    stderr: str


class JobRecord(Progress, kw_only=True):
    pk: int = 0
    uid: str  # names the job's tag and its folder in the spool
    tenant: str
    job_id: str
    name: str | None = None
    labels: dict[str, str] = {}
    accepted_at: float
    traceparent: str | None = None
    has_inputs: bool = False
    has_outputs: bool = False
    weight: int = 0  # the size of the request, so that batches can be bounded in bytes

    phase: Phase
    site: str
    cluster: str | None = None
    placement: str | None = None  # set if the broker chose the cluster, and so may choose again
    placed_queue: str | None = None  # set if it chose the queue too
    admitted: bool = False  # counts against the limits on active jobs
    staged: bool = False
    workdir_root: str | None = None  # the setting that its inputs or tries used, which may have changed since
    hold: bool | None = None  # from a hold or release before submission
    changes: list[Changes] = []
    dropped: list[int] = []  # tasks cancelled before submission
    passed_on: int | None = None  # the latest control request that may have reached the scheduler

    tries: int = 0
    sent_at: float | None = None  # of the first try, by the cluster's clock
    # Set once some try may have made a job that nobody has seen: the end of that try's remote time limit.
    doubt_until: float | None = None
    unclear: int = 0  # how many tries in a row the scheduler answered with words that we do not know
    indexes: list[int] = []  # of the array being submitted, until it has its tasks
    sent_held: bool = False
    native_id: str | None = None
    mark: str | None = None  # who holds the run-once mark, if known
    paths: Paths | None = None
    numbering: Numbering | None = None  # set for an array
    counts: dict[str, int] | None = None  # of its tasks, by state

    stuck: str | None = None  # why it can never start, while it is queued
    stderr_tail: str | None = None
    outputs: Collected | None = None
    measured: bool = False  # its usage has been announced, or will never be known

    @property
    def doubted(self) -> bool:
        return self.doubt_until is not None

    def current(self, request: Job) -> Job:
        """The job's request, with its updates applied."""
        if self.placed_queue:
            request = replace(request, queue=self.placed_queue)
        for changes in self.changes:
            request = changes.applied(request)
        return request
