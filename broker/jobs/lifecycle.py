"""Changing the state of a job or a task, and making its event. Only a restore sets a state elsewhere."""

from collections import Counter
from collections.abc import Callable, Iterable

from broker.jobs import transitions, usage, views
from broker.jobs.changes import ChangeSet
from broker.jobs.model import JobRecord, Progress, Task
from broker.messages.events import Event, JobUsage, TaskState
from broker.messages.states import State


class Lifecycle:
    """Moves jobs and tasks along the table of states, and gathers the changes for the next commit."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.changes = ChangeSet()

    def touch(self, job: JobRecord, run: Progress | None = None) -> None:
        """Have the job stored with the next commit, and also the task if `run` is one."""
        self.changes.jobs[job.pk] = job
        if isinstance(run, Task):
            self.changes.tasks[job.pk, run.index] = run

    def touch_tasks(self, job: JobRecord, tasks: Iterable[Task]) -> None:
        self.touch(job)
        self.changes.tasks.update({(job.pk, task.index): task for task in tasks})

    def announce(self, event: Event, job: JobRecord | None = None, cause: str | None = None) -> None:
        if job and job.internal:
            return
        if cause:
            self.changes.causes[len(self.changes.events)] = cause
        self.changes.events.append((job, event))
        if job and job.labels and not isinstance(event, TaskState):  # Those are stored without labels.
            self.changes.label_chars += job.label_chars

    def announce_usage(self, job: JobRecord) -> None:
        if used := usage.of(job):
            job.measured = True
            if not job.internal:  # Its jobs are charged instead.
                self.changes.measured.append(job)
            self.announce(JobUsage(usage=used, **views.about(job, self.clock())), job)

    def set_admitted(self, job: JobRecord, admitted: bool) -> None:
        job.admitted = admitted
        self.touch(job)

    def accept(self, job: JobRecord) -> None:
        job.seq, job.time = 1, job.accepted_at
        self.announce(views.event(job, job), job)

    def set_message(self, job: JobRecord, message: str | None) -> None:
        """Change what `get` says about the job, without an event."""
        self.move(job, job, job.state, message)

    def move(self, job: JobRecord, run: Progress, state: State, message: str | None = None) -> None:
        """Enter `state`. Staying in a state announces nothing, but keeps the newer message."""
        if state is run.state:
            if message != run.message:
                run.message = message
                self.touch(job, run)
            return
        transitions.check(run.state, state)
        if isinstance(run, Task):
            counts = Counter(job.counts)
            counts.update({run.state.value: -1, state.value: 1})
            job.counts = dict(+counts)
        elif state.final:
            self.set_admitted(job, False)
            self.changes.ended.append(job)
        now = self.clock()
        if run is job and job.traceparent:
            self.changes.spans.append((job, run.state, run.time, now))
        run.previous, run.state, run.message = run.state, state, message
        run.seq += 1
        run.time = now
        self.touch(job, run)
        self.announce(views.event(job, run), job, _cause(job, run))


def _cause(job: JobRecord, run: Progress) -> str | None:
    """The traceparent of the control request that asked for this change, which may come long after it."""
    asked = run.asked or job.asked
    if asked and asked[0] is run.state and (run.state is not State.QUEUED or run.previous is State.HELD):
        return asked[1]
    return None
