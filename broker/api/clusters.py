"""Answering `clusters`, `nodes` and `explain` from the stored listings."""

import asyncio
import time

import sqlalchemy as sa
from msgspec.structs import replace

from broker.api import queries, roles, submits
from broker.api.calls import Caller
from broker.api.turns import FairQueries
from broker.config import ALL_TENANTS, Config, Site
from broker.database import endings, inventories, jobs, restrictions, sites
from broker.jobs import views
from broker.jobs.dependencies import some
from broker.jobs.model import PLANNER, JobRecord
from broker.jobs.phases import Phase
from broker.jobs.transitions import PENDING_STATES
from broker.messages.inventory import ClusterInfo, PoolInfo, Verdict
from broker.messages.job import Job
from broker.messages.replies import Clusters, Explanation, Nodes
from broker.messages.requests import Explain, ListNodes
from broker.messages.states import UNFINISHED_STATES, Code, Refusal, State
from broker.placement.cluster_view import TRUSTED_SECONDS, ClusterView, RequirementsSource, where_expected
from broker.placement.feasibility import RANK, Fit
from broker.placement.ranking import Candidate

_WAITING = (State.ACCEPTED, State.WAITING, State.STAGING, State.QUEUED, State.HELD)
_POOL_COUNTS = (
    *("max_allocations", "running_allocations", "queued_allocations"),
    *("used_cpus", "free_cpus", "running_jobs", "waiting_jobs"),
)
# How long an answer waits for the scheduler's outdated limits to be read again.
_REFRESH_WAIT = 5


def handlers(
    config: Config, fair: FairQueries, requirements: RequirementsSource
) -> dict[str, queries.Handler]:
    return {
        "clusters": lambda caller, _: fair.scan(caller, "clusters", overview, config, caller.tenant),
        "nodes": lambda caller, request: fair.scan(caller, "nodes", _nodes, config, caller.tenant, request),
        "explain": Explainer(config, fair, requirements).explain,
    }


def _age(listed: float) -> float:
    return round(max(0, time.time() - listed), 1)


def overview(db: sa.Connection, config: Config, tenant: str) -> Clusters:
    if tenant == ALL_TENANTS:
        names = config.tenant_names(tenant)
        merged = roles.merged_clusters([overview(db, config, name) for name in names])
        statuses = sites.statuses(db)
        for info in merged.clusters:
            logins = [statuses.get(site.name) for site in config.sites() if site.cluster == info.cluster]
            info.pools = [_added_up(pool, [one for one in logins if one]) for pool in info.pools]
        return merged
    own = sorted(config.sites(tenant), key=lambda site: site.cluster)
    statuses, summaries = sites.statuses(db), inventories.summaries(db, [site.name for site in own])
    counts, found = inventories.job_counts(db, tenant, UNFINISHED_STATES), []
    drains = restrictions.read(db).drains
    for site in own:
        status, summary = statuses.get(site.name, sites.SiteStatus()), summaries[site.name]
        info = ClusterInfo(
            cluster=site.cluster,
            scheduler=site.settings.scheduler,
            labels=site.settings.labels,
            health=status.health,
            cause=status.cause,
            warning=status.warning,
            since=views.moment(status.since) if status.since else None,
            drain=drains.get(site.cluster),
            jobs=counts.get(site.cluster, {}),
            age_seconds=_age(summary.time) if summary.time else None,
            listing_error=summary.error,
            totals=summary.totals,
            queues=summary.queues,
            parallel_environments=summary.parallel_environments,
            pools=[
                status.pools.get(name) or pool.describe(name) for name, pool in site.settings.pools.items()
            ],
        )
        found.append(info)
    return Clusters(clusters=found)


def _added_up(pool: PoolInfo, logins: list[sites.SiteStatus]) -> PoolInfo:
    """Each login has allocations of its own, and an operator sees them all."""
    parts = [login.pools[pool.name] for login in logins if pool.name in login.pools] or [pool]
    counts = {name: sum(getattr(part, name) for part in parts) for name in _POOL_COUNTS}
    return replace(pool, problem=next((part.problem for part in parts if part.problem), None), **counts)


