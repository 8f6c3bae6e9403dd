"""What a job's folder in a spool shows after the database has gone back in time, and which site gets the job.

The folder tells whether the job was submitted, and how it ended. `replaying.py` has by then put back what was
announced, and `resuming.py` takes the job up at its site.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from broker.jobs import allocations
from broker.jobs.evidence import Accepted, Deferred, SubmitResult, WrapperRecord
from broker.jobs.manifests import Manifest
from broker.jobs.model import (
    BROKER,
    PLANNER,
    UID_LENGTH,
    WITHDRAWN,
    Allocation,
    JobRecord,
    Outcome,
    Progress,
    Task,
)
from broker.jobs.phases import Phase
from broker.jobs.results import Result
from broker.jobs.table import JobTable
from broker.jobs.transitions import STARTED_STATES, UNSENT_STATES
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
    # Its last allocation here is closed, or locked by the broker, so it may have gone on to another site.
    stopped: bool = False
    withdrawn: bool = False  # The broker locked that allocation before it started, to send the job again.


class Folder(Struct):
    """What an allocation's folder in a spool holds."""

    submit_results: dict[int, SubmitResult] = {}  # By the submission's number.
    holder: str | None = None  # Who has the run lock.
    locked_as: str | None = None  # WITHDRAWN or ENDED, if the broker took the lock and gave a reason.
    cancel_noted: bool = False
    records: list[WrapperRecord] = []
    result: Result | None = None
    closed: bool = False
    manifests: list[Manifest] = []
    others: dict[str, "Folder"] = {}  # The folders that the manifests name, by uid.

    @property
    def left(self) -> int:
        return max((one.left for one in self.manifests), default=0)

    @property
    def cancelled(self) -> bool:
        """Whether the whole job was being cancelled."""
        return self.cancel_noted or (self.holder == BROKER and self.locked_as is None)

    @property
    def withdrawn(self) -> bool:
        """Whether nothing in the allocation has started or ever can, and its work is still to be done."""
        return self.locked_as == WITHDRAWN and not self.records

    @property
    def only_deferred(self) -> bool:
        return all(isinstance(one, Deferred) for one in self.submit_results.values())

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
        # An allocation that the scheduler has only put off is not locked when its job moves.
        taken = [one for one in folders if pooled or one.holder or one.closed or not one.only_deferred]
        last = taken[-1] if taken and not self.result else Folder()
        return Finding(
            submissions=max(folders[0].submit_results, default=0),
            certain=bool(
                self.result or pooled or any(folder.holder or folder.native_id for folder in folders)
            ),
            possible=not all(folder.only_deferred for folder in folders),
            finished=self.result is not None,
            left=self.left,
            stopped=last.closed or last.holder == BROKER,
            withdrawn=last.withdrawn,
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
    _end_attempts(job)
    job.paths = job.workdir_root = job.placed_queue = job.moving = job.stuck = None
    job.staged = False
    return [replace(one, phase=Phase.DONE, left=True, retry_at=None) for one in (*known, *unknown)]


def _end_attempts(run: Progress) -> None:
    run.attempts = tuple(
        replace(one, outcome=one.outcome or UNKNOWN_FAILURE) for one in run.attempts if one.start
    )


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


def complete_tasks(table: JobTable, job: JobRecord, tasks: dict[int, Task], indexes: Iterable[int]) -> None:
    """Give an array that starts afresh all its tasks. The journal has only those that have had an event."""
    first = State.HELD if job.state is State.HELD else State.QUEUED
    tasks = {index: Task(index=index, state=first, time=job.time) for index in indexes} | tasks
    for task in tasks.values():
        if not task.state.final:
            _end_attempts(task)
    table.tasks[job.pk] = tasks
    job.counts = dict(Counter(task.state.value for task in tasks.values()))
    table.touch_tasks(job, tasks.values())


def step_back(table: JobTable, job: JobRecord) -> None:
    """Announce that a job which starts afresh has left its site, if the event that said so was lost."""
    for run in (*table.tasks.get(job.pk, {}).values(), job):
        if run.state.final or run.state in UNSENT_STATES:
            continue
        if run.state in (*STARTED_STATES, State.COLLECTING) and not (run is job and job.counts):
            run.attempt, run.cause, run.outcome = run.attempt + 1, UNKNOWN_FAILURE, None
        table.move(job, run, State.WAITING, "it had left its cluster when the database was restored")
