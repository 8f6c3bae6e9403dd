"""Reporting a job that its scheduler can never start. It is left there, since an update may free it."""

import asyncio
from collections.abc import Generator

import msgspec

from broker import steps
from broker.executors import registry
from broker.jobs import faults, placing
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.messages.states import Refusal, State
from broker.placement.capacity import ClusterCapacity
from broker.placement.cluster_view import TRUSTED_SECONDS, where_expected
from broker.placement.feasibility import FeasibilityChecker
from broker.placement.inventory import Inventory
from broker.services.planner.requests import with_specs
from broker.services.site.context import Context
from broker.services.site.inventory_refresh import InventoryRefresher

_JOBS_PER_SECOND = 1000


class Stuck:
    def __init__(self, context: Context, refresher: InventoryRefresher) -> None:
        self._context, self._table, self._refresher = context, context.table, refresher
        self._pause = max(1, context.settings.poll_interval / 6)
        self._checked: dict[int, object] = {}  # Everything that each job's last check depended on.
        self._inventory: Inventory | None = None
        self._checker: FeasibilityChecker | None = None
        self._shape = 0

    async def run(self) -> None:
        live, seen, settled = self._table.in_phase[Phase.LIVE], None, False
        while True:
            await asyncio.sleep(max(self._pause, len(live) / 5000))
            if live:
                self._take_listing()
            before, seen = seen, (self._table.version, self._shape)
            if settled and seen == before:
                continue  # Neither a job nor the cluster has changed since a search that left nothing to do.
            due, turns = await steps.run(self._due(list(live.values()))), steps.Turns()
            # If no job has changed for a whole pause, none was passed over for being too new.
            settled = seen == before and not due
            async for page in with_specs(self._table, due, Phase.LIVE):
                for job, spec in page:
                    if self._may_be_stuck(job) and self._table.has(job, Phase.LIVE) and not job.cancelling:
                        self._check(job, spec)
                    await turns.pause()
                await asyncio.sleep(len(page) / _JOBS_PER_SECOND)

    def _may_be_stuck(self, job: JobRecord) -> bool:
        """Slurm itself holds a job whose constraints no node meets. A report stays true while it is held."""
        if job.state is State.HELD:
            return bool(job.stuck or _schedulers_word(job, self._context.settings.scheduler))
        return job.state is State.QUEUED

    def _due(self, live: list[JobRecord]) -> Generator[None, None, list[JobRecord]]:
        """Return the jobs that need a check, and forget the checks of all that have left."""
        # Most jobs have started by the time they have been queued this long, and are never checked.
        before = self._table.clock() - self._pause
        earlier, self._checked, due = self._checked, {}, []
        for job in live:
            yield
            if job.time < before and self._may_be_stuck(job) and not job.pooled:
                if (basis := earlier.pop(job.pk, None)) == self._basis(job):
                    self._checked[job.pk] = basis
                else:
                    due.append(job)
        return due

    def _take_listing(self) -> None:
        if (inventory := self._refresher.inventory) and inventory is not self._inventory:
            self._inventory, self._checker, self._shape = (
                inventory,
                FeasibilityChecker(ClusterCapacity(inventory)),
                _shape(inventory),
            )

    def _basis(self, job: JobRecord) -> object:
        return (
            self._shape,
            len(job.changes),
            _schedulers_word(job, self._context.settings.scheduler),
            job.record and job.record.queue,
        )

    def _check(self, job: JobRecord, spec: Job) -> None:
        theirs, ours = _schedulers_word(job, self._context.settings.scheduler), []
        with faults.passed_over(self._table, job):
            ours = self._mismatch(job, job.current(spec))
        # Unless the scheduler agrees, limits that were read long before the job was queued prove nothing.
        if ours and not theirs and self._refresher.summary.settings_time < job.time - TRUSTED_SECONDS:
            self._refresher.want(thorough=True)
            return
        self._checked[job.pk] = self._basis(job)
        reasons = [*ours, *([f"the scheduler says: {theirs}"] if theirs else [])]
        stuck = (
            f"the job cannot start as the cluster is set up: {'; '.join(reasons)}"[:4000] if reasons else None
        )
        if placing.set_stuck(self._table, job, stuck):
            self._context.log.warning("job cannot start", job=job.job_id, tenant=job.tenant, detail=stuck)

    def _mismatch(self, job: JobRecord, request: Job) -> list[str]:
        if self._checker is None:
            return []
        try:
            fit = self._checker.fit(self._refresher.cluster.requirements(request, self._inventory))
        except Refusal:  # The settings have changed since the scheduler took it.
            return []
        return [fit.summary] if fit.when == "never" and where_expected(fit, job.record) else []


def _schedulers_word(job: JobRecord, scheduler: str) -> str | None:
    """The scheduler's reason why the job is pending, if that reason means that it will never start."""
    reason = job.record and job.record.pending_reason
    hopeless = registry.scheduler(scheduler).hopeless_reasons
    return reason if reason and hopeless and hopeless.match(reason) else None


def _shape(inventory: Inventory) -> int:
    """A hash of only what can make a job impossible, so that a long queue is not checked at every listing."""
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