def _nodes(db: sa.Connection, config: Config, tenant: str, request: ListNodes) -> Nodes:
    own = {site.cluster: site for name in config.tenant_names(tenant) for site in config.sites(name)}
    if request.cluster not in own:
        code = Code.FORBIDDEN if request.cluster in config.clusters else Code.NOT_FOUND
        choice = ", ".join(sorted(own)) or "none"
        raise Refusal(code, f"`cluster`: the tenant has no cluster {request.cluster!r}; it has {choice}")
    site = own[request.cluster].name
    summary, listing = inventories.whole(db, site)
    if listing is None or summary.time is None:
        cause = summary.error or sites.statuses(db).get(site, sites.SiteStatus()).cause
        raise Refusal(
            Code.UNAVAILABLE, f"{request.cluster} has not been listed yet" + f": {cause}" * bool(cause)
        )
    return Nodes(cluster=request.cluster, nodes=listing.inventory.nodes, age_seconds=_age(summary.time))


def _waits_in_pool(name: str, pool: PoolInfo | None) -> str:
    if pool and pool.problem:
        return f"it waits in the pool {name}: {pool.problem}"
    if pool and pool.running_allocations:
        return f"it waits for room in the pool {name}, which runs {pool.running_jobs:,} jobs"
    return f"it waits for an allocation of the pool {name} to start"


