"""Bringing a job up to date from its folder in a spool, after the database has gone back in time.

The folder tells whether the job was submitted, and how it ended. `replaying.py` has by then put back what was
announced. A job that has had several allocations is taken up by `resuming.py`.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from broker.jobs import allocations, endings, polls, submissions
from broker.jobs.evidence import Accepted, Deferred, SubmitResult, Unclear, WrapperRecord
from broker.jobs.manifests import Manifest
from broker.jobs.model import (
    BROKER,
    PLANNER,
    UID_LENGTH,
    Allocation,
    JobRecord,
    Layout,
    Outcome,
    Progress,
    Task,
)
from broker.jobs.phases import Phase
from broker.jobs.results import End, Result
from broker.jobs.table import JobTable
from broker.jobs.transitions import TRANSITIONS, UNSENT_STATES
from broker.messages.job import Job
from broker.messages.states import State

NOTICED = "the database has gone back in time; reconciling its jobs"
# This stands in for the request of a job that the backup lacks, until it is repeated. It is never sent.
LOST_REQUEST = Job(script="exit 97 # The request was lost when the store was restored.")

UNKNOWN_FAILURE = Outcome(
    State.FAILED, message="it was retried; why is lost, since the database was restored"
)

_START_OF_2025 = 1_735_689_600


def uid_for(database_id: str, tenant: str, job_id: str) -> str:
    """A repeated request gets the same uid, so it finds its folder even if the database has lost it."""
    return hashlib.sha256(f"{database_id}/{tenant}/{job_id}".encode()).hexdigest()[:UID_LENGTH]


def summary(digest: str, has_outputs: bool) -> str:
    """What the journal keeps of a request: its digest, and whether it is needed after the job is sent.

    Callers set `has_outputs` for a job with `retry` too, because that also needs its request later.
    """
    return f"{digest} outputs" if has_outputs else digest


def read_summary(text: str | None) -> tuple[str, bool]:
    """With no summary, the digest is empty and the job may have outputs."""
    return (text.partition(" ")[0], text.endswith(" outputs")) if text else ("", True)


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


class Finding(Struct, omit_defaults=True):
    """A summary of a job's folder on one site, from which the planner decides where the job belongs."""

    submissions: int = 0
    certain: bool = False  # The job was submitted here, or ended here.
    possible: bool = False  # A submission may have made a job here.
    finished: bool = False  # The folder has the job's result.
    left: int = 0  # How many allocations the job had used before it came here.
    stopped: bool = False  # What it last had here may not start, so it may have gone on to another site.


class Folder(Struct):
    """What an allocation's folder in a spool holds."""

    submit_results: dict[int, SubmitResult] = {}  # By the submission's number.
    holder: str | None = None  # Who has the run lock.
    records: list[WrapperRecord] = []
    result: Result | None = None
    closed: bool = False
    manifests: list[Manifest] = []
    others: dict[str, "Folder"] = {}  # The folders that the manifests name, by uid.

    @property
    def left(self) -> int:
        return max((one.left for one in self.manifests), default=0)

    def since_arrival(self) -> list[tuple[Manifest | None, "Folder"]]:
        """The job's allocations since it last came to this site, in order. The first may have no manifest."""
        found: dict[int, tuple[Manifest | None, Folder]] = {} if self.left else {1: (None, self)}
        for manifest in sorted(self.manifests, key=lambda one: one.submission):
            folder = self.others.get(manifest.uid, self)
            # A submission that was never claimed does not replace one that was.
            if manifest.number > self.left and (
                manifest.submission <= max(folder.submit_results, default=manifest.submission)
            ):
                found[manifest.number] = manifest, folder
        return [found[number] for number in sorted(found)]

    @property
    def native_id(self) -> str | None:
        if self.result and not self.manifests:
            return self.result.native_id
        if self.holder not in (None, BROKER):
            return self.holder
        results = (result for _, result in sorted(self.submit_results.items()))
        return next((result.native_id for result in results if isinstance(result, Accepted)), None)

    @property
    def finding(self) -> Finding:
        folders = [folder for _, folder in self.since_arrival()] or [Folder()]
        pooled = any(manifest and manifest.share for manifest, _ in self.since_arrival())
        results = [result for folder in folders for result in folder.submit_results.values()]
        return Finding(
            submissions=max(folders[0].submit_results, default=0),
            certain=bool(
                self.result or pooled or any(folder.holder or folder.native_id for folder in folders)
            ),
            possible=any(not isinstance(one, Deferred) for one in results),
            finished=self.result is not None,
            left=self.left,
            stopped=not self.result and (folders[-1].closed or folders[-1].holder == BROKER),
        )


