"""Reporting a queued job that can never start. It stays queued: an update or an administrator may free it."""

import asyncio

import msgspec

from broker.database.wakeups import Wakeup
from broker.executors import registry
from broker.jobs import views
from broker.jobs.model import JobRecord, Phase
from broker.messages.events import JobStuck
from broker.messages.job import Job
from broker.messages.states import Refusal, State
from broker.placement.capacity import ClusterCapacity
from broker.placement.cluster_view import where_expected
from broker.placement.feasibility import FeasibilityChecker
from broker.placement.inventory import Inventory
from broker.services.planner.requests import with_specs
from broker.services.site.context import Context
from broker.services.site.inventory_refresh import InventoryRefresher

# The settings behind a report were read at most this long before the job was queued.
_TRUSTED_SECONDS = 60
_JOBS_PER_SECOND = 1000


class Stuck:
    def __init__(self, context: Context, lister: InventoryRefresher) -> None:
        self._context, self._table, self._lister = context, context.table, lister
        self._pause = max(1, context.settings.poll_interval / 6)
        self._checked: dict[int, object] = {}  # all that each job's last verdict rested on
        self._inventory: Inventory | None = None
        self._judge: FeasibilityChecker | None = None
        self._shape = 0
        self._wakeup = Wakeup()
        self._table.on(lambda _: self._wakeup.notify(), Phase.LIVE)

    async def run(self) -> None:
        live = self._table.in_phase[Phase.LIVE]
        while True:
            if not live:
                self._checked.clear()
                await self._wakeup.wait(None)
            await asyncio.sleep(max(self._pause, len(live) / 5000))
            self._take_listing()
            # Most jobs have started by the time they have been queued this long, and are never weighed.
            before = self._table.clock() - self._pause
            queued = {pk: job for pk, job in live.items() if job.state is State.QUEUED and job.time < before}
            self._checked = {pk: grounds for pk, grounds in self._checked.items() if pk in queued}
            due = [job for pk, job in queued.items() if self._checked.get(pk) != self._grounds(job)]
            async for page in with_specs(self._table, due, Phase.LIVE):
                for job, spec in page:
                    if job.state is State.QUEUED and not job.cancelling:
                        self._check(job, job.current(spec))
                await asyncio.sleep(len(page) / _JOBS_PER_SECOND)

    def _take_listing(self) -> None:
        if (inventory := self._lister.inventory) and inventory is not self._inventory:
            self._inventory, self._judge, self._shape = (
                inventory,
                FeasibilityChecker(ClusterCapacity(inventory)),
                _shape(inventory),
            )

    def _grounds(self, job: JobRecord) -> object:
        return (
            self._shape,
            len(job.changes),
            _schedulers_word(job, self._context.settings.scheduler),
            job.record and job.record.queue,
        )

    def _check(self, job: JobRecord, request: Job) -> None:
        theirs, ours = _schedulers_word(job, self._context.settings.scheduler), self._mismatch(job, request)
        if ours and not theirs and self._lister.summary.settings_time < job.time - _TRUSTED_SECONDS:
            self._lister.want(thorough=True)
            return
        self._checked[job.pk] = self._grounds(job)
        reasons = [*ours, *([f"the scheduler says: {theirs}"] if theirs else [])]
        stuck = (
            f"the job cannot start as the cluster is set up: {'; '.join(reasons)}"[:4000] if reasons else None
        )
        if stuck and not job.stuck:
            self._table.announce(JobStuck(message=stuck, **views.about(job, self._table.clock())), job)
            self._context.log.warning("job cannot start", job=job.job_id, tenant=job.tenant, detail=stuck)
        if stuck != job.stuck:
            job.stuck = stuck
            self._table.touch(job)

    def _mismatch(self, job: JobRecord, request: Job) -> list[str]:
        if self._judge is None:
            return []
        try:
            fit = self._judge.fit(self._lister.survey.requirements(request, self._inventory))
        except Refusal:  # the settings have changed since the scheduler took it
            return []
        return [fit.summary] if fit.when == "never" and where_expected(fit, job.record) else []


def _schedulers_word(job: JobRecord, scheduler: str) -> str | None:
    reason = job.record and job.record.pending_reason
    hopeless = registry.scheduler(scheduler).hopeless_reasons
    return reason if reason and hopeless and hopeless.match(reason) else None


def _shape(inventory: Inventory) -> int:
    """Changes only with what can make a verdict `never`, so a long queue is not weighed again and again."""
    nodes = [
        (
            it.name,
            it.cpus,
            it.memory_bytes,
            it.gpus,
            it.features,
            it.queues,
            [c.total for c in it.resources.values()],
        )
        for it in inventory.nodes
    ]
    queues = [msgspec.structs.replace(it, pending=0, pending_cpus=0, running=0) for it in inventory.queues]
    shared = [(name, it.total) for name, it in inventory.shared.items()]
    return hash(msgspec.msgpack.encode((nodes, queues, shared, inventory.settings)))
