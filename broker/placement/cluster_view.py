"""What is known of every site, and from that the clusters that a job could go to."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Protocol

from msgspec import Struct

from broker.config import Config, Site
from broker.messages.inventory import PoolInfo
from broker.messages.job import Job
from broker.messages.records import Record
from broker.messages.script_header import header_end
from broker.messages.states import Refusal
from broker.placement.feasibility import Fit
from broker.placement.inventory import Inventory, InventoryListing, Summary
from broker.placement.ranking import Candidate, SiteLoad, unmet
from broker.placement.requirements import Requirements

# A cluster's settings rule a job out only if they were read within so many seconds.
TRUSTED_SECONDS = 60


class RequirementsSource(Protocol):
    """What placement needs to know from a site's scheduler."""

    def __call__(self, site: Site, job: Job, inventory: Inventory | None) -> Requirements:
        """What the job asks of the site. Raises a Refusal if the site's scheduler cannot take it."""

    def directive_prefix(self, site: Site) -> str | None: ...


class SiteSnapshot(Struct, kw_only=True):
    """What the database has on one site."""

    summary: Summary
    down: str | None = None
    held_back: dict[str, str] = {}  # For each tenant whose jobs the broker holds back, this says why.
    pools: dict[str, PoolInfo] = {}
    listing: InventoryListing | None = None  # It is left out if the reader has it already.


class ClusterView:
    """Every site's latest inventory and load."""

    def __init__(self, config: Config, source: RequirementsSource, trusted: float = TRUSTED_SECONDS) -> None:
        self._config, self._source, self._trusted = config, source, trusted
        self._sites: dict[str, list[Site]] = {}
        self.snapshots: dict[str, SiteSnapshot] = {}
        self.loads: dict[str, SiteLoad] = {}

    def sites(self, tenant: str) -> list[Site]:
        if tenant not in self._sites:
            self._sites[tenant] = self._config.sites(tenant)
        return self._sites[tenant]

    def matching(self, tenant: str, job: Job) -> list[Site]:
        return [site for site in self.sites(tenant) if not _unsuited(site, job)]

    @property
    def listed(self) -> dict[str, float | None]:
        """The time of each listing that this view has loaded."""
        return {name: self.snapshots[name].summary.time for name in self.loads}

    def learn(self, snapshots: Mapping[str, SiteSnapshot]) -> set[str]:
        """Take in newer snapshots, and return the sites on which a job may now fit differently."""
        changed = set()
        for name, new in snapshots.items():
            old = self.snapshots.get(name)
            if new.listing and name in self.loads:
                self.loads[name].relist(new.listing.inventory, new.listing.shown)
            elif new.listing:
                self.loads[name] = SiteLoad(new.listing.inventory, new.listing.shown)
            if (
                new.listing
                or not old
                or (bool(old.down), old.summary.error) != (bool(new.down), new.summary.error)
            ):
                changed.add(name)
            new.listing, self.snapshots[name] = None, new
        return changed

    def age(self, site: Site, now: float) -> float | None:
        time = self.snapshots[site.name].summary.time
        return None if time is None else max(0, now - time)

    def candidates(self, tenant: str, job: Job, now: float) -> list[Candidate]:
        """One for each matching cluster."""
        sites = self.matching(tenant, job)
        prefixes = {site.name: self._source.directive_prefix(site) for site in sites}
        ignoring = _ignoring(prefixes, job.script)
        return [
            Candidate(cluster=site.cluster, site=site.name, refusal=ignoring[site.name])
            if site.name in ignoring
            else self._candidate(site, tenant, job, now)
            for site in sites
        ]

    def unmatched(self, tenant: str, job: Job) -> dict[str, str]:
        """Why each of the tenant's other clusters is out of the question."""
        return {site.cluster: why for site in self.sites(tenant) if (why := _unsuited(site, job))}

    def _candidate(self, site: Site, tenant: str, job: Job, now: float) -> Candidate:
        snapshot, load = self.snapshots[site.name], self.loads.get(site.name)
        outdated = snapshot.summary.settings_time < now - self._trusted
        if outdated and snapshot.summary.error and not snapshot.down:
            # No newer listing can be had, so it is left to the scheduler to accept or reject the job.
            load = None
        try:
            requirements = self._source(site, job, load.capacity.inventory if load else None)
        except Refusal as refusal:
            return Candidate(cluster=site.cluster, site=site.name, refusal=refusal.message)
        limit = site.settings.max_active_jobs
        full = limit and load and load.open_jobs >= limit
        return Candidate(
            cluster=site.cluster,
            site=site.name,
            load=load,
            requirements=requirements,
            pool=_pool(site, snapshot, requirements.pool) if requirements.pool else None,
            down=snapshot.down,
            outdated=outdated,
            limited=f"the site has its limit of {limit} active jobs"
            if full
            else snapshot.held_back.get(tenant),
            deferred=_deferred(requirements.held, job.start_at, now),
            detours=job.cluster is None and not requirements.pool,
            unmet_labels=unmet(job.prefer, site.settings.labels),
        )


def _pool(site: Site, snapshot: SiteSnapshot, name: str) -> PoolInfo:
    """It is kept in the snapshot, so that the jobs that are placed there can be counted in it."""
    if name not in snapshot.pools:
        snapshot.pools[name] = site.settings.pools[name].describe(name)
    return snapshot.pools[name]


def _unsuited(site: Site, job: Job) -> str | None:
    if job.cluster and job.cluster != site.cluster:
        return f"the job names the cluster {job.cluster}"
    missing = unmet(job.selector, site.settings.labels)
    return f"does not have the label {', '.join(missing)}" if missing else None


def _ignoring(prefixes: Mapping[str, str | None], script: str) -> dict[str, str]:
    """The sites that would ignore the script's directives, if there are others that would read them."""
    distinct = set(prefixes.values())
    if len(distinct) < 2:
        return {}
    header = script[: header_end(script)]
    used = [
        prefix
        for prefix in distinct
        if prefix and re.search(rf"^{re.escape(prefix)}[ \t]*-[A-Za-z-]", header, re.MULTILINE)
    ]
    why = f"it would ignore the script's {' and '.join(sorted(used))} directives"
    return {site: why for site, prefix in prefixes.items() if used and prefix not in used}


def _deferred(held: bool, start_at: datetime | None, now: float) -> str | None:
    if held:
        return "the job is held"
    return (
        f"the job may not start before {start_at:%Y-%m-%d %H:%M:%S} UTC"
        if start_at and start_at.timestamp() > now
        else None
    )


def where_expected(fit: Fit, record: Record | None) -> bool:
    """False if the site has put the job in a queue that `fit` did not consider."""
    considered = {finding.option.queue for finding in fit.findings}
    queues = record.queue.split(",") if record and record.queue else []
    return not considered or all(queue.partition("@")[0] in considered or "*" in queue for queue in queues)