class Explainer:
    def __init__(self, config: Config, fair: FairQueries, requirements: RequirementsSource) -> None:
        self._config, self._fair = config, fair
        self._known_sites = {site.name for site in config.sites()} | {PLANNER}
        self._view = ClusterView(config, requirements)
        self._reading = asyncio.Lock()

    async def explain(self, caller: Caller, request: Explain) -> Explanation:
        tenant = caller.tenant
        if request.job:
            submits.check_rights(self._config, tenant, request.job)
            return Explanation(clusters=await self._verdicts(caller, request.job, request.confirm))
        assert request.job_id
        job, spec, message = await self._fair.look_up(caller, self._waiting_job, tenant, request.job_id)
        if spec is None:
            return Explanation(clusters=[], message=message)
        verdicts = await self._verdicts(caller, spec, request.confirm, job)
        for verdict in verdicts:
            recent = (verdict.settings_age_seconds or 0) <= TRUSTED_SECONDS
            if job.stuck and job.state in PENDING_STATES and recent:
                verdict.verdict = "never"
            elif verdict.verdict == "now" and message:
                # The cluster has room, so the job waits for another reason.
                verdict.verdict = "later"
                verdict.reasons.insert(0, message)
        own = next(
            (it.reasons[0] for it in verdicts if job.cluster and it.verdict != "now" and it.reasons), None
        )
        if job.phase is Phase.LIVE:
            return Explanation(
                clusters=verdicts, message=message or own or "the scheduler has yet to start it"
            )
        return Explanation(clusters=verdicts, message=message or "it is on its way to the scheduler")

    def _waiting_job(
        self, db: sa.Connection, tenant: str, job_id: str
    ) -> tuple[JobRecord, Job | None, str | None]:
        """The job, its request if it has yet to start, and what is known to keep it waiting."""
        job, _ = queries.find(db, tenant, job_id)
        if job.state not in _WAITING:
            return job, None, f"the job is {job.state}" + f": {job.message}" * bool(job.message)
        spec = job.current(jobs.requests(db, [job.pk])[job.pk])
        hold = job.state is State.HELD if job.phase is Phase.LIVE else job.hold
        spec = replace(spec, cluster=job.cluster, hold=spec.hold if hold is None else hold)
        if job.site == PLANNER and spec.after:
            wanted = dict.fromkeys((tenant, edge.job_id) for edge in spec.after)
            states = endings.states(db, wanted)
            awaited = [key for key in wanted if key not in states or not states[key].final]
            if awaited:
                names = (f"{key[1]} ({states.get(key, 'not submitted yet')})" for key in awaited)
                return job, spec, f"waits for {some(names, len(awaited))}"
        if job.state is State.QUEUED and job.pooled and (share := job.pooled[0].share):
            pool = sites.statuses(db).get(job.site, sites.SiteStatus()).pools.get(share.pool)
            return job, replace(spec, pool=share.pool), _waits_in_pool(share.pool, pool)
        reason = job.record and job.record.pending_reason
        from_scheduler = f"the scheduler says: {reason}" if reason else None
        if job.state is State.HELD:
            why = job.stuck or from_scheduler
            return job, spec, "the job is held" + f"; {why}" * bool(why)
        if job.state is State.QUEUED:
            return job, spec, job.stuck or from_scheduler
        if job.state is State.STAGING:
            return job, spec, job.message or "its inputs are being staged"
        obstacle = queries.site_obstacle(job, self._known_sites, sites.statuses(db), restrictions.read(db))
        return job, spec, obstacle or job.message

    async def _verdicts(
        self, caller: Caller, job: Job, confirm: bool, known: JobRecord | None = None
    ) -> list[Verdict]:
        view, tenant = self._view, caller.tenant
        matching = {site.name: site for site in view.matching(tenant, job)}
        pending = []
        for candidate in await self._candidates(caller, job, matching):
            fit = candidate.fit()
            if known and not job.pool and not where_expected(fit, known.record):
                fit = Fit("later", cause="the site has put the job in another queue")
            pending.append(self._verdict(caller, matching[candidate.site], job, candidate, fit, confirm))
        verdicts = list(await asyncio.gather(*pending))
        if job.cluster is None:
            unmatched = view.unmatched(tenant, job).items()
            verdicts += [Verdict(cluster=name, verdict="never", reasons=[why]) for name, why in unmatched]
        return sorted(verdicts, key=lambda it: (RANK[it.verdict], len(it.unmet), it.cluster))

    async def _candidates(self, caller: Caller, job: Job, matching: dict[str, Site]) -> list[Candidate]:
        """If an old reading of the scheduler's limits rules the job out, wait briefly for a new one."""
        view, deadline, asked = self._view, time.monotonic() + _REFRESH_WAIT, False
        while True:
            async with self._reading:  # Without the lock, a slow read could overwrite a newer inventory.
                view.learn(await self._fair.look_up(caller, inventories.snapshots, matching, view.listed))
            candidates = view.candidates(caller.tenant, job, time.time())
            stale = [
                it.site
                for it in candidates
                if it.outdated
                and not (it.down or it.refusal)
                and replace(it, outdated=False).fit().when == "never"
            ]
            if not stale or time.monotonic() > deadline:
                return candidates
            if not asked:
                await self._fair.wake(*(inventories.wanted(site, True) for site in stale))
                asked = True
            await asyncio.sleep(0.5)

    async def _verdict(
        self, caller: Caller, site: Site, job: Job, candidate: Candidate, fit: Fit, confirm: bool
    ) -> Verdict:
        summary = self._view.snapshots[site.name].summary
        verdict = Verdict(
            cluster=site.cluster,
            verdict=fit.when,
            reasons=fit.reasons,
            unmet=list(fit.unmet),
            age_seconds=_age(summary.time) if summary.time else None,
            settings_age_seconds=_age(summary.settings_time) if summary.settings_time else None,
        )
        if not confirm or candidate.refusal:
            return verdict
        if candidate.down:
            return replace(verdict, dry_run="not run: the site cannot be used at present")
        if fit.best and fit.best.option.detour:
            job = replace(job, queue=fit.best.option.queue)
        try:
            reply = await self._fair.ask(caller, site.name, Explain(job=job), Explanation)
        except Refusal as refusal:
            return replace(verdict, dry_run=f"not run: {refusal.message}")
        from_scheduler = reply.clusters[0]
        verdict.dry_run = from_scheduler.dry_run
        # A dry run passes some jobs that never start, and fails some that only wait for a node to come back.
        if RANK[from_scheduler.verdict] > RANK[fit.when] and not (fit.best and fit.best.blocked):
            verdict.verdict = from_scheduler.verdict
            verdict.reasons.insert(0, f"the scheduler's dry run says: {from_scheduler.dry_run}")
        return verdict
