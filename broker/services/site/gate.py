"""Keeping jobs from being submitted while their cluster is drained, or their tenant paused or over budget.

Admission asks here, and so does whatever is about to send a job, because a retry or an array's next piece
is not admitted again. A job that was kept is handed off again once it may go.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import TypeVar

import sqlalchemy as sa

from broker.config import Config, Site
from broker.database import restrictions as restriction_rows
from broker.database import wakeups
from broker.database.wakeups import Wakeup
from broker.jobs import restrictions
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.jobs.restrictions import Restrictions
from broker.messages.operations import Restriction
from broker.services.site.budgets import Budgets
from broker.services.table import PersistentJobTable

T = TypeVar("T")


class Gate:
    def __init__(self, config: Config, site: Site, table: PersistentJobTable) -> None:
        self._cluster, self._table = site.cluster, table
        self.budgets = Budgets(config, site, table)
        self._restricted = Restrictions()
        self._kept: dict[int, tuple[JobRecord, str]] = {}
        self._reads, self._newest_read = count(), -1
        self._wakeup = Wakeup()
        self.changed = Wakeup()  # The mover waits for this.

    @property
    def drain(self) -> Restriction | None:
        return self._restricted.drains.get(self._cluster)

    def paused(self, tenant: str) -> bool:
        return tenant in self._restricted.pauses

    def keeps(self, job: JobRecord) -> bool:
        """Whether a job that is due to be admitted or sent has to wait. If so, it now waits here."""
        why = self._restricted.obstacle(job.tenant, self._cluster)
        if not (why or self.budgets.covers(job)) or not restrictions.can_be_kept(job):
            return False
        if why is None:
            # A job in a pool has already been approved, so its tenant's budget does not keep it back again.
            return not job.pooled and self.budgets.keeps(job)
        self._kept[job.pk] = job, why
        self.budgets.give_back(job)
        restrictions.keep(self._table, job, why)
        return True

    async def read_with(self, other: Callable[[sa.Connection], T]) -> T:
        """Read the restrictions along with something else, so that a drain holds even before its wake-up."""
        number = next(self._reads)
        result, found = await self._table.database.read(lambda db: (other(db), restriction_rows.read(db)))
        if number > self._newest_read:
            self._newest_read = number
            if found != self._restricted:
                self._restricted = found
                self._wakeup.notify()
        return result

    async def refresh(self) -> None:
        await self.read_with(lambda _: None)

    async def run(self) -> None:
        applied = Restrictions()
        with self._table.database.wakeups.listen(wakeups.RESTRICTIONS) as self._wakeup:
            while True:
                await self.refresh()
                if applied is not self._restricted:
                    applied = self._restricted
                    self.changed.notify()
                    await self._table.in_steps(self._apply())
                self._kept = {pk: one for pk, one in self._kept.items() if self._is_here(one[0])}
                # A lost notification matters only to jobs, so a site without any leaves the database alone.
                while not (await self._wakeup.wait() or self._table.jobs):
                    pass

    def _is_here(self, job: JobRecord) -> bool:
        return self._table.holds(job) and job.outcome is None and job.phase is not Phase.NEW

    def _apply(self) -> Iterator[None]:
        """Let go of what may go, and tell the jobs that now have to wait, wherever in line they are."""
        table = self._table
        for pk in list(self._kept):
            job, why = self._kept[pk]
            if why != self._restricted.obstacle(job.tenant, self._cluster):
                del self._kept[pk]
                if self._is_here(job):
                    restrictions.let_go(table, job, why)
            yield
        for job in list(table.in_phase[Phase.READY].values()):
            restricted = self._restricted.obstacle(job.tenant, self._cluster)
            if restricted and table.has(job, Phase.READY) and not job.awaits_retry:
                self.keeps(job)
            yield
