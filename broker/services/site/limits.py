"""Keeping submissions within the site's caps. What does not fit waits here until room appears."""

import math
import time
from collections import Counter
from collections.abc import Iterator

from broker.executors.launch_plan import LaunchPlan
from broker.jobs import pieces, submissions
from broker.jobs.caps import ArrayLimits, QueueCap, SubmitLimits
from broker.jobs.evidence import Deferred, Rejected, SubmitResult
from broker.jobs.model import Allocation, JobRecord
from broker.jobs.phases import Phase
from broker.jobs.pools import intake
from broker.round_robin import RoundRobinQueue
from broker.services.site.admission import Admission
from broker.services.site.context import Context
from broker.services.site.inventory_refresh import InventoryRefresher

# While jobs wait here, the room is counted this often. That takes no command on the cluster.
RECOUNT_INTERVAL = 0.25
# An array that waits for `max_active_jobs` asks again after so many seconds, since any site may make room.
_ASK_AGAIN = 5
_IN_SCHEDULER = (Phase.SENDING, Phase.UNCONFIRMED, Phase.LIVE)


class _Line:
    """The jobs that share one cap."""

    def __init__(self, cap: QueueCap) -> None:
        self.cap = cap
        self.waiting = RoundRobinQueue[JobRecord]()
        self.released: set[int] = set()  # These have been promised room, and are on their way to a batch.


