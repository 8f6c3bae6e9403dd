"""Listing a cluster and working out what jobs need from it, whichever scheduler it has."""

from msgspec.structs import replace

from broker.config import Cluster, Site
from broker.executors import launch_plan, pooling, registry
from broker.executors.interface import RunCommand, SchedulerError
from broker.executors.inventory_reader import DryRun, NoInventory
from broker.jobs.caps import SubmitLimits
from broker.messages.job import Job
from broker.placement.inventory import Inventory
from broker.placement.requirements import Requirements

_REMEMBERED = 4096
# Each option is compared with each queue. To bound that work, a job whose options are longer than this in
# total is not checked here, and is left for the scheduler to judge.
_MAX_OPTION_CHARS = 16 * 1024


class ClusterInventory:
    def __init__(self, cluster: Cluster) -> None:
        self._executor = registry.executor_for(cluster)
        self._reader = registry.scheduler(cluster.scheduler).inventory_reader(cluster)
        self._cached_for: Inventory | None = None
        self._cache: dict[object, Requirements] = {}

    async def listing(self, run: RunCommand, thorough: bool = True) -> Inventory:
        """Raises SchedulerError unless the listing is whole."""
        inventory = await self._reader.listing(run, thorough)
        if not inventory.queues and not isinstance(self._reader, NoInventory):
            raise SchedulerError("the scheduler lists no queue")
        return inventory

    def shared_as(self, line: str) -> str | None:
        return self._reader.shared_as(line)

    def as_taken(self, job: Job) -> Job:
        """The job, with `pool` set if it names none and a pool's `take_jobs_under` applies."""
        pool = not job.pool and pooling.taken_by(self._executor, job)
        return replace(job, pool=pool) if pool else job

    def requirements(self, job: Job, inventory: Inventory | None) -> Requirements:
        """What the job needs. Even with no inventory, raises a Refusal if the scheduler cannot take it."""
        plan = launch_plan.trial(self._executor, replace(job, name="job"))
        if plan.pool_share:
            # The cluster must be able to run the pool's allocations. The job runs inside one of them, so
            # `copies=0` keeps placement from reserving nodes for it.
            request = pooling.allocation_request(self._executor, plan.pool_share.pool)
            return replace(
                self.requirements(request, inventory),
                copies=0,
                held=plan.spec.hold,
                pool=plan.pool_share.pool,
                pool_cpus=plan.pool_share.cpus,
            )
        if inventory is None:
            return Requirements()
        if inventory is not self._cached_for or len(self._cache) > _REMEMBERED:
            self._cached_for, self._cache = inventory, {}
        key = tuple(plan.submission.argv), tuple(plan.submission.header)
        if sum(map(len, (*key[0], *key[1]))) > _MAX_OPTION_CHARS:
            return Requirements(unclear="its options are too long to compare with the cluster's queues")
        if key not in self._cache:
            requirements = self._reader.requirements(plan, inventory)
            if array := plan.spec.array:
                requirements = replace(
                    requirements, copies=min(len(array.values), array.max_running or len(array.values))
                )
            self._cache[key] = replace(requirements, held=plan.spec.hold)
        return self._cache[key]

    def limits(self, plan: launch_plan.LaunchPlan, inventory: Inventory | None) -> SubmitLimits:
        return self._reader.limits(plan, inventory)

    async def dry_run(self, run: RunCommand, job: Job) -> DryRun | None:
        """Ask the scheduler to check the job without submitting it. Returns None if it has no such check."""
        if job.pool:
            job = pooling.allocation_request(self._executor, job.pool)
        # The hold is dropped, because a scheduler may check nothing about a held job.
        return await self._reader.dry_run(run, launch_plan.trial(self._executor, replace(job, hold=False)))


class RequirementsCache:
    """Works out what a job needs from any site, and remembers that for jobs with the same options."""

    def __init__(self) -> None:
        self._clusters: dict[str, ClusterInventory] = {}

    def __call__(self, site: Site, job: Job, inventory: Inventory | None) -> Requirements:
        if site.name not in self._clusters:
            self._clusters[site.name] = ClusterInventory(site.settings)
        cluster = self._clusters[site.name]
        return cluster.requirements(cluster.as_taken(job), inventory)

    def directive_prefix(self, site: Site) -> str | None:
        return registry.scheduler(site.settings.scheduler).directive_prefix
