"""The pools of one site in memory. All of it is worked out again from the records by each lease holder."""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from msgspec import Struct

from broker.jobs.model import Allocation, Attempt, JobRecord, Progress, RunnerState, Share, index_of
from broker.jobs.runner_records import Key
from broker.jobs.table import JobTable
from broker.messages.states import State

# An allocation's uid and a task's index.
WorkId = tuple[str, int | None]

_NO_SIZE = Share("", 0, 0)


class Work(Struct, eq=False, gc=False):
    """An attempt that is assigned to a runner."""

    job: JobRecord
    allocation: Allocation
    run: Progress
    attempt: Attempt
    share: Share
    runner: "Runner"
    since: float  # When it was assigned, or when its exit was read.

    @property
    def id(self) -> WorkId:
        return self.allocation.uid, index_of(self.run)

    @property
    def key(self) -> Key:
        return Key(self.allocation.uid, index_of(self.run), self.attempt.turn)

    @property
    def cancelling(self) -> bool:
        return self.job.cancelling or self.run.cancelling


class Runner:
    """One of a pool's allocations, with the work that is assigned to it."""

    def __init__(self, uid: str) -> None:
        self.uid = uid
        self.job: JobRecord | None = None  # Its record, once that has been found.
        self.state = RunnerState(_NO_SIZE)
        self.work: dict[WorkId, Work] = {}
        self.backlog: dict[WorkId, Work] = {}  # The work that has not started, in the order of the feed.
        self.unsent: dict[WorkId, Work] = {}  # The part of the backlog that the feed may still lack.
        self.cancels: dict[WorkId, Work] = {}  # The cancels that the feed may still lack.
        self.cpus = self.memory = self.gpus = 0  # What its work takes, whether or not it has started.
        self.starts: deque[tuple[float, int]] = deque()  # When work started lately, with its CPUs.
        self.declined: set[Share] = set()  # What it has found itself too small, or too near its end, for.
        self.node: str | None = None
        self.first_exit_at: float | None = None  # When this holder first read of an exit in it.
        self.completed = False  # Its jobs' records have what a poll has shown of it.
        self.suspended = True  # Some of its work may be `suspended`, perhaps by an earlier holder.
        self.rewound = False  # Its log must be read from the start, whatever its record says.
        self.worked = False  # A job has run to its own end in it.
        self.dismissed = self.told_to_leave = False
        self.over_since: float | None = None  # When its allocation was first seen to have ended.
        self.drained = False  # Its log has been read to the end since then.

    @property
    def size(self) -> Share:
        return self.state.size

    @property
    def requeued(self) -> bool:
        return bool(self.job and self.job.attempt > 1)

    @property
    def polled(self) -> bool:
        """Whether a poll has shown its allocation, and with that the queue and account that it got."""
        return bool(self.job and self.job.latest and self.job.latest.record)

    @property
    def ending(self) -> bool:
        job = self.job
        leaving = self.state.stopping or self.dismissed or self.requeued
        return leaving or bool(job and (job.outcome or job.cancelling))

    @property
    def accepting(self) -> bool:
        job, ready = self.job, self.state.ready_at is not None
        return ready and not self.ending and job is not None and job.state is not State.SUSPENDED

    def take(self, share: Share, times: int) -> None:
        self.cpus += times * share.cpus
        self.memory += times * share.memory
        self.gpus += times * share.gpus

    def has_room(self, share: Share) -> bool:
        """Whether this much more could start at once."""
        size = self.size
        return (
            self.cpus + share.cpus <= size.cpus
            and (self.memory + share.memory <= size.memory or not size.memory)
            and self.gpus + share.gpus <= size.gpus
        )

    @property
    def load(self) -> float:
        """How many times over its work fills it, in the resource that is the most used."""
        size = self.size
        pairs = (self.cpus, size.cpus), (self.memory, size.memory), (self.gpus, size.gpus)
        return max((used / most for used, most in pairs if most), default=0)

    def can_run(self, share: Share, now: float) -> bool:
        """Whether it is large enough and has the time left. `now` is by the cluster's clock."""
        size, began = self.size, self.state.ready_at
        left = size.walltime - (0 if began is None else now - began)
        fits = share.cpus <= size.cpus and share.gpus <= size.gpus
        fits &= share.memory <= size.memory or not size.memory
        return fits and share.walltime <= left and share not in self.declined


class Line(Struct, eq=False):
    """The runs of one job's allocation that wait for a runner."""

    job: JobRecord
    allocation: Allocation
    share: Share
    runs: deque[Progress]
    ready: int = 0  # How many of them the array's throttle lets go.
    listed: bool = False  # It is in its queue's heap.


class Queue:
    """What waits in one pool. Jobs that ask for the same are kept together, the oldest first."""

    def __init__(self) -> None:
        self.ready: Counter[Share] = Counter()
        self.waiting = 0  # This also counts the tasks that a throttle holds back.
        self._heaps: dict[Share, list[tuple[float, int, Line]]] = {}
        self._order = itertools.count()

    def set_ready(self, line: Line, ready: int) -> None:
        self.ready[line.share] += ready - line.ready
        line.ready = ready
        if not self.ready[line.share]:
            del self.ready[line.share]
            for *_, stale in self._heaps.pop(line.share, ()):
                stale.listed = False
        elif ready and not line.listed:
            line.listed = True
            entry = line.job.accepted_at, next(self._order), line
            heapq.heappush(self._heaps.setdefault(line.share, []), entry)

    def first(self, share: Share) -> Line | None:
        heap = self._heaps.get(share)
        while heap and not heap[0][2].ready:
            heapq.heappop(heap)[2].listed = False
        return heap[0][2] if heap else None