def is_behind(job: JobRecord, folder: Folder) -> bool:
    """Whether the folder shows work that the database lacks.

    A submission is stored before it is claimed, and a final state is stored before the folder is closed.
    """
    stored = job.allocations[0].submissions if job.allocations else 0
    return folder.finding.submissions > stored or (folder.closed and not job.state.final)


def set_aside(job: JobRecord) -> None:
    """Keep a job that is in no table from being submitted until the spools have been read."""
    job.phase = Phase.RESTORED


def take_request(job: JobRecord, request: Job) -> None:
    """Fill in what a job that was rebuilt without its request could not know."""
    job.name, job.has_inputs, job.has_outputs = request.name, request.needs_staging, bool(request.outputs)
    job.take_policy(request)


def is_bound(job: JobRecord) -> bool:
    """Whether the record shows that its site's scheduler may have the job. Only a move ends that."""
    here = (one for one in job.allocations if not one.left)
    return any(one.native_id or one.unconfirmed_until is not None for one in here)


def current_findings(table: JobTable, job: JobRecord, findings: Mapping[str, Finding]) -> dict[str, Finding]:
    """Leave out the sites that the job has left. A spool may know of a later move than the database does."""
    known = sum(one.left for one in job.allocations)
    left = max([known, *(one.left for one in findings.values())])
    if left > known:
        table.set_allocations(job, after_leaving(job, left))
    return {site: one for site, one in findings.items() if one.left == left or one.finished}


def after_leaving(job: JobRecord, count: int) -> list[Allocation]:
    """The job's allocations, given that it left its site after so many. Its record forgets that site."""
    known = job.allocations[:count]
    unknown = (Allocation(uid=allocations.uid_for(job.uid, n)) for n in range(len(known) + 1, count + 1))
    job.attempts = tuple(
        replace(one, outcome=one.outcome or UNKNOWN_FAILURE) for one in job.attempts if one.start
    )
    job.paths = job.workdir_root = job.placed_queue = job.moving = None
    job.staged = False
    return [replace(one, phase=Phase.DONE, left=True, retry_at=None) for one in (*known, *unknown)]


def return_to(table: JobTable, job: JobRecord, site: str, cluster: str | None) -> None:
    job.site, job.cluster = site, cluster
    table.set_phase(job, Phase.RETURNED)


def skip_seqs(table: JobTable, job: JobRecord) -> None:
    """Raise each `seq` above any that subscribers may have seen, when the journal has a gap.

    The new value follows the clock, so that it is also above those that an earlier restore gave out.
    """
    for run in (job, *table.tasks.get(job.pk, {}).values()):
        if not run.state.final:
            run.seq = max(run.seq, int(table.clock()) - _START_OF_2025)
            table.touch(job, run)


def start_afresh(table: JobTable, job: JobRecord, named_cluster: str | None, claimed: int = 0) -> None:
    """No submission can have made a job, so the planner takes it as if it had just arrived.

    `claimed` is the highest number of a submission that some spool has.
    """
    allocations.reset(table, job, claimed)
    job.cluster, job.message = named_cluster, None
    table.hand_over(job, PLANNER)


def resume(
    table: JobTable,
    job: JobRecord,
    tasks: dict[int, Task] | None,
    folder: Folder,
    layout: Layout | None,
    timeout: float,
    journal_gap: bool,
) -> None:
    """Add a job to the table of the site that has its folder, and go on from what the folder shows.

    `layout` is None if the job's request is lost, or if the settings no longer allow it.
    """
    job.allocations = job.allocations or (Allocation(uid=job.uid),)
    allocation = job.allocations[0]
    indexes = _restore_layout(job, allocation, folder, layout)
    allocation.phase = Phase.READY  # The folder decides, whatever the backup said.
    allocation.submissions, job.staged = max(allocation.submissions, *folder.submit_results, 1), True
    # The holder of the run lock is the copy that ran, even if another was being followed.
    allocation.native_id = folder.native_id or allocation.native_id
    allocation.lock_holder = folder.holder or allocation.lock_holder
    table.add(job, tasks)
    if not job.state.final:
        job.message = None
        table.set_admitted(job, True)
    if any(isinstance(one, Unclear) for one in folder.submit_results.values()):
        submissions.set_unconfirmed(table, job, allocation, timeout)
    if allocation.native_id:
        ended = folder.result.ends_by_task() if folder.result else ()
        _add_attempts(table, job, allocation, [*indexes, *ended])
    else:
        job.indexes = tuple(indexes)
    if job.state.final:
        close(table, job)
    elif folder.result:
        finish(table, job, folder.result, journal_gap)
    else:
        if journal_gap:
            skip_seqs(table, job)
        _follow(table, job, allocation, folder)


