"""Reserving a tenant's budget for each job before it is let through, and keeping the reservations true."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct

from broker.config import Config, Site
from broker.database import budgets as budget_rows
from broker.database import jobs as job_rows
from broker.database.budgets import Reservation
from broker.database.wakeups import Wakeup
from broker.jobs import budgets, restrictions
from broker.jobs.budgets import Charge, Decision, Size
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.services.planner.requests import pages
from broker.services.table import PersistentJobTable

# Every reservation is worked out again this often, and the jobs that wait are tried again.
_REVIEW_INTERVAL = 2
_SENT = (Phase.SENDING, Phase.UNCONFIRMED, Phase.LIVE)

# Works out what a request asks for. It returns None while the cluster has yet to be listed.
Sizer = Callable[[Job], Size | None]


class _Entry(Struct):
    """What this lease holder knows of one job's part in its tenant's budget."""

    job: JobRecord
    size: Size | None = None
    sized_with: int = -1  # How many updates the job had when its size was worked out.
    approved: tuple[int, int] | None = None  # The `_version` of the job that was let through.
    stored: Charge | None = None  # The reservation that the database has.
    asking: bool = False  # The job waits to be let through.
    refusal: str | None = None  # Why it was last told to wait.


def _version(job: JobRecord) -> tuple[int, int]:
    """A retry or an update may take more of the budget, so the job then has to ask again."""
    return len(job.attempts), len(job.changes)


def _is_approved(entry: _Entry) -> bool:
    """An array is let through as a whole, so its later pieces and its tasks' retries do not ask again."""
    return bool(entry.job.counts) or entry.approved == _version(entry.job)


class Budgets:
    def __init__(self, config: Config, site: Site, table: PersistentJobTable) -> None:
        self._table = table
        self._budgets = {
            name: tenant.budget
            for name, tenant in config.tenants.items()
            if tenant.budget and site.name in (one.name for one in config.sites(name))
        }
        self._entries: dict[int, _Entry] = {}
        self._new: dict[int, _Entry] = {}  # These have begun to ask since the last round.
        self._unsettled = set(self._budgets)  # The tenants of the jobs that have left the table.
        self._wakeup = Wakeup()

    def covers(self, job: JobRecord) -> bool:
        return job.tenant in self._budgets

    def update(self, job: JobRecord) -> None:
        if self.covers(job) and self._table.holds(job):
            self._entry(job)

    def keeps(self, job: JobRecord) -> bool:
        """Whether the job has yet to be approved. If so, it is handed off again once it is."""
        entry = self._entry(job)
        if _is_approved(entry):
            return False
        if not entry.asking:
            entry.asking, self._new[job.pk] = True, entry
            self._wakeup.notify()
        return True

    def give_back(self, job: JobRecord) -> None:
        """The job waits for an operator, so the tenant's other jobs may have its share."""
        if entry := self._entries.get(job.pk):
            entry.approved, entry.asking = None, False

    def _entry(self, job: JobRecord) -> _Entry:
        entry = self._entries.get(job.pk)
        if entry is None or entry.job is not job:
            entry = self._entries[job.pk] = _Entry(
                job, approved=_version(job) if job.phase in _SENT else None
            )
        return entry

    async def run(self, sizer: Sizer) -> None:
        review_at = 0.0
        while self._budgets:
            began = time.monotonic()
            entries, self._new = list(self._new.values()), {}
            if review := began >= review_at:
                for job in self._table.jobs.values() if not review_at else ():
                    self.update(job)  # Jobs that are in the scheduler count before any other is approved.
                entries = list(self._entries.values())
            if not await self._size(entries, sizer):
                review_at = min(review_at, began)
                await self._wakeup.wait(_REVIEW_INTERVAL / 4)
                continue
            await self._round(entries)
            if review:
                # However many jobs there are, going through them takes a bounded share of the time.
                review_at = began + max(_REVIEW_INTERVAL, 10 * (time.monotonic() - began))
            await self._wakeup.wait(max(0, review_at - time.monotonic()))

    async def _size(self, entries: Iterable[_Entry], sizer: Sizer) -> bool:
        """Work out the jobs' sizes. Returns False if that has to wait for the cluster's first listing."""
        due = {one.job.pk: one for one in entries if one.sized_with != len(one.job.changes)}
        for page in pages(entry.job for entry in due.values()):
            requests = await self._table.database.read(job_rows.requests, [job.pk for job in page])
            for job in page:
                size: Size | None = Size(1, 0)  # This stands if the request is gone, or sizing it fails.
                try:
                    if job.pk in requests and (size := sizer(job.current(requests[job.pk]))) is None:
                        return False
                except Exception as error:
                    self._table.report_fault(job, "planning", error)
                due[job.pk].size, due[job.pk].sized_with = size, len(job.changes)
        return True

    async def _round(self, entries: list[_Entry]) -> None:
        table, now = self._table, self._table.clock()
        changed: defaultdict[str, dict[int, Reservation]] = defaultdict(dict)
        wanted: defaultdict[str, dict[int, tuple[Charge, Reservation]]] = defaultdict(dict)
        asked: dict[int, tuple[_Entry, tuple[int, int]]] = {}

        def work_out() -> Iterator[None]:
            for entry in entries:
                job, size = entry.job, entry.size
                if not table.holds(job) or job.phase is Phase.NEW:
                    self._forget(entry)
                elif size and entry.sized_with == len(job.changes):
                    held = budgets.charge(job, table.runs(job), size, now, waits=not _is_approved(entry))
                    if held != entry.stored:
                        entry.stored, changed[job.tenant][job.pk] = held, Reservation(held, size)
                    if entry.asking and not job.outcome:
                        whole = budgets.charge(job, table.runs(job), size, now)
                        more = Charge(whole.core - held.core, whole.gpu - held.gpu)
                        wanted[job.tenant][job.pk] = more, Reservation(whole, size)
                        asked[job.pk] = entry, _version(job)
                yield

        await table.in_steps(work_out())
        tenants, self._unsettled = sorted({*changed, *wanted, *self._unsettled}), set()
        for tenant in tenants:
            arguments = table.lease, tenant, self._budgets[tenant], now, changed[tenant], wanted[tenant]
            decision = await table.database.write(budget_rows.reserve, *arguments)
            for pk in decision.approved:
                asked[pk][0].stored = wanted[tenant][pk][1].charge
            await table.in_steps(self._apply(decision, asked))

    def _forget(self, entry: _Entry) -> None:
        if self._entries.get(entry.job.pk) is entry:
            del self._entries[entry.job.pk]
        self._unsettled.add(entry.job.tenant)

    def _apply(
        self, decision: Decision, asked: Mapping[int, tuple[_Entry, tuple[int, int]]]
    ) -> Iterator[None]:
        table = self._table
        for pk in decision.approved:
            entry, version = asked[pk]
            if entry.asking:  # Otherwise a drain or a pause has come meanwhile.
                entry.approved, entry.asking = version, False
                if table.has(entry.job, Phase.READY):
                    restrictions.let_go(table, entry.job, entry.refusal or "")
            yield
        for pk, why in decision.refused.items():
            entry = asked[pk][0]
            if entry.asking and table.has(entry.job, Phase.READY) and restrictions.can_be_kept(entry.job):
                entry.refusal = why
                restrictions.keep(table, entry.job, why)
            yield
