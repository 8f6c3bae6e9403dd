"""One site's jobs, in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import JobRecord, Outcome, Phase, Progress, Task
from broker.jobs.outcomes import array_outcome
from broker.messages.states import FINAL_STATES


class JobTable(Lifecycle):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self.jobs: dict[int, JobRecord] = {}
        self.by_uid: dict[str, JobRecord] = {}
        self.in_phase: defaultdict[Phase, dict[int, JobRecord]] = defaultdict(dict)
        self.tasks: dict[int, dict[int, Task]] = {}
        self.active = 0  # how many jobs are admitted
        self._polls = 0
        self._stirred: dict[int, int] = {}

    def add(self, job: JobRecord, tasks: dict[int, Task] | None = None) -> None:
        self.jobs[job.pk] = self.by_uid[job.uid] = self.in_phase[job.phase][job.pk] = job
        self.active += job.admitted
        if tasks:
            self.tasks[job.pk] = tasks

    def drop(self, job: JobRecord) -> None:
        del self.jobs[job.pk], self.by_uid[job.uid], self.in_phase[job.phase][job.pk]
        self.tasks.pop(job.pk, None)
        self._stirred.pop(job.pk, None)

    def set_phase(self, job: JobRecord, phase: Phase) -> None:
        del self.in_phase[job.phase][job.pk]
        self.in_phase[phase][job.pk] = job
        super().set_phase(job, phase)

    def set_admitted(self, job: JobRecord, admitted: bool) -> None:
        self.active += admitted - job.admitted
        super().set_admitted(job, admitted)

    def hand_over(self, job: JobRecord, site: str) -> None:
        """Make the job another site's, or the planner's, as of the next commit."""
        job.site = site
        self.set_admitted(job, False)
        self.set_phase(job, Phase.NEW)

    def runs(self, job: JobRecord) -> Iterable[Progress]:
        """The job itself or, for an array, its tasks: those that have not ended."""
        tasks = self.tasks.get(job.pk)
        return [run for run in (tasks.values() if tasks else (job,)) if run.outcome is None]

    def end(self, job: JobRecord, run: Progress, outcome: Outcome) -> None:
        """End a run. An array ends with its last task, and takes its tasks along if it ends first."""
        tasks = self.tasks.get(job.pk, {})
        if run is job:
            for task in tasks.values():
                if task.outcome is None:
                    super().end(job, task, outcome)
        super().end(job, run, outcome)
        if run is not job and job.counts and FINAL_STATES.issuperset(job.counts):
            super().end(job, job, array_outcome(job, tasks.values()))

    def begin_poll(self) -> int:
        self._polls += 1
        return self._polls

    def stir(self, job: JobRecord) -> None:
        """Note that we changed something on the cluster, which a poll now under way may have missed."""
        self._stirred[job.pk] = self._polls

    def covers(self, poll: int, job: JobRecord) -> bool:
        return self._stirred.get(job.pk, 0) < poll
