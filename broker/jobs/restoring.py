"""Bringing a job up to date after the store has gone back in time.

The journal tells what was announced, which stands whatever else is found. The job's folder in a spool tells
whether it was submitted, and how it ended.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from broker.jobs import polls, submissions
from broker.jobs.evidence import Accepted, Deferred, SubmitResult, Unclear, WrapperRecord
from broker.jobs.model import BROKER, PLANNER, UID_LENGTH, JobRecord, Outcome, Phase, Progress, Task
from broker.jobs.outcomes import array_outcome
from broker.jobs.results import End, Result
from broker.jobs.table import JobTable
from broker.jobs.transitions import TRANSITIONS
from broker.messages.events import JobState, TaskState
from broker.messages.job import Job
from broker.messages.states import State

NOTICED = "the database has gone back in time; reconciling its jobs"
# Stands in for the request of a job that the backup lacks, until the request is repeated. It is never sent.
LOST_REQUEST = Job(script="exit 97 # The request was lost when the store was restored.")

_EVENT_KEY = re.compile(rf"([0-9a-f]{{{UID_LENGTH}}})(?:\.\d+)?-\d+")
_UNSENT = (State.ACCEPTED, State.WAITING, State.STAGING)
_STARTED = (State.RUNNING, State.SUSPENDED)
_START_OF_2025 = 1_735_689_600


def uid_for(database_id: str, tenant: str, job_id: str) -> str:
    """The same for a repeated request, which so finds its folder although the store has forgotten it."""
    return hashlib.sha256(f"{database_id}/{tenant}/{job_id}".encode()).hexdigest()[:UID_LENGTH]


def uid_in(event_key: str) -> str:
    match = _EVENT_KEY.fullmatch(event_key)
    return match[1] if match else ""


def summary(digest: str, has_outputs: bool) -> str:
    """What the journal keeps of a request."""
    return f"{digest} outputs" if has_outputs else digest


def read_summary(text: str | None) -> tuple[str, bool]:
    """With no summary, the digest is empty and the job may have outputs."""
    return (text.partition(" ")[0], text.endswith(" outputs")) if text else ("", True)


def job_of_event(event: JobState | TaskState, uid: str, has_outputs: bool) -> JobRecord:
    return JobRecord(
        uid=uid,
        tenant=event.tenant,
        job_id=event.job_id,
        labels=event.labels,
        accepted_at=event.time.timestamp(),
        has_outputs=has_outputs,
        state=State.ACCEPTED,
        phase=Phase.RESTORED,
        site=PLANNER,
    )


def job_of_result(result: Result, uid: str) -> JobRecord:
    return JobRecord(
        uid=uid,
        tenant=result.tenant,
        job_id=result.job_id,
        labels=result.labels,
        accepted_at=result.accepted_at,
        time=result.accepted_at,
        state=State.ACCEPTED,
        phase=Phase.RESTORED,
        site=PLANNER,
    )


def replay(job: JobRecord, run: Progress, event: JobState | TaskState) -> None:
    """Put the job or task where the event says that it stood."""
    run.state, run.seq, run.previous, run.attempt = event.state, event.seq, event.previous, event.attempt
    run.time, run.message, run.usage = event.time.timestamp(), event.message, event.usage
    run.outcome = None
    if event.state.final:
        run.outcome = Outcome(event.state, event.exit_code, event.signal, event.reason, event.message)
    job.cluster, job.native_id = event.cluster, event.native_id
    job.admitted &= not job.state.final
    if isinstance(event, JobState):
        job.placement, job.counts, job.outputs = event.placement, event.tasks, event.outputs or job.outputs
        if event.tasks:
            return  # only an array's tasks start
    if event.state is State.RUNNING and run.start < event.attempt:
        # The event may be far later than the start, so its time would vouch for a job that took the id since.
        run.start, run.started_at, run.exit = event.attempt, None, None
    elif event.state is State.QUEUED and event.previous in _STARTED:
        run.requeued, run.exit = run.start, None


class Finding(Struct, omit_defaults=True):
    """What a job's folder on one site comes to."""

    tries: int = 0
    certain: bool = False  # the job was submitted or ended here
    possible: bool = False  # a try may have made a job here
    finished: bool = False  # the folder has its result


class Folder(Struct):
    receipts: dict[int, SubmitResult] = {}  # by try
    mark: str | None = None
    notes: list[WrapperRecord] = []
    result: Result | None = None
    closed: bool = False

    @property
    def native_id(self) -> str | None:
        if self.result:
            return self.result.native_id
        if self.mark not in (None, BROKER):
            return self.mark
        accepted = (one.native_id for _, one in sorted(self.receipts.items()) if isinstance(one, Accepted))
        return next(accepted, None)

    @property
    def finding(self) -> Finding:
        return Finding(
            tries=max(self.receipts, default=0),
            certain=bool(self.result or self.mark or self.native_id),
            possible=any(not isinstance(one, Deferred) for one in self.receipts.values()),
            finished=self.result is not None,
        )