def _restore_layout(
    job: JobRecord, allocation: Allocation, folder: Folder, layout: Layout | None
) -> Sequence[int]:
    """Put back what was settled when the job was sent. Returns the indexes, if it is an array."""
    if layout:
        job.paths = job.paths or layout.paths
        allocation.sent_held, allocation.numbering = layout.held, layout.numbering
    if folder.result:
        job.paths, allocation.numbering = folder.result.paths, folder.result.numbering
    job.has_outputs &= job.paths is not None
    # Without its numbering, accounting's rows cannot be matched to an array's tasks.
    job.measured |= bool(job.counts) and allocation.numbering is None
    return layout.indexes if layout else job.indexes


def _add_attempts(table: JobTable, job: JobRecord, allocation: Allocation, indexes: Sequence[int]) -> None:
    """The database has only the tasks and attempts that the backup had, or that the journal told of."""
    if job.pk in table.tasks or indexes:
        allocations.add_tasks(table, job, sorted(indexes), allocations.first_state(allocation))
        job.counts = dict(Counter(task.state.value for task in table.runs(job)))
    for run in table.unended(job):
        if not run.attempts:
            table.begin_attempt(job, run, allocation)


def close(table: JobTable, job: JobRecord, phase: Phase = Phase.CLOSING) -> None:
    table.set_phase(job, phase)
    endings.close_allocations(table, job)


def _follow(table: JobTable, job: JobRecord, allocation: Allocation, folder: Folder) -> None:
    if allocation.lock_holder == BROKER:
        job.cancelling = True  # It was being ended, and can no longer start.
        table.hand_off_cancel(job)
    if allocation.native_id is None:
        # Sending the submission again fetches its result. If it never reached the cluster, it goes out now.
        table.set_phase(job, Phase.SENDING)
        table.set_allocation_phase(job, allocation, Phase.SENDING)
    elif job.outcome:
        close(table, job, Phase.COLLECTING)
    else:
        table.set_allocation_phase(job, allocation, Phase.LIVE)
        if job.state in UNSENT_STATES:
            table.move(job, job, allocations.first_state(allocation))
        take_records(table, job, folder)
        endings.end_array_if_over(table, job)


def take_records(table: JobTable, job: JobRecord, folder: Folder) -> None:
    for allocation in job.allocations:
        table.acted_on(allocation)
    polls.apply_records(table, [record for _, one in folder.since_arrival() for record in one.records])


def finish(table: JobTable, job: JobRecord, result: Result, journal_gap: bool) -> None:
    job.outputs, tasks = result.outputs, table.tasks.get(job.pk, {})
    close(table, job)
    if not journal_gap:
        _announce_earlier_states(table, job, job, result.end)
    for index, end in result.ends_by_task().items():
        if not tasks[index].state.final:
            _end(table, job, tasks[index], end, journal_gap)
    _end(table, job, job, result.end, journal_gap)


def _announce_earlier_states(table: JobTable, job: JobRecord, run: Progress, end: End) -> None:
    """Announce the states that must have come before this end."""
    if job.native_id and run.state in UNSENT_STATES:
        table.move(job, run, State.QUEUED)
    ran = end.start or end.outcome.state not in TRANSITIONS[run.state]
    if ran and run.state in (State.QUEUED, State.HELD):
        table.move(job, run, State.RUNNING)


def _end(table: JobTable, job: JobRecord, run: Progress, end: End, journal_gap: bool) -> None:
    if not journal_gap:
        _announce_earlier_states(table, job, run, end)
    else:
        # The end gets the `seq` that it had, so that whoever heard of it the first time drops it now.
        if isinstance(run, Task):
            counts = Counter(job.counts)
            counts.subtract([run.state.value])
            counts.update([end.previous.value])
            job.counts = dict(+counts)
        run.state, run.seq = end.previous, max(run.seq, end.seq - 1)
    run.outcome, run.attempt = end.outcome, end.attempt
    if run.latest and not run.latest.outcome:
        run.latest.start = end.start
    endings.end_attempt(table, job, run, end.outcome)
    table.move(job, run, end.outcome.state, end.outcome.message)
