"""A scheduler in memory, and the plugin through which the services talk to it."""

import itertools
import json
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from broker.executors import interface
from broker.executors.interface import Accepted, Deferred, Rejected, Unclear
from broker.executors.plugin import Scheduler as Plugin
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.records import Record
from broker.messages.states import Reason

# The wrapper's exit code when it may not run the script.
REFUSED = 97
# How a script takes being told to stop, as its exit record puts it. It exits as if all were well, or it dies.
CAUGHT, KILLED = "0,exit,1", "143,killed,1"
AT_CAP = "the cap on queued jobs is reached"


@dataclass
class Submission:
    """What one call of the submit command asks for."""

    uid: str
    tag: str
    job_id: str
    held: bool
    indexes: list[int] | None
    max_running: int | None
    dropped: list[int]
    attempt: int = 1  # What the script sees in HPC_ATTEMPT at its first start.
    late: bool = False  # It reaches the scheduler after its command has given up.


@dataclass(eq=False)
class NativeJob:
    """A job in the scheduler, or one task of an array."""

    submission: Submission
    native_id: str
    index: int | None
    state: SchedulerState
    submitted_at: float
    ending: dict = field(default_factory=dict)
    listed: bool = True
    accounted: bool = True
    revived: bool = False  # It was requeued after the scheduler had shown it as ended.

    @property
    def over(self):
        return self.state in (SchedulerState.ENDED, SchedulerState.CANCELLED)

    @property
    def is_pool(self):
        return self.submission.job_id.startswith("pool-")

    def row(self):
        indexes = None if self.index is None else [self.index]
        tag = self.submission.tag
        return _row(self.native_id, tag, self.state, self.submitted_at, indexes=indexes, **self.ending)


def _row(native_id, tag, state, submitted_at, **fields):
    record = Record(submitted_at=datetime.fromtimestamp(int(submitted_at), UTC))
    return SchedulerRow(native_id=native_id, tag=tag, state=state, record=record, **fields)


