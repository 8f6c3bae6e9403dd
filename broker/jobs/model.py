"""The records that the broker keeps of a job, apart from its request.

- A `JobRecord` tracks the job that a producer asked for. It has one id, one sequence of events and one final
  state. An array also has a `Task` for each index.
- An `Allocation` is one job in a scheduler. It is what gets submitted, polled and cancelled.
- An `Attempt` is one go at running a job or a task, inside one allocation. It begins when the scheduler takes
  that allocation.

An ordinary job has one attempt in one allocation, and a job that has not been sent has neither. Attempts and
allocations are stored inside their job's or task's row. Only code in this package changes any of them.
"""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from broker.jobs.evidence import Exit
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.messages import index_ranges, units
from broker.messages.files import Collected
from broker.messages.job import Changes, Job, Resources
from broker.messages.records import Record, Usage
from broker.messages.retry import Retry
from broker.messages.states import State

# This stands in place of a site for jobs that wait for a parent, or for a cluster to be chosen.
PLANNER = "_planner"
# This is the holder of a run lock that the broker has taken itself, so that the script can never start.
BROKER = "broker"
# The broker takes a run lock as BROKER only for a cancel. For any other reason it writes one of these two
# names into the lock, so that a restore does not mistake it for a cancel. In all three cases,
# `RunLock.holder` is BROKER.
WITHDRAWN = "broker-withdrawn"  # The work is to be sent again, here or elsewhere, unless it is refused.
ENDED = "broker-ended"  # The scheduler has ended or lost the job before it started.
UID_LENGTH = 16
# This is the tenant of the records that stand for pools' allocations. No event or list shows those.
INTERNAL = "_"
# This stands in place of a native id for a job that a pool has taken.
IN_POOL = "pool"
# This stands in place of a runner after a restore, until the attempt's lock has been looked at.
UNKNOWN_RUNNER = "unknown"


class Outcome(Struct, omit_defaults=True, frozen=True):
    """How a job, a task or an attempt ended."""

    state: State
    exit_code: int | None = None
    signal: int | None = None
    reason: str | None = None
    message: str | None = None
    result: str | None = None  # What the script wrote to $HPC_RESULT, as JSON text.
    result_error: str | None = None


class Numbering(Struct, frozen=True, omit_defaults=True):
    """How a scheduler numbers an array: the user's index is `offset + scale * native index`.

    Uneven indexes cannot be computed, so they are `listed`, and the formula gives a position in that list.
    """

    offset: int = 0
    scale: int = 1
    plain: bool = False  # The array has one task, with the index `offset`, and was sent as an ordinary job.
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
    """Absolute paths on the cluster. The two streams are templates, as in an executor's directives."""

    workdir: str
    stdout: str
    stderr: str


class Layout(Struct, frozen=True):
    """What a request and its script's directives come to on one cluster."""

    paths: Paths
    held: bool = False
    numbering: Numbering | None = None  # This and `indexes` are set for an array.
    indexes: Sequence[int] = ()


