"""The limits on active jobs, per site and per tenant. A job over a limit waits; it never fails.

Each task that an array has in the scheduler counts as a job. An array is admitted like any job, with one
slot, and asks for more slots whenever it has a piece to send. In a pool, `pools/slots.py` asks for it.
"""

import asyncio
import math
import sys
from itertools import islice

from broker.database import jobs, wakeups
from broker.database.wakeups import BACKSTOP, Wakeup
from broker.jobs import pieces, submissions
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.round_robin import RoundRobinQueue
from broker.services.site.context import Context

_AT_ONCE = 500
# The slots of tasks that have ended are given back this often.
_RECOUNT_INTERVAL = 0.5


class Admission:
    """Admits each job once there is room for it, with tenants taking turns."""

    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        self._tenant_limits = {
            name: tenant.max_active_jobs
            for name, tenant in context.config.tenants.items()
            if tenant.max_active_jobs
        }
        self._waiting = RoundRobinQueue[JobRecord]()
        self._arrays: dict[int, JobRecord] = {}  # The arrays that a limit applies to.
        self._at_own_limit: dict[str, str] = {}  # The tenants that their own limit keeps waiting.
        self._wakeup, self._new_array = Wakeup(), Wakeup()

    def limits(self, job: JobRecord) -> bool:
        """Whether any limit on active jobs applies to the job."""
        return bool(self._context.settings.max_active_jobs) or job.tenant in self._tenant_limits

    def update(self, job: JobRecord) -> None:
        if (job.counts or job.slots > 1) and self.limits(job) and self._arrays.get(job.pk) is not job:
            self._arrays[job.pk] = job
            self._new_array.notify()

    async def widen(self, job: JobRecord, unsent: int) -> None:
        """Get slots for as many of an array's unsent tasks as there is room for."""
        table = self._table
        wanted = int(min(pieces.in_scheduler(table, job) + unsent, job.slots + self._room()))
        if wanted <= job.slots:
            return
        if limit := self._tenant_limits.get(job.tenant):
            async with table.settled():
                wanted = await table.database.write(jobs.widen, job.tenant, limit, job.pk, job.slots, wanted)
                pieces.set_slots(table, job, int(min(wanted, job.slots + self._room())))
                table.touch(job)  # The database may have given more than the site still has.
        else:
            pieces.set_slots(table, job, wanted)
        self.update(job)

    def fair_share(self, job: JobRecord, short: set[str]) -> int:
        """The most slots that an array may keep. `short` are the tenants whose pooled arrays want more."""
        limit = self._context.settings.max_active_jobs
        tenants = {job.tenant, *short, *(self._waiting.lines.keys() - self._at_own_limit.keys())}
        return max(1, limit // len(tenants)) if limit else sys.maxsize

    def _room(self) -> float:
        extra = sum(job.slots - 1 for job in self._arrays.values() if job.admitted)
        return max(0, (self._context.settings.max_active_jobs or math.inf) - self._table.active - extra)

    async def recount(self) -> None:
        """Give back the slots of tasks that have ended, and any that a piece did not need."""
        table = self._table
        while True:
            if not self._arrays:
                await self._new_array.wait(None)
            await asyncio.sleep(_RECOUNT_INTERVAL)
            for job in list(self._arrays.values()):
                if not (table.holds(job) and job.admitted):
                    del self._arrays[job.pk]
                elif not job.pooled and job.slots != (sent := max(1, pieces.in_scheduler(table, job))):
                    pieces.set_slots(table, job, sent)
                    self._wakeup.notify()

    def add(self, job: JobRecord) -> None:
        if self._context.gate.keeps(job):
            return
        if self.limits(job) and not job.admitted:
            self._waiting.push(job)
            self._wakeup.notify()
        else:
            submissions.admit(self._table, job)

    def wake(self) -> None:
        self._wakeup.notify()

    async def run(self) -> None:
        # A tenant's limit holds over all sites, so a job that ends on any of them may make room.
        with self._table.database.wakeups.listen(wakeups.ENDINGS) as self._wakeup:
            while True:
                self._context.health.hold_back(await self._round())
                await self._wakeup.wait(BACKSTOP if self._waiting else None)

    async def _round(self) -> dict[str, str]:
        """Admit all that there is room for, and return why each tenant's other jobs wait."""
        limit = self._context.settings.max_active_jobs
        full: dict[str, str] = {}
        self._at_own_limit = full
        while tenants := [name for name in self._waiting.lines if name not in full]:
            room = self._room()
            if room <= 0:
                return dict.fromkeys(tenants, f"the site has its limit of {limit} active jobs") | full
            tenant = tenants[0]
            if not await self._admit_from(tenant, int(min(_AT_ONCE, max(1, room / len(tenants))))):
                full[tenant] = f"the tenant has its limit of {self._tenant_limits[tenant]} active jobs"
        return full

    async def _admit_from(self, tenant: str, most: int) -> bool:
        """Returns False if the tenant's own limit stood in the way."""
        table = self._table
        first = list(islice(self._waiting.lines[tenant], most))
        wanted = [job.pk for job in first if self._is_due(job)]
        if wanted and tenant in self._tenant_limits:
            # A commit that came before the records are updated would undo the admission in the database.
            async with table.settled():
                chosen = await table.database.write(jobs.admit, tenant, self._tenant_limits[tenant], wanted)
                return self._take(tenant, first, set(chosen))
        return self._take(tenant, first, set(wanted))

    def _is_due(self, job: JobRecord) -> bool:
        return self._table.has(job, Phase.READY) and not self._context.gate.keeps(job)

    def _take(self, tenant: str, first: list[JobRecord], chosen: set[int]) -> bool:
        for job in first:
            if self._is_due(job):
                if job.pk not in chosen:
                    return False
                submissions.admit(self._table, job)
            self._waiting.pop(tenant)
        return True