class Scheduler:
    """With `abrupt` it is like Grid Engine: a cancel kills without a record, and ended jobs leave at once."""

    def __init__(self, spool, truth, *, accounting, abrupt, cap):
        self._spool, self._truth, self._accounting, self._abrupt = spool, truth, accounting, abrupt
        self.jobs, self.strangers, self._cap = [], {}, cap
        self._ids = itertools.count(1)
        self.runners = None

    def where(self, *states):
        return [job for job in self.jobs if job.state in states]

    # These are the commands that the executor runs.

    def queue(self, known):
        strangers = [row for row in self.strangers.values() if row.native_id in known]
        return [job.row() for job in self.jobs if job.listed] + strangers

    def history(self, ids_by_tag):
        ended = [job for job in self.jobs if job.over and job.accounted and self._accounting]
        return [job.row() for job in ended if ids_by_tag.get(job.submission.tag, "") in (None, job.native_id)]

    def control(self, action, targets):
        """Returns for each target whether the action applied to it."""
        applied = []
        for native_id, index in targets:
            assert native_id not in self.strangers, f"another user's job was sent a {action}"
            found = [job for job in self.jobs if job.native_id == native_id and index in (None, job.index)]
            applied.append(any([getattr(self, action)(job) for job in found if not job.over]))  # noqa: C419
        return applied

    def cancel(self, job):
        running = job.state is SchedulerState.RUNNING
        if running:
            self._stop(job, "cancelled", None if self._abrupt else CAUGHT)
        if self._abrupt:
            job.accounted = running
            self._end(job, signal=9)
        else:
            job.state = SchedulerState.CANCELLED
        return True

    def hold(self, job):
        if waiting := job.state is not SchedulerState.RUNNING:
            job.state = SchedulerState.HELD
        return waiting

    def release(self, job):
        if waiting := job.state is not SchedulerState.RUNNING:
            job.state = SchedulerState.QUEUED
        return waiting

    # The scheduler and the jobs do these by themselves.

    def has_room(self, submission):
        return sum(not job.over for job in self.jobs) + len(submission.indexes or [None]) <= self._cap

    def accept(self, submission):
        native_id = str(next(self._ids))
        state = SchedulerState.HELD if submission.held else SchedulerState.QUEUED
        indexes = submission.indexes or [None]
        self.jobs += [NativeJob(submission, native_id, index, state, time.time()) for index in indexes]
        return native_id

    def start(self, job):
        running = sum(other.native_id == job.native_id for other in self.where(SchedulerState.RUNNING))
        if running == job.submission.max_running:
            return
        if self._spool.begin_script(job):
            job.state = SchedulerState.RUNNING
            if not job.is_pool:
                self._truth.started(job)
            elif not self.runners.begin(job.submission.uid):
                self._exit(job, 0)
        else:
            self._end(job, exit_code=REFUSED)

    def finish(self, job, code):
        """In a pool's allocation it is the jobs that finish. The allocation goes on until it is idle."""
        if job.is_pool:
            self.runners.finish(job.submission.uid, code, None)
            self.step(job)
        else:
            self._exit(job, code)

    def step(self, job):
        if self.runners.step(job.submission.uid):
            self._exit(job, 0)

    def _exit(self, job, code):
        self._stop(job, code, f"{code},exit,0")
        self._end(job, exit_code=code)

    def requeue(self, job, record):
        self._stop(job, "requeued", record)
        job.state = SchedulerState.QUEUED

    def fail_node(self, job):
        self._stop(job, "node failed", None)
        self._end(job, reason=Reason.NODE_FAILURE)

    def revive(self, job):
        job.state, job.ending, job.listed, job.revived = SchedulerState.QUEUED, {}, True, True

    def lose(self, native_id):
        """Forget a job without a trace, as a scheduler does that loses its state."""
        for job in self.jobs:
            if job.native_id == native_id:
                if job.state is SchedulerState.RUNNING:
                    self._stop(job, "node failed", None)
                self._truth.of(job).dropped = True
                self._end(job)
                job.listed = job.accounted = False

    def reuse(self, native_id):
        self.strangers[native_id] = _row(native_id, None, SchedulerState.HELD, time.time())

    def _stop(self, job, how, record):
        if job.is_pool:
            self.runners.die(job.submission.uid, how, warned=bool(record) and how != 0)
        else:
            self._truth.stopped(job, how)
        if record:
            self._spool.end_script(job, record)

    def _end(self, job, **ending):
        job.state, job.ending, job.listed = SchedulerState.ENDED, ending, not self._abrupt


class Executor(interface.Executor):
    """Each command is a JSON list of the name and arguments of a method of `Scheduler`."""

    prelude = submit_prelude = ""
    cap_refusal = AT_CAP
    job_shell = interface.JobShell(native_id="$ID", own_id="$ID", index="$INDEX", submit_dir_variable="DIR")

    def directives(self, script):
        return interface.Directives()

    def submission(self, spec):
        indexes = list(spec.array.values) if spec.array else None
        asked = [spec.tag, spec.name, spec.hold, indexes, spec.array and spec.array.max_running]
        return interface.SubmitCommand(argv=["submit", json.dumps(asked)])

    def submit_result(self, output):
        if output.status == 0:
            return Accepted(output.stdout)
        known = {"too many jobs": Deferred, AT_CAP: Deferred, "no such queue": Rejected}
        return known.get(output.words, Unclear)(output.words)

    async def queue(self, run, prefix, known):
        return await _ask(run, list[SchedulerRow], "queue", known)

    async def history(self, run, queries):
        return await _ask(run, list[SchedulerRow], "history", {one.tag: one.native_id for one in queries})

    async def usage(self, run, queries):
        return None

    async def control(self, run, action, targets):
        pairs = [(target.native_id, target.index) for target in targets]
        applied = await _ask(run, list[bool], "control", action, pairs)
        return {target: "no such job" for target, done in zip(targets, applied, strict=True) if not done}

    async def version(self, run):
        return "model"


async def _ask(run, answer, *command):
    output = await run(json.dumps(command))
    if output.status:
        raise interface.SchedulerError(output.words)
    return msgspec.json.decode(output.stdout, type=answer)


PLUGIN = Plugin(executor=Executor)