class Share(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What a job takes of one of a pool's allocations, or all that such an allocation has."""

    pool: str
    cpus: int
    walltime: int
    memory: int = 0  # In bytes. It is 0 if the pool does not count memory.
    gpus: int = 0


class RunnerState(Struct, omit_defaults=True, gc=False):
    """What is stored of a pool's allocation, besides all that is stored of any job."""

    size: Share
    offset: int = 0  # The runner's log has been applied up to this byte.
    ready_at: float | None = None  # When the runner began, by its node's clock.
    stopping: bool = False  # It starts no more jobs.
    cpu_seconds: float = 0  # This and the next are what its finished jobs were given.
    gpu_seconds: float = 0


class Allocation(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One job in a scheduler, or in a pool. Its uid names its tag, its spool folder and its run lock."""

    uid: str
    phase: Phase = Phase.READY
    # The tasks that it is to run, if not all of them. Once it is live, their attempts name it instead.
    indexes: tuple[int, ...] = ()
    numbering: Numbering | None = None  # This is set for an array.
    resources: Resources | None = None  # What the request asked for when it was sent.
    sent_held: bool = False
    # It is a retry, due at this time. It may not be sent until the site's retrier has cleared this.
    retry_at: float | None = None
    left: bool = False  # The job has since left the site at which this was submitted.
    scope: str = ""  # The queue, account and QOS that it named, which decide the cap that it counts towards.
    max_running: int | None = None  # For a piece of an array, its share of the throttle.
    renumbered: bool = False  # Its indexes are too high for the scheduler, which counts its tasks instead.
    share: Share | None = None  # It goes to a pool, where each of its attempts takes this much.

    submissions: int = 0  # The number of the latest submission, counted from 1.
    sent_at: float | None = None  # When the first submission was sent, by the cluster's clock.
    message: str | None = None  # Why the latest submission was deferred or is unconfirmed.
    unclear: int = 0  # How many submissions in a row got the same answer that we do not recognise.
    # This is set once a submission is unconfirmed. Until this time, that submission may still reach the
    # scheduler and make a job.
    unconfirmed_until: float | None = None

    native_id: str | None = None
    lock_holder: str | None = None  # The native id that has the run lock, or BROKER, if that is known.
    record: Record | None = None  # The scheduler's view, or until the first poll what was asked for.
    queued_record: Record | None = None  # For an array, its view of the first task that is queued.
    cancel_taken: bool = False  # The scheduler accepted a cancel of all of it, so it was still there then.

    closed_at: float | None = None
    gone: bool = False  # The latest poll since it closed showed nothing of it that is unfinished.
    measured: bool = False  # Accounting has told its usage, or never will.

    @property
    def open(self) -> bool:
        """Whether it may still run a script."""
        return self.phase in OPEN_PHASES

    @property
    def may_exist(self) -> bool:
        """Whether a scheduler or a pool has taken it, or may have. This stays true after it has ended.

        While it is open, only taking a lock can keep it from starting.
        """
        return self.native_id is not None or self.unconfirmed_until is not None or self.phase is Phase.SENDING


class Attempt(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One go at running a job or a task. A scheduler's requeue is a new start within the same attempt."""

    allocation: str  # The allocation's uid.
    number: int = 1  # What `Progress.attempt` was when it began.
    cluster: str | None = None
    resources: Resources | None = None

    start: int = 0  # The number of the latest start that the wrapper recorded, or 0 if there was none.
    requeued: int = 0  # The starts up to this number were cut short by a requeue.
    started_at: float | None = None
    exit: Exit | None = None  # How the latest start ended.

    record: Record | None = None  # The scheduler's view, as of the last poll.
    cancel_taken: bool = False  # The scheduler accepted a cancel of this task, so it was still there then.
    # How many polls in a row have shown it ended or absent, and when the first of them was.
    gone_polls: int = 0
    gone_since: float | None = None

    # The next four are for an attempt in a pool. See `jobs/pools/`.
    runner: str | None = None  # The uid of the pool's allocation that it has been assigned to.
    turn: int = 1  # The number of the lock under which it is fed. Taking it back uses that number up.
    native_id: str | None = None  # That of the pool's allocation in which it started.
    stopped_for: str | None = None  # Why the runner ended it: `cancel` or `time_limit`.

    outcome: Outcome | None = None
    usage: Usage | None = None
    logs_renamed: bool = False  # Their names have got `log_ending`, so that a retry does not overwrite them.

    @property
    def log_ending(self) -> str:
        return f".attempt-{self.number}"


class Move(Struct, frozen=True, omit_defaults=True):
    """A move to the cluster that `changes` names, while it is under way."""

    changes: Changes
    placement: str | None = None  # Why the job moves, if the broker decided that.
    control: int | None = None  # Otherwise, the id of the update that asked for it.
    request_id: str | None = None
    traceparent: str | None = None


class Policy(Struct, omit_defaults=True, gc=False):
    """What concerns retries, moves, reruns and pools. It is kept apart because most jobs have none of it."""

    retry: Retry | None = None
    staging_retries: int = 0  # These retries made no attempt, because the inputs could not be staged.
    failed_on: str | None = None  # The cluster that its latest retry left, which placement then avoids.
    max_queue_time: int | None = None  # In seconds.
    rerun_of: str | None = None  # The id of the job that a rerun made this one from.
    pool: str | None = None  # The pool that the request names.
    unpooled: bool = False  # It names no pool, and no pool's `take_jobs_under` applies to it.
    runner: RunnerState | None = None  # This is set if the record stands for a pool's allocation.


class Progress(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a job and a task of an array have in common. A variable that may be either is called `run`."""

    state: State
    seq: int = 0
    previous: State | None = None
    time: float = 0.0
    attempt: int = 1  # The number that events show. A scheduler's own requeue raises it too.
    message: str | None = None
    outcome: Outcome | None = None  # A job that has outputs to collect has this before its final state.
    attempts: tuple[Attempt, ...] = ()  # The oldest comes first. An array has none, because its tasks do.
    # The state that a control request asked for, and that request's traceparent.
    asked: tuple[State, str] | None = None
    cancelling: bool = False
    cause: Outcome | None = None  # The failure that led to the latest retry.
    raised: Resources | None = None  # What its retries have been given more of.

    @property
    def latest(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def started(self) -> bool:
        """Whether its script has ever begun."""
        return any(attempt.start for attempt in self.attempts)


class Task(Progress, kw_only=True):
    index: int


class JobRecord(Progress, kw_only=True):
    pk: int = 0
    uid: str  # The first allocation has the same uid.
    tenant: str
    job_id: str
    name: str | None = None
    labels: dict[str, str] = {}
    accepted_at: float
    traceparent: str | None = None  # The submit's, followed by its `tracestate`. See `tracing.from_headers`.
    has_inputs: bool = False  # An image that must be pulled counts as an input.
    has_outputs: bool = False
    weight: int = 0  # The size of the request, so that batches can be bounded in bytes.

    phase: Phase
    site: str
    cluster: str | None = None
    placement: str | None = None  # Why the broker chose the cluster. If it did, it may choose again.
    placed_queue: str | None = None  # The queue, if the broker chose that too.
    admitted: bool = False  # It counts against the limits on active jobs.
    slots: int = 1  # How much it counts towards those limits: one for each task that is in the scheduler.
    staged: bool = False
    workdir_root: str | None = None  # The setting as it was when the job was staged or sent.
    paths: Paths | None = None
    allocations: tuple[Allocation, ...] = ()  # The oldest comes first.

    policy: Policy | None = None
    moving: Move | None = None

    hold: bool | None = None  # What the latest hold or release asked for.
    changes: tuple[Changes, ...] = ()
    passed_on: int | None = None  # The id of the latest control request that may have reached the scheduler.

    # An array gets its tasks when the scheduler first takes some of them. Until then it has only their
    # indexes, and the indexes of those that have been cancelled.
    indexes: tuple[int, ...] = ()
    dropped: tuple[int, ...] = ()
    counts: dict[str, int] | None = None  # How many of its tasks are in each state.
    array_usage: Usage | None = None

    stuck: str | None = None  # Why it can never start, while it is queued or held.
    stderr_tail: str | None = None
    outputs: Collected | None = None
    measured: bool = False  # Its usage has been announced, or will never be known.

    def allocation_of(self, run: Progress) -> Allocation | None:
        """Return the allocation of a task's latest attempt, or the job's current one.

        For the job, that is the latest that its present site has taken, or else its newest there.
        """
        if not self.allocations:
            return None
        if isinstance(run, Task):
            uid = run.latest and run.latest.allocation
            return next((one for one in reversed(self.allocations) if one.uid == uid), None)
        if self.allocations[-1].left:
            return None
        for one in reversed(self.allocations):
            if one.native_id and not one.left:
                return one
        return self.allocations[-1]

    @property
    def awaits_retry(self) -> bool:
        return self.retry is not None and any(one.retry_at is not None for one in self.open_allocations)

    @property
    def label_chars(self) -> int:
        """The size of the labels, which are the only part of a job's row or events that is often large."""
        return sum(map(len, self.labels)) + sum(map(len, self.labels.values())) if self.labels else 0

    @property
    def retry(self) -> Retry | None:
        return self.policy.retry if self.policy else None

    @property
    def max_queue_time(self) -> int | None:
        return self.policy.max_queue_time if self.policy else None

    @property
    def rerun_of(self) -> str | None:
        return self.policy.rerun_of if self.policy else None

    @property
    def pool(self) -> str | None:
        return self.policy.pool if self.policy else None

    @property
    def runner(self) -> RunnerState | None:
        return self.policy.runner if self.policy else None

    def take_policy(self, request: Job, rerun_of: str | None = None) -> None:
        """Copy what the rules must know of the request at any moment, without reading it."""
        if request.retry or request.max_queue_time or request.pool or rerun_of:
            policy = self.policy = self.policy or Policy(rerun_of=rerun_of)
            policy.retry, policy.pool, limit = request.retry, request.pool, request.max_queue_time
            policy.max_queue_time = units.parse_duration(limit) if limit else None

    @property
    def open_allocations(self) -> list[Allocation]:
        return [one for one in self.allocations if one.open]

    @property
    def internal(self) -> bool:
        return self.tenant == INTERNAL

    @property
    def pooled(self) -> list[Allocation]:
        """The allocations that a pool has, and that may still run."""
        return [one for one in self.allocations if one.phase is Phase.POOLED]

    @property
    def native_id(self) -> str | None:
        allocation = self.allocation_of(self)
        return allocation.native_id if allocation else None

    def shown_id(self, run: Progress) -> str | None:
        """The native id that users see. In a pool, that is the id of the allocation that started the run."""
        allocation = self.allocation_of(run)
        if allocation and allocation.native_id == IN_POOL:
            return run.latest.native_id if run.latest else None
        return allocation.native_id if allocation else None

    @property
    def record(self) -> Record | None:
        allocation = self.allocation_of(self)
        return allocation.record if allocation else None

    @property
    def may_exist(self) -> bool:
        """Whether the scheduler may have some of it."""
        return any(one.may_exist for one in self.allocations if one.phase is not Phase.DONE)

    def share_equal_parts(self) -> None:
        """Save memory after decoding, which gives an attempt its own copy of what its allocation has."""
        if len(self.attempts) == len(self.allocations) == 1:
            attempt, allocation = self.attempts[0], self.allocations[0]
            if attempt.record == allocation.record:
                attempt.record = allocation.record
            if attempt.resources == allocation.resources:
                attempt.resources = allocation.resources
            if attempt.allocation == allocation.uid == self.uid:
                attempt.allocation = allocation.uid = self.uid

    def current(self, request: Job) -> Job:
        """The job's request, with its updates applied."""
        if self.placed_queue:
            request = replace(request, queue=self.placed_queue)
        for changes in self.changes:
            request = changes.applied(request)
        return request


# An allocation together with the job whose row stores it.
Owned = tuple[JobRecord, Allocation]


def index_of(run: Progress | None) -> int | None:
    return run.index if isinstance(run, Task) else None