class Limits:
    def __init__(self, context: Context, admission: Admission, inventory: InventoryRefresher) -> None:
        self._context, self._table = context, context.table
        self.admission, self._inventory = admission, inventory
        self._lines: dict[str, _Line] = {}
        self._line_of: dict[str, _Line] = {}  # By scope.
        self._arrays = ArrayLimits()
        # Arrays that wait for their own tasks to end, each with how many the scheduler had, and a timeout.
        self._paused: dict[int, tuple[JobRecord, int, float]] = {}
        self._kept: set[int] = set()  # The jobs that `fit` has kept back, until the submitter asks `keeps`.
        self._counts: Counter[_Line] | None = None

    def sendable(self, job: JobRecord) -> bool:
        """Whether the job is due to be sent to the scheduler itself."""
        return self._context.due_to_send(job) and not intake.is_for_pools(job, self._context.settings)

    @property
    def any_waiting(self) -> bool:
        return bool(self._paused) or any(line.waiting.lines for line in self._lines.values())

    def recount(self) -> None:
        """Forget the cached counts. Any `await` can outdate them, so a batch calls this before `fit`."""
        self._counts = None

    def fit(self, job: JobRecord, allocation: Allocation, plan: LaunchPlan) -> bool:
        """Cut the allocation down to what there is room for. If that is nothing, keep the job waiting."""
        shown = self._inventory.cluster.limits(plan, self._inventory.inventory)
        line = self._line(shown)
        limit = line.cap.limit
        room = math.inf if limit is None else limit - self._used()[line]
        # If an earlier submission may have made a job, the allocation can no longer be cut. One that is
        # larger than the whole cap is sent once the cap is all free, so that the scheduler refuses it and it
        # does not wait for ever.
        fixed = pieces.size(self._table, allocation) if allocation.may_exist else 1
        needed = min(self._weight(fixed), limit or 1)
        if room < needed or (line.waiting.lines and job.pk not in line.released):
            self._wait_in(line, job)
            return False
        if plan.spec.array and not allocation.may_exist and not self._cut(job, allocation, plan, shown, room):
            return False
        submissions.set_scope(allocation, shown.scope)
        if self._counts is not None:
            tasks = len(allocation.indexes or plan.all_indexes) or 1
            self._counts[line] += self._weight(tasks)
        line.released.discard(job.pk)
        return True

    def _cut(
        self, job: JobRecord, allocation: Allocation, plan: LaunchPlan, shown: SubmitLimits, room: float
    ) -> bool:
        table, now = self._table, time.monotonic()
        largest, max_index = self._arrays.within(shown, now)
        if self._context.executor.tasks_count_as_jobs:
            largest = min(largest, self._line(shown).cap.limit or math.inf)
        else:
            room = math.inf
        sent, retry_at = pieces.in_scheduler(table, job), math.inf
        if self.admission.limits(job):
            room, retry_at = min(room, job.slots - sent), now + _ASK_AGAIN
        if job.pk in self._context.arrivals.for_cluster:
            room, retry_at = 0, now  # A hold or an update is under way, and the next piece must have it too.
        allowed = pieces.Room(tasks=room, largest=largest, max_index=max_index)
        if pieces.cut(table, job, allocation, plan.all_indexes, plan.max_running, allowed):
            return True
        self._paused[job.pk] = job, sent, retry_at
        self._kept.add(job.pk)
        return False

    def _line(self, shown: SubmitLimits) -> _Line:
        name = shown.holder or shown.scope
        if name not in self._lines:
            # What was learnt before the scheduler's limits were read stays with the jobs that already wait.
            idle_retry = 2 * self._context.settings.poll_interval
            earlier = self._lines.pop(shown.scope, None)
            self._lines[name] = earlier or _Line(QueueCap(idle_retry))
        line = self._lines[name]
        if self._line_of.get(shown.scope) is not line:
            self._line_of[shown.scope], self._counts = line, None
        line.cap.shown = shown.jobs or None  # At 0, the scheduler's refusal is what the user needs to see.
        return line

    def _wait_in(self, line: _Line, job: JobRecord) -> None:
        (line.waiting.push_front if job.pk in line.released else line.waiting.push)(job)
        self._kept.add(job.pk)
        why = "waits for room under the site's cap on queued jobs"
        cap = line.cap
        submissions.wait(self._table, job, f"{why}: {cap.words}" if cap.words else f"{why}, {cap.limit}")

    def _weight(self, tasks: int) -> int:
        return tasks if self._context.executor.tasks_count_as_jobs else 1

    def _count(self, phases: tuple[Phase, ...]) -> Counter[_Line]:
        counts: Counter[_Line] = Counter()
        for phase in phases:
            for _, allocation in self._table.allocations_in[phase].values():
                if line := self._line_of.get(allocation.scope):
                    counts[line] += self._weight(pieces.size(self._table, allocation))
        return counts

    def _used(self) -> Counter[_Line]:
        if self._counts is None:
            self._counts = self._count(_IN_SCHEDULER)
        return self._counts

    def _unfinished(self, line: _Line) -> int:
        """Count the jobs under this cap that are certainly still in the scheduler.

        One whose script has exited may have left already, so it is not counted.
        """
        table = self._table
        return sum(
            self._weight(count)
            for job, allocation in table.allocations_in[Phase.LIVE].values()
            if self._line_of.get(allocation.scope) is line
            and (count := sum(not attempt.exit for _, attempt in table.live_attempts(job, allocation)))
        )

    def too_large(self, plan: LaunchPlan, result: SubmitResult | None) -> Deferred | None:
        """The result to use instead, if the scheduler refused an array that may get through in pieces."""
        array, executor = plan.spec.array, self._context.executor
        if not (array and isinstance(result, Rejected) and executor.refused_array(result.message)):
            return None
        highest = plan.submission.numbering.native(array.values[-1]) or 0
        smaller = self._arrays.refused(len(array.values), highest, time.monotonic())
        return Deferred(result.message) if smaller else None

    def learn(self, accepted: list[Allocation], refused: list[tuple[Allocation, str]]) -> None:
        """Take in a batch, once its results have been applied. `refused` are those that met a cap."""
        lines = {self._line_of.get(one.scope) for one in accepted}
        capped = [line for line in lines if line and line.cap.words]
        if not capped and not refused:
            return
        taken = self._count((Phase.LIVE,))
        for line in capped:
            line.cap.accepted(taken[line])
        for allocation, words in refused:
            if (hit := self._line_of.get(allocation.scope)) and allocation.open:
                size = self._weight(pieces.size(self._table, allocation))
                hit.cap.refused(taken[hit], size, words, time.monotonic())

    def keeps(self, job: JobRecord) -> bool:
        """Whether a job that has left the submitter's queue now waits here. Ask once for each."""
        for line in self._lines.values():
            line.released.discard(job.pk)
        kept = job.pk in self._kept
        self._kept.discard(job.pk)
        return kept

    def release(self, now: float) -> Iterator[JobRecord]:
        """The jobs for which room has appeared, and those that no longer need any."""
        self.recount()
        for pk, (job, sent, retry_at) in list(self._paused.items()):
            moved_on = not self.sendable(job) or pieces.in_scheduler(self._table, job) < sent
            if pk not in self._kept and (moved_on or now >= retry_at):
                del self._paused[pk]
                yield job
        for line in self._lines.values():
            if not line.waiting.lines:
                continue
            if line.cap.test_is_due(now):
                line.cap.test(self._unfinished(line), now)
            limit = math.inf if line.cap.limit is None else line.cap.limit
            while line.waiting.lines and self._used()[line] + len(line.released) < limit:
                job = line.waiting.pop()
                if job.pk in self._kept:  # Its batch has not returned yet.
                    line.waiting.push_front(job)
                    break
                if self.sendable(job):
                    line.released.add(job.pk)
                yield job
