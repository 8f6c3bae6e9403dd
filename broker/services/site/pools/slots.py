"""Keeping pooled arrays within `max_active_jobs`. Each task that a runner has takes one slot.

A pool has all of an array's tasks from the start, so there is no next piece for which the array would have to
ask again. It keeps its slots while it has tasks to fill them, unless another tenant lacks its share.
"""

import time

from broker.jobs import pieces
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.jobs.pools.state import Pools
from broker.services.site.admission import Admission

# Arrays that lack slots ask for more no more often than every so many seconds.
_ASK_INTERVAL = 0.5


class Slots:
    def __init__(self, admission: Admission, pools: Pools) -> None:
        self._admission, self._pools = admission, pools
        self._arrays: dict[int, JobRecord] = {}
        self._ask_at = 0.0

    def update(self, job: JobRecord) -> None:
        if job.counts and self._admission.limits(job) and self._arrays.get(job.pk) is not job:
            self._arrays[job.pk], self._ask_at = job, 0

    async def adjust(self) -> None:
        admission, pools, table = self._admission, self._pools, self._pools.table
        if asking := time.monotonic() >= self._ask_at:
            self._ask_at = time.monotonic() + _ASK_INTERVAL
        demands = {pk: pools.demand(job) for pk, job in self._arrays.items()}
        short = {job.tenant for pk, job in self._arrays.items() if demands[pk] > job.slots}
        for job in list(self._arrays.values()):
            if not (table.has(job, Phase.LIVE) and job.pooled):
                if self._arrays.get(job.pk) is job:
                    del self._arrays[job.pk]
                    pools.allow(job, 1)
                continue
            wanted = min(demands[job.pk], admission.fair_share(job, short))
            if wanted > job.slots and asking:
                await admission.widen(job, wanted)
            elif (needed := max(1, wanted, pools.assigned(job))) < job.slots:
                pieces.set_slots(table, job, needed)
                admission.wake()
            pools.allow(job, wanted)
