"""Keeping a site's inventory fresh, and asking its scheduler for a dry run."""

import asyncio
import math
import time
from functools import partial

from msgspec.structs import replace

from broker.backoff import Backoff
from broker.database import inventories
from broker.database.wakeups import Wakeup
from broker.executors import launch_plan, pooling
from broker.executors.interface import CommandResult, SchedulerError
from broker.executors.requirements_cache import ClusterInventory
from broker.jobs import budgets
from broker.jobs.budgets import Size
from broker.jobs.phases import Phase
from broker.messages.inventory import Verdict
from broker.messages.job import Job
from broker.messages.replies import Explanation
from broker.messages.requests import Explain
from broker.messages.states import Refusal
from broker.placement.inventory import SETTINGS_INTERVAL, Inventory, InventoryListing, Summary, totals
from broker.placement.requirements import CPUS, GPUS
from broker.services.site.context import Context
from broker.services.site.shared_listings import SHARED
from broker.ssh.login import SshError

# Reading the inventory takes at most three queries. It is read no more often than once in the time that the
# budget needs for this many, which leaves most of the budget for polls.
_QUERIES_APART = 9
# How long one of its queries waits for the budget to have some to spare, before it takes its turn anyway.
_BUDGET_WAIT, _BUDGET_WAIT_IF_WANTED = 30, 3
# A listing that somebody waits for uses another login's nodes only if they are at most so many seconds old.
_SHARED_AGE_IF_WANTED = 10


class InventoryRefresher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.cluster = ClusterInventory(context.settings)
        self.summary = Summary()
        self.inventory: Inventory | None = None
        self._gap = _QUERIES_APART * context.budget.interval
        # This holds True if a thorough listing is wanted, and False if a plain one is. A thorough listing
        # also reads the scheduler's settings that seldom change, such as its limits.
        self._wanted: set[bool] = set()
        self._wakeup = Wakeup()
        self._shared_at = 0.0  # When the last shared answer that this site used was asked for.

    def wake(self) -> None:
        self._wakeup.notify()

    def want(self, thorough: bool) -> None:
        self._wanted.add(thorough)
        self._wakeup.notify()

    async def run(self) -> None:
        context = self._context
        async with asyncio.TaskGroup() as group:
            for thorough in (False, True):
                group.create_task(self._listen(thorough))
            self.summary, listing = await context.database.read(inventories.whole, context.site.name)
            self.inventory = listing.inventory if listing else None
            await self._keep_fresh()

    async def _listen(self, thorough: bool) -> None:
        context = self._context
        with context.database.wakeups.listen(inventories.wanted(context.site.name, thorough)) as wakeup:
            while True:
                await wakeup.wait(None)
                self.want(thorough)

    async def _keep_fresh(self) -> None:
        context = self._context
        failures, retry_at = Backoff(self._gap, max(self._gap, context.settings.inventory_interval)), 0.0
        while True:
            if context.health.problem("ssh"):
                await self._wakeup.wait(None)
                retry_at = 0
            elif (wait := max(self._due(), retry_at) - time.time()) > 0:
                await self._wakeup.wait(wait)
            elif await self._list():
                failures.reset()
            else:
                retry_at = time.time() + failures.next()

    def _due(self) -> float:
        last = self.summary.time or -math.inf
        if True in self._wanted:
            return self.summary.settings_time + self._gap
        return last + max(self._gap, 0 if self._wanted else self._context.settings.inventory_interval)

    async def _list(self) -> bool:
        context, database, lease = self._context, self._context.database, self._context.table.lease
        thorough = True in self._wanted or time.time() >= self.summary.settings_time + SETTINGS_INTERVAL
        shown: list[int] | None = None
        began = time.time()

        async def run(line: str) -> CommandResult:
            nonlocal shown, began
            await context.spare_budget(
                _BUDGET_WAIT_IF_WANTED if self._wanted or not self.inventory else _BUDGET_WAIT
            )
            if shown is None:
                shown = list(context.table.in_phase[Phase.LIVE])
            if not (name := self.cluster.shared_as(line)):
                return await context.query(line)
            age = min(
                context.settings.inventory_interval / 2, _SHARED_AGE_IF_WANTED if self._wanted else math.inf
            )
            since = max(self.summary.time or 0, self._shared_at, time.time() - age)
            asked, output = await SHARED.get(
                (context.site.cluster, name, line), since, partial(context.query, line)
            )
            self._shared_at = asked
            if asked < began:  # The listing is as old as its oldest part.
                live, began = context.table.in_phase[Phase.LIVE], asked
                shown = [pk for pk, job in live.items() if job.time <= asked]
            return output

        try:
            with context.reading("inventory"):
                inventory = await self.cluster.listing(run, thorough)
        except (SshError, SchedulerError) as error:
            if str(error) != self.summary.error:
                context.report_error("list the cluster", error)
                self.summary = replace(self.summary, error=str(error))
                await database.write(inventories.put_failure, lease, self.summary)
            return False
        self._wanted -= {False, thorough}
        summary = Summary(
            time=began,
            settings_time=time.time() if thorough else self.summary.settings_time,
            totals=totals(inventory.nodes),
            queues=inventory.queues,
            parallel_environments=inventory.parallel_environments,
        )
        await database.write(
            inventories.put, lease, context.site.cluster, summary, InventoryListing(inventory, shown or [])
        )
        self.summary, self.inventory = summary, inventory
        return True

    def size(self, request: Job) -> Size | None:
        """What a job asks of this cluster, for budgets. Returns None until a listing has been tried."""
        if self.inventory is None and not self.summary.error:
            return None
        executor = self._context.executor
        try:
            indexes = launch_plan.validate(executor, request)
            if pool := request.pool or pooling.taken_by(executor, request):
                share = pooling.share_of(executor, request, executor.directives(request.script), pool)
                return Size(share.cpus, share.gpus, share.walltime, len(indexes) if indexes else 1)
            options = self.cluster.requirements(request, self.inventory).options
        except Refusal:  # The submitter ends the job with the refusal's words.
            return Size(0, 0)
        plain = budgets.size_of(request.resources, len(indexes) if indexes else 1)
        options = tuple(one for one in options if not one.detour and not one.barred)
        if not options or self.inventory is None:
            return plain
        # A job without a time limit of its own may run for as long as its queue allows.
        longest = {queue.name: queue.max_walltime_seconds for queue in self.inventory.queues}
        return Size(
            max(plain.cpus, *(one.total(CPUS) for one in options)),
            max(plain.gpus, *(one.total(GPUS) for one in options)),
            max(one.walltime or longest.get(one.queue) or 0 for one in options) or plain.walltime,
            plain.tasks,
        )

    async def dry_run(self, _tenant: str, request: Explain) -> Explanation:
        assert request.job
        context = self._context

        async def run(line: str) -> CommandResult:
            # Any user can ask for a dry run, so it uses only queries that polls can spare. If there are none,
            # the request times out.
            await context.spare_budget(math.inf)
            return await context.query(line)

        answer = await self.cluster.dry_run(run, request.job)
        when, words = (answer.when, answer.words) if answer else ("now", "this scheduler has no dry run")
        return Explanation(
            clusters=[Verdict(cluster=context.site.cluster, verdict=when, reasons=[], dry_run=words)]
        )
