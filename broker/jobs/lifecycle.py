"""Changing a job's state. Every change goes through here, and leaves its event in the journal."""

from collections import Counter
from collections.abc import Callable, Iterable

from broker.jobs import transitions, views
from broker.jobs.model import JobRecord, Outcome, Phase, Progress, Task
from broker.messages.events import Event
from broker.messages.states import State


class ChangeSet:
    """The changes made since the last commit. The store writes them all, or none."""

    def __init__(self) -> None:
        self.jobs: dict[int, JobRecord] = {}
        self.tasks: dict[tuple[int, int], Task] = {}
        self.events: list[tuple[JobRecord | None, Event]] = []
        self.ended: list[JobRecord] = []
        self.measured: list[JobRecord] = []
        self.controls_done: list[int] = []
        self.causes: dict[int, str] = {}  # by position in `events`: a control request's traceparent
        self.stays: list[tuple[JobRecord, State, float, float]] = []  # states that traced jobs left: from, to

    def __bool__(self) -> bool:
        return bool(self.jobs or self.events or self.controls_done)


class Lifecycle:
    """Moves jobs and tasks along the transition table."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.journal = ChangeSet()

    def touch(self, job: JobRecord, run: Progress | None = None) -> None:
        """Note a change that is to be stored but not announced."""
        self.journal.jobs[job.pk] = job
        if isinstance(run, Task):
            self.journal.tasks[job.pk, run.index] = run

    def announce(self, event: Event, job: JobRecord | None = None, cause: str | None = None) -> None:
        if cause:
            self.journal.causes[len(self.journal.events)] = cause
        self.journal.events.append((job, event))

    def set_phase(self, job: JobRecord, phase: Phase) -> None:
        job.phase = phase
        self.touch(job)

    def set_admitted(self, job: JobRecord, admitted: bool) -> None:
        job.admitted = admitted
        self.touch(job)

    def accept(self, job: JobRecord) -> None:
        job.seq, job.time = 1, job.accepted_at
        self.announce(views.event(job, job), job)

    def move(self, job: JobRecord, run: Progress, state: State, message: str | None = None) -> None:
        """Enter `state`. Staying in it announces nothing, but keeps the newer message."""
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
            self.journal.ended.append(job)
        now = self.clock()
        if run is job and job.traceparent:
            self.journal.stays.append((job, run.state, run.time, now))
        run.previous, run.state, run.message = run.state, state, message
        run.seq += 1
        run.time = now
        self.touch(job, run)
        self.announce(views.event(job, run), job, _cause(job, run))

    def requeue(self, job: JobRecord, run: Progress) -> None:
        run.attempt += 1
        run.requeued, run.exit = run.start, None
        self.move(job, run, State.QUEUED, "the scheduler requeued the job")

    def end(self, job: JobRecord, run: Progress, outcome: Outcome) -> None:
        """Give the final state, unless there are outputs to collect first."""
        run.outcome = outcome
        # A requeued job has run, although it is not running.
        if run is job and job.has_outputs and (job.start or job.state in (State.RUNNING, State.SUSPENDED)):
            self.set_phase(job, Phase.COLLECTING)
            self.move(job, job, State.COLLECTING)
            return
        if run is job:
            self.set_phase(job, Phase.CLOSING if job.paths or job.native_id else Phase.DONE)
        self.move(job, run, outcome.state, outcome.message)

    def add_tasks(self, job: JobRecord, indexes: Iterable[int]) -> dict[int, Task]:
        """The tasks of an array start, unannounced, in the state in which it was submitted."""
        state = State.HELD if job.sent_held else State.QUEUED
        tasks = {index: Task(index=index, state=state, time=self.clock()) for index in indexes}
        job.counts = {state.value: len(tasks)}
        for task in tasks.values():
            self.touch(job, task)
        return tasks


def _cause(job: JobRecord, run: Progress) -> str | None:
    """The traceparent of the control request that asked for this change, which may come long after it."""
    asked = run.asked or job.asked
    if asked and asked[0] is run.state and (run.state is not State.QUEUED or run.previous is State.HELD):
        return asked[1]
    return None
