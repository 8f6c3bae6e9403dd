"""Finding out how much more memory or time this site would give the retries of one poll's failures."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from broker.database import inventories
from broker.database import jobs as job_rows
from broker.executors.requirements_cache import ClusterInventory
from broker.jobs import raising, retries
from broker.jobs.model import JobRecord, Outcome, Progress
from broker.jobs.polls import Ending
from broker.messages.job import Changes, Job, Resources
from broker.messages.records import Record
from broker.messages.states import Refusal
from broker.placement.capacity import ClusterCapacity
from broker.placement.feasibility import FeasibilityChecker
from broker.placement.inventory import Inventory
from broker.placement.requirements import MEMORY
from broker.services.site.context import Context


async def raiser(context: Context, endings: Sequence[Ending]) -> retries.Raiser | None:
    """Read what it takes to raise the resources that these endings have exhausted, if there are any."""
    pks = {e.job.pk for e in endings if e.job.retry and raising.needs_more(e.job.retry, e.outcome.reason)}
    if not pks:
        return None
    requests = await context.database.read(job_rows.requests, list(pks))
    _, listing = await context.database.read(inventories.whole, context.site.name)
    headroom = _Headroom(ClusterInventory(context.settings), listing.inventory if listing else None, requests)

    def guarded(job: JobRecord, run: Progress, outcome: Outcome) -> Resources | None:
        try:
            return headroom(job, run, outcome)
        except raising.CannotRaise:
            raise
        except Exception as error:
            context.table.report_fault(job, "planning", error)
            raise raising.CannotRaise("an internal error, which the worker's log describes") from None

    return guarded


class _Headroom:
    def __init__(
        self, cluster: ClusterInventory, inventory: Inventory | None, requests: dict[int, Job]
    ) -> None:
        self._cluster, self._inventory, self._requests = cluster, inventory, requests
        self._checker = FeasibilityChecker(ClusterCapacity(inventory)) if inventory else None
        self._obstacles: dict[tuple[int, str | None, str | None], str | None] = {}

    def __call__(self, job: JobRecord, run: Progress, outcome: Outcome) -> Resources | None:
        if not job.retry or not raising.needs_more(job.retry, outcome.reason):
            return None
        request = job.current(self._requests[job.pk])
        if run.raised and run is not job:
            request = Changes(resources=run.raised).applied(request)
        record = run.attempts[-1].record or job.record or Record()
        if not (record.memory_bytes and record.walltime_seconds):
            record = self._with_limits(record, request)
        obstacle = partial(self._obstacle, job, request)
        may_leave = retries.goes_elsewhere(job)
        return raising.more(
            job.retry, outcome.reason, request.resources, record, obstacle, may_leave=may_leave
        )

    def _with_limits(self, record: Record, request: Job) -> Record:
        """Accounting may not tell a job's limits. The options that it was submitted with then do."""
        try:
            option = next(iter(self._cluster.requirements(request, self._inventory).options), None)
        except Refusal:
            return record
        if option is None:
            return record
        per_node = max((part.on_one_node.get(MEMORY, 0) for part in option.parts), default=0)
        return replace(
            record,
            memory_bytes=record.memory_bytes or int(per_node) * (record.node_count or 1),
            walltime_seconds=record.walltime_seconds or option.walltime,
        )

    def _obstacle(self, job: JobRecord, request: Job, more: Resources) -> str | None:
        """The tasks of an array ask the same questions, so the answers are kept."""
        changed = Changes(resources=more).applied(request)
        key = job.pk, changed.resources.memory, changed.resources.walltime
        if key not in self._obstacles:
            # If the listing rules out the job that has just run, it is wrong, and the scheduler decides.
            why = self._never(changed)
            self._obstacles[key] = why if why and not self._never(request) else None
        return self._obstacles[key]

    def _never(self, request: Job) -> str | None:
        try:
            needs = self._cluster.requirements(request, self._inventory)
        except Refusal as refusal:
            return refusal.message
        fit = self._checker.fit(needs) if self._checker else None
        return fit.summary if fit and fit.when == "never" else None
