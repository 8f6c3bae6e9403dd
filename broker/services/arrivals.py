"""New jobs and control requests, from the store into a ledger. Each job's requests apply in order."""

import time
from collections import deque
from collections.abc import Callable, Collection

import sqlalchemy as sa

from broker.database import controls, jobs, wakeups
from broker.database.controls import Recorded
from broker.database.wakeups import Wakeup
from broker.jobs import control
from broker.jobs.control import Next
from broker.jobs.model import JobRecord, Phase
from broker.messages.job import Job
from broker.messages.requests import Cancel, Update
from broker.messages.states import Code, Refusal
from broker.services.table import PAGE, PersistentJobTable

# Checks that a request could be submitted, and returns its array's indexes. Raises a Refusal.
Validator = Callable[[JobRecord, Job], Collection[int] | None]


class Arrivals:
    """Arrivals begin in the phase `start`. Requests that need the cluster gather in `for_cluster`."""

    def __init__(self, table: PersistentJobTable, start: Phase, validate: Validator) -> None:
        self._table, self._start, self._validate = table, start, validate
        self._lines: dict[int, tuple[JobRecord, deque[Recorded]]] = {}
        self._moved: set[int] = set()
        self._moves = Wakeup()
        self.for_cluster: dict[int, tuple[JobRecord, Recorded]] = {}  # by job, until `finish` or `retry`
        self._ready_at: dict[int, float] = {}  # when each of those came to be there, on the monotonic clock
        # Jobs with a cancel that the cluster has yet to hear of, each with the time after which to list it.
        self.cancels: dict[int, tuple[JobRecord, float]] = {}
        self.request_wakeup, self.cancel_wakeup = Wakeup(), Wakeup()
        table.on(self._note_move, *Phase)

    async def receive(self) -> None:
        table, name = self._table, self._table.lease.name
        with table.database.wakeups.listen(wakeups.site(name), wakeups.EVERY_SITE) as wakeup:
            while True:
                # With commits held off, the store cannot hand back a job or a request that is dealt with.
                async with table.settled():
                    known = {recorded.id for _, line in self._lines.values() for recorded in line}
                    known.update(table.journal.controls_done)  # finished while that commit was under way
                    found, recorded = await table.database.read(_news, name, known)
                    self._take(found, recorded)
                if len(found) < PAGE:
                    await wakeup.wait()

    async def follow_moves(self) -> None:
        """Go on with requests that waited for the outcome of a try."""
        while True:
            await self._moves.wait(None)
            while self._moved:
                self._advance(self._moved.pop())

    def for_cluster_since(self, listed: float) -> list[tuple[JobRecord, Recorded]]:
        """The requests that were already waiting when a listing was asked for."""
        return [entry for pk, entry in self.for_cluster.items() if self._ready_at[pk] <= listed]

    def finish(self, job: JobRecord, refusal: Refusal | None = None) -> None:
        """The cluster has answered the job's first request."""
        del self.for_cluster[job.pk], self._ready_at[job.pk]
        self._close_first(job, refusal)
        self._advance(job.pk)

    def retry(self) -> None:
        """Weigh the requests that the cluster did not answer again, since their jobs may have moved on."""
        unanswered, self.for_cluster, self._ready_at = self.for_cluster, {}, {}
        for pk in unanswered:
            self._advance(pk)

    def pass_on_cancel(self, job: JobRecord, listed: float | None = None) -> None:
        """`listed` is the time of a listing that is late enough for it, if there has been one."""
        _, earlier = self.cancels.get(job.pk, (job, 0.0))
        self.cancels[job.pk] = job, max(earlier, listed or time.monotonic())
        self.cancel_wakeup.notify()

    def _take(self, found: dict[int, JobRecord], recorded: list[Recorded]) -> None:
        table = self._table
        for job in sorted(found.values(), key=lambda job: job.accepted_at):
            if job.phase is Phase.NEW and job.site == table.lease.name and job.pk not in table.jobs:
                table.add(job)
                table.set_phase(job, self._start)
        # In the same step, so that a job whose cancel came first is never sent.
        for one in recorded:
            job = table.jobs.get(one.job) or found[one.job]
            if job.phase is not Phase.NEW:
                self._lines.setdefault(job.pk, (job, deque()))[1].append(one)
                self._advance(job.pk)

    def _note_move(self, job: JobRecord) -> None:
        if job.phase is Phase.NEW:
            self._lines.pop(job.pk, None)  # its next site reads them from the store
        elif job.pk in self._lines:
            self._moved.add(job.pk)
            self._moves.notify()

    def _advance(self, pk: int) -> None:
        while pk in self._lines and pk not in self.for_cluster:
            job, line = self._lines[pk]
            refusal = None
            try:
                step = self._apply(job, line[0])
            except Refusal as error:
                step, refusal = Next.DONE, error
            if step is Next.ACT:
                self.for_cluster[pk], self._ready_at[pk] = (job, line[0]), time.monotonic()
                self.request_wakeup.notify()
            if step is not Next.DONE:
                return
            self._close_first(job, refusal)

    def _apply(self, job: JobRecord, recorded: Recorded) -> Next:
        request, spec = recorded.request, recorded.spec
        recorded.repeat = job.passed_on == recorded.id
        unsent = job.phase is not Phase.LIVE and job.outcome is None
        if isinstance(request, Cancel) and request.indexes and unsent and spec:
            control.check_indexes(request.indexes, self._validate(job, job.current(spec)))
        step = control.apply(self._table, job, request, recorded.traceparent)
        if isinstance(request, Cancel) and job.outcome is None:
            self.pass_on_cancel(job)
        elif isinstance(request, Update) and step is Next.ACT and spec:
            try:
                changed = request.changes.applied(job.current(spec))
            except ValueError as error:
                raise Refusal(Code.INVALID, f"`changes`: {error}") from None
            if unsent:
                self._validate(job, changed)
                control.updated(self._table, job, request, recorded.traceparent)
                return Next.DONE
        return step

    def _close_first(self, job: JobRecord, refusal: Refusal | None) -> None:
        _, line = self._lines[job.pk]
        recorded = line.popleft()
        if not line:
            del self._lines[job.pk]
        if refusal:
            refusal = control.after_lost_answer(refusal) if recorded.repeat else refusal
            control.refuse(self._table, job, recorded.request, refusal, recorded.traceparent)
        self._table.journal.controls_done.append(recorded.id)
        self._table.changed.notify()


def _news(
    db: sa.Connection, site: str, known: Collection[int]
) -> tuple[dict[int, JobRecord], list[Recorded]]:
    """New jobs, then requests with their jobs: in that order, so that no job comes without its requests."""
    found = {job.pk: job for job in jobs.new_at(db, site, PAGE)}
    recorded = controls.pending(db, site, known)
    found |= {job.pk: job for job in jobs.by_pk(db, list({one.job for one in recorded} - found.keys()))}
    with_spec = [
        one
        for one in recorded
        if isinstance(one.request, Update) or (isinstance(one.request, Cancel) and one.request.indexes)
    ]
    specs = jobs.requests(db, [one.job for one in with_spec])
    for one in with_spec:
        one.spec = specs.get(one.job)
    return found, recorded
