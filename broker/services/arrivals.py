"""Bringing new jobs and control requests from the database into a table. A job's requests apply in order."""

import time
from collections import deque
from collections.abc import Callable, Collection
from functools import partial

import sqlalchemy as sa

from broker.database import controls, jobs, wakeups
from broker.database.controls import Recorded
from broker.jobs import cancels, control, moves
from broker.jobs.control import Next
from broker.jobs.model import JobRecord, Move, Task
from broker.jobs.phases import Phase
from broker.linger import Linger
from broker.messages.job import Job
from broker.messages.requests import Cancel, Update
from broker.messages.states import Code, Refusal
from broker.page_size import PageSize
from broker.services.table import PAGE, PersistentJobTable

# Once so many of a tenant's jobs wait to be admitted, its later ones stay in the database. They would be
# admitted in order anyway. A job for which a control request comes is read at once.
MAX_UNADMITTED = 5000
# Once a site has so many jobs that wait to be sent, as behind the scheduler's cap or while the site is down,
# the limit above applies to those too. This one is high because a later job might be for a queue with room.
MAX_READY = 50_000
_REFILL_INTERVAL = 0.5
_PAGE_BYTES = 256 * 1024

# Checks that a request could be submitted, and returns its array's indexes. Raises a Refusal.
Validator = Callable[[JobRecord, Job], Collection[int] | None]