class Pools:
    """`limited` tells whether some `max_active_jobs` applies to a job."""

    def __init__(
        self,
        table: JobTable,
        keeps: Callable[[JobRecord], bool] = lambda _: False,
        limited: Callable[[JobRecord], bool] = lambda _: False,
    ) -> None:
        self.table, self._keeps, self._limited = table, keeps, limited
        self.runners: dict[str, Runner] = {}
        self.queues: defaultdict[str, Queue] = defaultdict(Queue)
        self.work: dict[WorkId, Work] = {}
        self.recalls: dict[WorkId, Work] = {}  # The work to take back.
        self.exited: dict[WorkId, Work] = {}  # The work whose script has ended, until it has an outcome.
        self._lines: dict[int, list[Line]] = {}  # By the job's primary key.
        self._assigned: Counter[int] = Counter()  # Likewise, how much work each job has with runners.
        self._allowed: dict[int, int] = {}  # And how much of that a limited array may have.

    def keeps(self, job: JobRecord) -> bool:
        """Whether what has not started of the job must stay out of every runner for now."""
        return job.moving is not None or self._keeps(job)

    def runner(self, uid: str) -> Runner:
        if uid not in self.runners:
            self.runners[uid] = Runner(uid)
        return self.runners[uid]

    def add_runner(self, job: JobRecord) -> None:
        runner = self.runner(job.uid)
        if runner.job is None and job.runner:
            runner.state = job.runner
            if runner.rewound:
                runner.state.offset = 0
                self.table.touch(job)
        runner.job = job

    def runners_of(self, pool: str) -> list[Runner]:
        return [one for one in self.runners.values() if one.size.pool == pool]

    def has_waiting(self, job: JobRecord) -> bool:
        return job.pk in self._lines

    def set_lines(self, job: JobRecord, lines: Iterable[Line]) -> None:
        for line in self._lines.pop(job.pk, ()):
            self.queues[line.share.pool].waiting -= len(line.runs)
            self.queues[line.share.pool].set_ready(line, 0)
        if new := [line for line in lines if line.runs]:
            self._lines[job.pk] = new
            for line in new:
                self.queues[line.share.pool].waiting += len(line.runs)
            self._throttle(job)

    def take_from(self, line: Line) -> Progress:
        self.queues[line.share.pool].waiting -= 1
        return line.runs.popleft()

    def assigned(self, job: JobRecord) -> int:
        return self._assigned[job.pk]

    def demand(self, job: JobRecord) -> int:
        """How many of an array's tasks the runners would have, if no `max_active_jobs` applied."""
        lines, taken = self._lines.get(job.pk, ()), self._assigned[job.pk]
        for line in lines:
            limit = line.allocation.max_running
            taken += min(len(line.runs), max(0, limit - taken)) if limit else len(line.runs)
        return taken

    def allow(self, job: JobRecord, tasks: int) -> None:
        """Let the runners have so many of a limited array's tasks. Until this is called, they have one."""
        if tasks > 1:
            self._allowed[job.pk] = tasks
        else:
            self._allowed.pop(job.pk, None)
        self._throttle(job)

    def _throttle(self, job: JobRecord) -> None:
        lines, taken = self._lines.get(job.pk, ()), self._assigned[job.pk]
        for line in lines:
            limit = line.allocation.max_running
            if job.counts and self._limited(job):
                allowed = min(job.slots, self._allowed.get(job.pk, 1))
                limit = min(limit or allowed, allowed)
            ready = min(len(line.runs), max(0, limit - taken)) if limit else len(line.runs)
            self.queues[line.share.pool].set_ready(line, ready)
            taken += ready
        if lines and not any(line.runs for line in lines):
            del self._lines[job.pk]

    def track(self, job: JobRecord, allocation: Allocation, run: Progress) -> Work:
        """Index an attempt under the runner that its record names."""
        attempt = run.attempts[-1]
        assert attempt.runner and allocation.share
        runner = self.runner(attempt.runner)
        work = Work(job, allocation, run, attempt, allocation.share, runner, self.table.clock())
        id = work.id
        self.work[id] = runner.work[id] = work
        if attempt.exit:
            self.exited[id] = work
        elif not attempt.start:
            runner.backlog[id] = runner.unsent[id] = work
        runner.take(work.share, 1)
        self._assigned[job.pk] += 1
        self._throttle(job)
        return work

    def forget(self, work: Work) -> None:
        id, runner, job = work.id, work.runner, work.job
        del self.work[id], runner.work[id]
        for index in (runner.backlog, runner.unsent, runner.cancels, self.recalls, self.exited):
            index.pop(id, None)
        runner.take(work.share, -1)
        self._assigned[job.pk] -= 1
        if not self._assigned[job.pk]:
            del self._assigned[job.pk]
        self._throttle(job)

    def waiting_jobs(self, share: Share) -> list[JobRecord]:
        every = self._lines.values()
        return [lines[0].job for lines in every if any(line.share == share for line in lines)]
