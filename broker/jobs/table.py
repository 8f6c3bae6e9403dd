"""The jobs of one site, or of the planner, in memory. They are indexed so that no change has to search them.

Two methods link the rules to the rest. `touch` has a job stored with the next commit, and `hand_off` has it
passed to the service for its phase. `services/table.py` carries both out.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from broker.jobs import phases
from broker.jobs.changes import Handoffs
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import Allocation, Attempt, JobRecord, Owned, Progress, Task
from broker.jobs.phases import OPEN_PHASES, Phase


class JobTable(Lifecycle):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self.jobs: dict[int, JobRecord] = {}
        self.in_phase: defaultdict[Phase, dict[int, JobRecord]] = defaultdict(dict)
        self.tasks: dict[int, dict[int, Task]] = {}  # By the job's primary key, and then by index.
        self.allocations: dict[str, Owned] = {}  # By uid.
        self.allocations_in: defaultdict[Phase, dict[str, Owned]] = defaultdict(dict)
        self.active = 0  # How many jobs are admitted.
        self.handoffs = Handoffs()
        # By tenant, the jobs that are ready, and those of them that wait to be admitted.
        self.ready: defaultdict[str, set[int]] = defaultdict(set)
        self.unadmitted: defaultdict[str, set[int]] = defaultdict(set)
        # After an internal error in a job (see `faults.py`), polls leave it out until this time. By its uid.
        self.unjudged: dict[str, float] = {}
        # For each allocation of an array, by uid: every task that has an attempt in it, and the unended ones.
        self._tasks_in: defaultdict[str, list[Task]] = defaultdict(list)
        self._live_in: defaultdict[str, dict[int, Task]] = defaultdict(dict)
        self._polls = 0
        self._acted_during: dict[str, int] = {}  # The poll during which we last acted on each allocation.

    def add(self, job: JobRecord, tasks: dict[int, Task] | None = None) -> None:
        """Take up a job as it was stored. Services hear of it as if it had just entered its phase."""
        self.jobs[job.pk] = self.in_phase[job.phase][job.pk] = job
        self.active += job.admitted
        self._index_admission(job)
        if tasks:
            self.tasks[job.pk] = tasks
            for task in tasks.values():
                for attempt in task.attempts:
                    self._index_attempt(task, attempt)
        for allocation in job.allocations:
            self._index_allocation(job, allocation)
        self.hand_off(job)
        if job.outcome is None and any(run.cancelling for run in (job, *(tasks or {}).values())):
            self.hand_off_cancel(job)

    def drop(self, job: JobRecord) -> None:
        del self.jobs[job.pk], self.in_phase[job.phase][job.pk]
        self.tasks.pop(job.pk, None)
        for allocation in job.allocations:
            self._unindex_allocation(allocation)

    def holds(self, job: JobRecord) -> bool:
        """Whether a job that a service took up a while ago is still here."""
        return self.jobs.get(job.pk) is job

    def has(self, job: JobRecord, *wanted: Phase) -> bool:
        """Whether the table still holds the job, in one of these phases."""
        return self.jobs.get(job.pk) is job and job.phase in wanted

    def report_fault(self, job: JobRecord, stage: str, error: Exception) -> None:
        """Raise the error. `PersistentJobTable` logs it instead, so that its caller can carry on."""
        raise error

    def hand_off(self, job: JobRecord, allocation: Allocation | None = None) -> None:
        """Have the job, or one of its allocations, passed to the service for its phase."""
        if allocation:
            self.handoffs.allocations[id(allocation)] = job, allocation
        else:
            self.handoffs.jobs[id(job)] = job

    def hand_off_cancel(self, job: JobRecord, *, just_listed: bool = False) -> None:
        _, earlier = self.handoffs.cancels.get(id(job), (job, True))
        self.handoffs.cancels[id(job)] = job, just_listed and earlier

    # Jobs

    def set_phase(self, job: JobRecord, phase: Phase) -> None:
        phases.check(phases.JOB_STEPS, job.phase, phase)
        del self.in_phase[job.phase][job.pk]
        self.in_phase[phase][job.pk] = job
        job.phase = phase
        self._index_admission(job)
        self.touch(job)
        self.hand_off(job)

    def set_admitted(self, job: JobRecord, admitted: bool) -> None:
        admitted &= not job.internal  # A pool's jobs count towards the limits, so its allocations do not.
        self.active += admitted - job.admitted
        super().set_admitted(job, admitted)
        self._index_admission(job)

    def _index_admission(self, job: JobRecord) -> None:
        if job.phase is Phase.READY:
            self.ready[job.tenant].add(job.pk)
        else:
            self.ready[job.tenant].discard(job.pk)
        if job.phase is Phase.READY and not job.admitted:
            self.unadmitted[job.tenant].add(job.pk)
        else:
            self.unadmitted[job.tenant].discard(job.pk)

    def hand_over(self, job: JobRecord, site: str) -> None:
        """Make the job another site's, or the planner's, as of the next commit."""
        job.site = site
        self.set_admitted(job, False)
        self.set_phase(job, Phase.NEW)

    def runs(self, job: JobRecord) -> Collection[Progress]:
        """The tasks of an array, or else the job itself."""
        tasks = self.tasks.get(job.pk)
        return tasks.values() if tasks else (job,)

    def unended(self, job: JobRecord) -> list[Progress]:
        return [run for run in self.runs(job) if run.outcome is None]

    # Allocations

    def set_allocations(self, job: JobRecord, allocations: Iterable[Allocation]) -> None:
        """Replace the job's allocations. Those that it already had keep their attempts."""
        before = {id(one): one for one in job.allocations}
        job.allocations = tuple(allocations)
        added = [one for one in job.allocations if before.pop(id(one), None) is None]
        for allocation in before.values():
            self._unindex_allocation(allocation)
        for allocation in added:
            self._index_allocation(job, allocation)
        self.touch(job)

    def set_allocation_phase(self, job: JobRecord, allocation: Allocation, phase: Phase) -> None:
        """The job's own phase follows, unless it has ended or is not being submitted or followed."""
        phases.check(phases.ALLOCATION_STEPS, allocation.phase, phase)
        self.allocations_in[phase][allocation.uid] = self.allocations_in[allocation.phase].pop(allocation.uid)
        allocation.phase = phase
        self.touch(job)
        self.hand_off(job, allocation)
        if job.outcome is None and (job.phase in OPEN_PHASES or phase is Phase.LIVE):
            job_phase = phases.of_job({one.phase for one in job.allocations})
            if job_phase is not job.phase:
                self.set_phase(job, job_phase)

    def _index_allocation(self, job: JobRecord, allocation: Allocation) -> None:
        owned = job, allocation
        self.allocations[allocation.uid] = self.allocations_in[allocation.phase][allocation.uid] = owned
        self.hand_off(job, allocation)

    def _unindex_allocation(self, allocation: Allocation) -> None:
        del self.allocations[allocation.uid], self.allocations_in[allocation.phase][allocation.uid]
        for index in (self._tasks_in, self._live_in, self._acted_during):
            index.pop(allocation.uid, None)

    # Attempts

    def begin_attempts(self, job: JobRecord, runs: Collection[Progress], allocation: Allocation) -> None:
        """An array may bring 100,000 tasks, which must all be stored with the same commit."""
        uid, cluster, resources = allocation.uid, job.cluster, allocation.resources
        for run in runs:
            assert not run.attempts or run.attempts[-1].outcome, "two attempts may never overlap"
            run.attempts += (
                Attempt(allocation=uid, number=run.attempt, cluster=cluster, resources=resources),
            )
        if tasks := [run for run in runs if isinstance(run, Task)]:
            self._tasks_in[uid] += tasks
            self._live_in[uid].update((task.index, task) for task in tasks)
        self.touch_tasks(job, tasks)

    def forget_attempt(self, job: JobRecord, run: Progress, attempt: Attempt) -> None:
        """Take back the latest attempt, which never began and never will."""
        assert run.latest is attempt and not attempt.start
        run.attempts = run.attempts[:-1]
        self.attempt_ended(run, attempt)
        self.touch(job, run)

    def _index_attempt(self, task: Task, attempt: Attempt) -> None:
        self._tasks_in[attempt.allocation].append(task)
        if attempt.outcome is None:
            self._live_in[attempt.allocation][task.index] = task

    def attempt_ended(self, run: Progress, attempt: Attempt) -> bool:
        """Take the attempt off the list of live ones. Returns whether it was its allocation's last."""
        live = self._live_in.get(attempt.allocation, {})
        if isinstance(run, Task):
            live.pop(run.index, None)
        return not live

    def live_attempts(self, job: JobRecord, allocation: Allocation) -> list[tuple[Progress, Attempt]]:
        """The attempts in the allocation that have not ended, each with its job or task."""
        if allocation.uid in self._tasks_in:
            return [(task, task.attempts[-1]) for task in self._live_in[allocation.uid].values()]
        return [(job, one) for one in job.attempts if one.allocation == allocation.uid and not one.outcome]

    def live_tasks(self, allocation: Allocation) -> int:
        return len(self._live_in.get(allocation.uid, ()))

    def all_attempts(self, job: JobRecord, allocation: Allocation) -> list[tuple[Progress, Attempt]]:
        runs: Iterable[Progress] = self._tasks_in.get(allocation.uid, (job,))
        return [(run, one) for run in runs for one in run.attempts if one.allocation == allocation.uid]

    # Polls

    def begin_poll(self) -> int:
        self._polls += 1
        return self._polls

    def acted_on(self, allocation: Allocation) -> None:
        """We have changed something on the cluster, and a poll that is now in flight may have missed that."""
        if allocation.uid in self.allocations:
            self._acted_during[allocation.uid] = self._polls

    def poll_is_current(self, poll: int, allocation: Allocation) -> bool:
        """Whether the poll began after we last acted on the allocation."""
        return self._acted_during.get(allocation.uid, 0) < poll