def is_behind(job: JobRecord, folder: Folder) -> bool:
    """A try is stored before it is claimed, and a final state before the folder is closed."""
    return folder.finding.tries > job.tries or (folder.closed and not job.state.final)


def skip_seqs(table: JobTable, job: JobRecord) -> None:
    """Pass any `seq` that subscribers may have seen. Following the clock, it passes an earlier skip too."""
    for run in {id(run): run for run in (job, *table.runs(job))}.values():
        if not run.state.final:
            run.seq = max(run.seq, int(table.clock()) - _START_OF_2025)
            table.touch(job, run)


def start_afresh(table: JobTable, job: JobRecord, named_cluster: str | None) -> None:
    """No spool has a try that can have made a job, so the planner takes it as if it had just arrived."""
    job.cluster = named_cluster
    job.placement = job.placed_queue = job.paths = job.numbering = job.record = job.sent_at = None
    job.staged, job.indexes, job.message, job.workdir_root = False, [], None, None
    table.hand_over(job, PLANNER)


def resume(
    table: JobTable,
    job: JobRecord,
    folder: Folder,
    indexes: Sequence[int],
    time_limit: float,
    journal_gap: bool,
) -> None:
    """Go on with a job at the site that has its folder. `indexes` are those of its tasks, if it has any."""
    job.tries, job.staged = max(job.tries, *folder.receipts, 1), True
    if not job.state.final:
        job.message = None
        table.set_admitted(job, True)
    if any(isinstance(one, Unclear) for one in folder.receipts.values()):
        submissions.doubt(table, job, time_limit)
    # The mark's holder is the job that ran, even if another was being followed.
    job.native_id, job.mark = folder.native_id or job.native_id, folder.mark or job.mark
    if job.native_id:
        _add_tasks(table, job, [*indexes, *(folder.result.ends_by_task() if folder.result else ())])
    else:
        job.indexes = list(indexes)
    if job.state.final:
        table.set_phase(job, Phase.CLOSING)
    elif folder.result:
        _finish(table, job, folder.result, journal_gap)
    else:
        if journal_gap:
            skip_seqs(table, job)
        _follow(table, job, folder)


def _add_tasks(table: JobTable, job: JobRecord, indexes: Sequence[int]) -> None:
    """The store has only those tasks that it had before, and those that the journal told of."""
    tasks = table.tasks.get(job.pk, {})
    if tasks or indexes:
        tasks = table.tasks[job.pk] = tasks | table.add_tasks(job, sorted(set(indexes) - tasks.keys()))
        for index in tasks.keys() & job.dropped:
            tasks[index].cancelling = True
        job.counts = dict(Counter(task.state.value for task in tasks.values()))
        job.indexes, job.dropped = [], []


def _follow(table: JobTable, job: JobRecord, folder: Folder) -> None:
    if job.mark == BROKER:
        job.cancelling = True  # it was being ended, and can no longer start
    if job.native_id is None:
        # Sending a try again fetches its receipt. A try that the store never finished goes out only now.
        table.set_phase(job, Phase.SENDING)
        return
    if job.outcome:
        table.set_phase(job, Phase.COLLECTING)
        return
    table.set_phase(job, Phase.LIVE)
    if job.state in _UNSENT:
        table.move(job, job, State.HELD if job.sent_held else State.QUEUED)
    take_records(table, job, folder)
    if (tasks := table.tasks.get(job.pk)) and not table.runs(job):
        table.end(job, job, array_outcome(job, tasks.values()))


def take_records(table: JobTable, job: JobRecord, folder: Folder) -> None:
    table.stir(job)
    polls.apply_records(table, folder.notes)


def _finish(table: JobTable, job: JobRecord, result: Result, journal_gap: bool) -> None:
    job.outputs, tasks = result.outputs, table.tasks.get(job.pk, {})
    if not journal_gap:
        _approach(table, job, job, result.end)
    for index, end in result.ends_by_task().items():
        if not tasks[index].state.final:
            _end(table, job, tasks[index], end, journal_gap)
    table.set_phase(job, Phase.CLOSING)
    _end(table, job, job, result.end, journal_gap)


def _approach(table: JobTable, job: JobRecord, run: Progress, end: End) -> None:
    """Announce the states that must have come before this end."""
    if job.native_id and run.state in _UNSENT:
        table.move(job, run, State.QUEUED)
    ran = end.start or end.outcome.state not in TRANSITIONS[run.state]
    if ran and run.state in (State.QUEUED, State.HELD):
        table.move(job, run, State.RUNNING)


def _end(table: JobTable, job: JobRecord, run: Progress, end: End, journal_gap: bool) -> None:
    if not journal_gap:
        _approach(table, job, run, end)
    else:
        # The end gets the `seq` that it had, so whoever heard of it the first time drops it now.
        if isinstance(run, Task):
            counts = Counter(job.counts)
            counts.subtract([run.state.value])
            counts.update([end.previous.value])
            job.counts = dict(+counts)
        run.state, run.seq = end.previous, max(run.seq, end.seq - 1)
    run.outcome, run.attempt, run.start = end.outcome, end.attempt, end.start
    table.move(job, run, end.outcome.state, end.outcome.message)