class Arrivals:
    """Adds new jobs to the table in the phase `start`, and applies control requests.

    A request that needs the cluster waits in `for_cluster`, where the site's controller finds it.
    """

    def __init__(self, table: PersistentJobTable, start: Phase, validate: Validator) -> None:
        self._table, self._start, self._validate = table, start, validate
        self._requests: dict[int, tuple[JobRecord, deque[Recorded]]] = {}
        # A job's first request stays in here from when it needs the cluster until `finish` or `retry`.
        self.for_cluster: dict[int, tuple[JobRecord, Recorded]] = {}
        self.for_pool: dict[int, tuple[JobRecord, Recorded]] = {}  # The same for jobs that a pool has.
        # When each request was put into `for_cluster`, on the monotonic clock.
        self._ready_at: dict[int, float] = {}

    async def receive(self) -> None:
        table, name, linger = self._table, self._table.lease.name, Linger()
        page, more = PageSize(PAGE, _PAGE_BYTES), False
        with table.database.wakeups.listen(wakeups.site(name), wakeups.EVERY_SITE) as wakeup:
            while True:
                # No commit runs meanwhile, so the database cannot return what has been dealt with.
                async with table.settled():
                    for job, _ in list(self._requests.values()):
                        self._forget_if_left(job)
                    known = {one.id for _, queue in self._requests.values() for one in queue}
                    known.update(table.changes.controls_done)  # These were finished during the last commit.
                    full = self._full_tenants()
                    # Behind a backlog, another tenant's job would otherwise wait for all of it.
                    new_jobs = partial(jobs.new_at, site=name, limit=page.rows, but=full, shared=more)
                    found, more, recorded = await table.database.read(_read_new, name, known, new_jobs)
                    page.learn(len(found), sum(job.label_chars for job in found.values()))
                    # An array that has moved brings its tasks with it.
                    moved = [job.pk for job in found.values() if job.counts and job.phase is Phase.NEW]
                    tasks = {pk: await table.database.read(jobs.tasks_of, pk) for pk in moved}
                    self._take(found, tasks, recorded)
                if not more and len(recorded) < PAGE:
                    await linger.after(len(found) + len(recorded))
                    await wakeup.wait(_REFILL_INTERVAL if full else wakeups.BACKSTOP)

    def _full_tenants(self) -> list[str]:
        table = self._table
        waiting = table.ready if len(table.in_phase[Phase.READY]) >= MAX_READY else table.unadmitted
        return [tenant for tenant, pks in waiting.items() if len(pks) >= MAX_UNADMITTED]

    def resume(self, job: JobRecord) -> None:
        """Go on with the job's requests, which may have waited for the result of a submission."""
        self._advance(job.pk)

    def for_cluster_since(self, listed: float) -> list[tuple[JobRecord, Recorded]]:
        """The requests that were already waiting when a listing was asked for."""
        return [entry for pk, entry in self.for_cluster.items() if self._ready_at[pk] <= listed]

    def finish(self, job: JobRecord, refusal: Refusal | None = None) -> None:
        """The cluster has answered the job's first request.

        If the job has left the site meanwhile, the request stays stored, and its next site applies it.
        """
        if not self.for_pool.pop(job.pk, None):
            del self.for_cluster[job.pk], self._ready_at[job.pk]
        if job.phase is not Phase.NEW:
            self._close_first(job, refusal)
        self._advance(job.pk)

    def retry(self) -> None:
        """Apply the unanswered requests from the start, since their jobs may have moved on."""
        unanswered, self.for_cluster, self._ready_at = self.for_cluster, {}, {}
        for pk in unanswered:
            self._advance(pk)

    def leave_pool(self, job: JobRecord) -> None:
        """Apply the job's first request from the start, since no pool has the job any more."""
        del self.for_pool[job.pk]
        self._advance(job.pk)

    def _take(
        self, found: dict[int, JobRecord], tasks: dict[int, dict[int, Task]], recorded: list[Recorded]
    ) -> None:
        table = self._table
        for job in sorted(found.values(), key=lambda job: job.accepted_at):
            if job.phase is Phase.NEW and job.site == table.lease.name and job.pk not in table.jobs:
                table.add(job, tasks.get(job.pk))
                table.set_phase(job, self._start)
        # Requests are applied in the same step, so that a job whose cancel came first is never sent.
        for one in recorded:
            job = table.jobs.get(one.job) or found[one.job]
            # An unfinished job that is not here was taken up by a later holder of the lease.
            if job.phase is not Phase.NEW and (job.pk in table.jobs or job.state.final):
                self._requests.setdefault(job.pk, (job, deque()))[1].append(one)
                self._advance(job.pk)

    def _forget_if_left(self, job: JobRecord) -> bool:
        """The next site of a job that has left reads its requests from the database."""
        if job.phase is Phase.NEW:
            del self._requests[job.pk]
        return job.phase is Phase.NEW

    def _advance(self, pk: int) -> None:
        while pk in self._requests and pk not in self.for_cluster and pk not in self.for_pool:
            job, queue = self._requests[pk]
            if self._forget_if_left(job):
                return
            refusal = None
            try:
                step = self._apply(job, queue[0])
            except Refusal as error:
                step, refusal = Next.DONE, error
            if step is Next.ACT and job.pooled:
                self.for_pool[pk] = job, queue[0]
                self._table.changed.notify()
            elif step is Next.ACT:
                self.for_cluster[pk], self._ready_at[pk] = (job, queue[0]), time.monotonic()
                self._table.changed.notify()
            if step is not Next.DONE:
                return
            self._close_first(job, refusal)

    def _apply(self, job: JobRecord, recorded: Recorded) -> Next:
        request, spec = recorded.request, recorded.spec
        recorded.repeat = job.passed_on == recorded.id
        unsent = job.phase is not Phase.LIVE and job.outcome is None and not job.counts
        if isinstance(request, Cancel) and request.indexes and unsent and spec:
            cancels.check_indexes(request.indexes, self._validate(job, job.current(spec)))
        step = control.apply(self._table, job, request, recorded.traceparent)
        if isinstance(request, Update) and step is Next.ACT and spec:
            try:
                changed = request.changes.applied(job.current(spec))
            except ValueError as error:
                raise Refusal(Code.INVALID, f"`changes`: {error}") from None
            if moves.is_move(job, request.changes):
                return self._move(job, recorded, request)
            if request.changes.named() == ["cluster"] or (
                job.phase is not Phase.LIVE and job.outcome is None
            ):
                self._validate(job, changed)
                control.updated(self._table, job, request, recorded.traceparent)
                return Next.DONE
        return step

    def _move(self, job: JobRecord, recorded: Recorded, request: Update) -> Next:
        """The API has checked that the new cluster can take the job."""
        move = Move(request.changes, None, recorded.id, request.request_id, recorded.traceparent)
        moves.begin(self._table, job, move)
        moves.settle(self._table, job)
        return Next.WAIT if job.moving else Next.DONE

    def _close_first(self, job: JobRecord, refusal: Refusal | None) -> None:
        _, queue = self._requests[job.pk]
        recorded = queue.popleft()
        if not queue:
            del self._requests[job.pk]
        if refusal:
            refusal = control.after_lost_answer(refusal) if recorded.repeat else refusal
            control.refuse(self._table, job, recorded.request, refusal, recorded.traceparent)
        self._table.changes.controls_done.append(recorded.id)
        self._table.changed.notify()


def _read_new(
    db: sa.Connection,
    site: str,
    known: Collection[int],
    new_jobs: Callable[[sa.Connection], tuple[list[JobRecord], bool]],
) -> tuple[dict[int, JobRecord], bool, list[Recorded]]:
    """New jobs are read before requests, so that no job comes without the requests that preceded it."""
    page, more = new_jobs(db)
    found = {job.pk: job for job in page}
    recorded = controls.pending(db, site, known, PAGE)
    found |= {job.pk: job for job in jobs.by_pk(db, list({one.job for one in recorded} - found.keys()))}
    if len(recorded) >= PAGE:
        new = [job.pk for job in found.values() if job.phase is Phase.NEW]
        recorded += [one for one in controls.later(db, new, recorded[-1].id) if one.id not in known]
    with_spec = [
        one
        for one in recorded
        if isinstance(one.request, Update) or (isinstance(one.request, Cancel) and one.request.indexes)
    ]
    specs = jobs.requests(db, [one.job for one in with_spec])
    for one in with_spec:
        one.spec = specs.get(one.job)
    return found, more, recorded
