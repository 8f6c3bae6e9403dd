"""Giving jobs whose wait is over to a site, and choosing the cluster for those that name none."""

import time
from collections.abc import Collection, Sequence

from broker.config import Config, Site
from broker.database import inventories, jobs, spools, sql, wakeups
from broker.database.wakeups import BACKSTOP, Wakeup
from broker.executors.requirements_cache import RequirementsCache
from broker.jobs import endings, faults, placing
from broker.jobs.model import JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.messages.states import Refusal, State
from broker.placement.cluster_view import ClusterView
from broker.placement.ranking import Candidate, Chosen, Impossible, Placer, urgency
from broker.services.planner.requests import as_it_stands, pages, with_specs
from broker.services.table import PersistentJobTable

# While jobs are being placed, a listing older than this is asked for again.
_FRESH_SECONDS = 30
# How long a new planner waits for sites that have no recent listing, or all jobs would go to the first.
_START_TIMEOUT = 15
# How long it waits for a site to look at its spool, which may hold the only sign of a restore. A site that
# cannot be reached says so sooner.
_SPOOL_TIMEOUT = 30
# Jobs that the planner did not place add to a site's load too. At most this many of them are counted before
# each page is placed.
_ADOPTED_AT_ONCE = 1000


class Placing:
    def __init__(self, config: Config, table: PersistentJobTable) -> None:
        self._table, self._database = table, table.database
        self._requirements = RequirementsCache()
        self.view = ClusterView(config, self._requirements)
        self._placer = Placer()
        self._began = time.time()
        self._ready: list[JobRecord] = []
        # Each of these comes with the sites whose next listing may decide it, and its number of updates.
        self._undecided: dict[int, tuple[JobRecord, set[str], int]] = {}
        self._early: list[JobRecord] = []  # These wait for a site's first listing, or its look at its spool.
        self._unchecked_spools = {site.name for site in config.sites()}
        self._wanted: set[str] = set()
        self._asked: dict[str, float] = {}
        self._reconcile_at: dict[str, float] = {}
        self._wakeup = Wakeup()

    def offer(self, job: JobRecord) -> None:
        if job.cluster is None:
            self._ready.append(job)
            self._wakeup.notify()
        elif site := next((it for it in self.view.sites(job.tenant) if it.cluster == job.cluster), None):
            placing.send_to(self._table, job, site.name)
        else:
            self._table.move(job, job, State.WAITING, f"the tenant no longer has the cluster {job.cluster}")
            self._undecided[job.pk] = job, set(), len(job.changes)  # An update may name another cluster.
            self._wakeup.notify()

    async def run(self) -> None:
        with self._database.wakeups.listen(inventories.LISTED, wakeups.HEALTH) as self._wakeup:
            while True:
                await self._learn({name for _, names, _ in self._undecided.values() for name in names})
                ready, self._ready, self._early = [*self._early, *self._ready], [], []
                async for page in with_specs(self._table, ready, Phase.PLANNING):
                    await self._place(page)
                await self._ask_for_listings()
                if not self._ready:
                    await self._wakeup.wait(1 if self._early else BACKSTOP if self._undecided else None)

    async def _learn(self, names: Collection[str]) -> None:
        changed = set()
        if names:
            changed = self.view.learn(
                await self._database.read(inventories.snapshots, names, self.view.listed)
            )
        for job, theirs, updates in list(self._undecided.values()):
            gone = not self._table.has(job, Phase.PLANNING)
            if gone or len(job.changes) != updates or not changed.isdisjoint(theirs):
                del self._undecided[job.pk]
                if not gone:
                    self.offer(job)

    async def _place(self, page: Sequence[tuple[JobRecord, Job]]) -> None:
        choices: dict[int, Sequence[Site]] = {}
        for job, spec in page:
            with faults.planning(self._table, job):
                choices[job.pk] = self.view.matching(job.tenant, spec)
        await self._learn({site.name for sites in choices.values() for site in sites})
        # With one cluster to choose from, its load does not matter.
        for site in {
            site.name: site for sites in choices.values() if len(sites) > 1 for site in sites
        }.values():
            await self._count_load(site)
        if self._unchecked_spools:
            self._unchecked_spools -= await self._database.read(spools.looked_at)
        now = time.time()
        if now > self._began + _SPOOL_TIMEOUT:
            self._unchecked_spools.clear()
        ranked = []
        for job, spec in page:
            if not self._table.has(job, Phase.PLANNING):
                continue
            if not choices[job.pk]:
                self._reject(job, _no_match(self.view.unmatched(job.tenant, spec)))
            elif any(
                site.name in self._unchecked_spools or self._expected(site, now) for site in choices[job.pk]
            ):
                self._early.append(job)
            else:
                with faults.planning(self._table, job):
                    candidates = self.view.candidates(job.tenant, as_it_stands(job, spec), now)
                    ranked.append((len(candidates) > 1 and urgency(candidates), job, candidates))
        for _, job, candidates in sorted(ranked, key=lambda entry: entry[0]):
            with faults.planning(self._table, job):
                self._decide(job, candidates)

    def _expected(self, site: Site, now: float) -> bool:
        """Whether the site's first listing in a long while is probably on its way."""
        snapshot, age = self.view.snapshots[site.name], self.view.age(site, now)
        lacking = age is None or age > 2 * site.settings.inventory_interval + _FRESH_SECONDS
        return (
            lacking and now < self._began + _START_TIMEOUT and not (snapshot.down or snapshot.summary.error)
        )

    def _decide(self, job: JobRecord, candidates: Sequence[Candidate]) -> None:
        decision = self._placer.place(job.pk, candidates, job.policy.failed_on if job.policy else None)
        if isinstance(decision, Chosen):
            placing.choose_cluster(job, decision.cluster, decision.queue, decision.why)
            placing.send_to(self._table, job, decision.site)
        elif isinstance(decision, Impossible):
            self._reject(job, decision.why)
        else:
            self._undecided[job.pk] = job, {it.site for it in candidates}, len(job.changes)
            stale = {inventories.wanted(it.site, True) for it in candidates if it.outdated and not it.down}
            self._wanted |= stale
            # A fresh inventory comes within moments, so a job that waits only for that keeps its state and
            # gets no event.
            self._table.move(job, job, job.state if stale else State.WAITING, decision.why)

    def _reject(self, job: JobRecord, why: str) -> None:
        endings.end(self._table, job, job, Outcome(State.REJECTED, message=why))

    async def _count_load(self, site: Site) -> None:
        """Count the site's jobs that its listing does not show yet, whoever chose their cluster."""
        load, began = self.view.loads.get(site.name), time.monotonic()
        if (self.view.age(site, time.time()) or 0) > _FRESH_SECONDS:
            self._wanted.add(inventories.wanted(site.name, False))
        if load is None or began < self._reconcile_at.get(site.name, 0):
            return
        await self._table.flush()  # Otherwise the jobs that were just sent there would seem to have left.
        unknown = load.reconcile(await self._database.read(inventories.open_jobs, site.name))
        for page in pages(await self._database.read(jobs.by_pk, unknown[:_ADOPTED_AT_ONCE])):
            specs = await self._database.read(jobs.requests, [job.pk for job in page])
            for job in page:
                try:
                    spec = specs.get(job.pk)
                    needs = spec and self._requirements(
                        site, as_it_stands(job, spec), load.capacity.inventory
                    )
                except Refusal:
                    needs = None
                except Exception as error:  # The job is another holder's, so it is only left uncounted.
                    self._table.report_fault(job, "planning", error)
                    needs = None
                if needs and not (needs.held or needs.pool) and (best := load.checker.fit(needs).best):
                    load.reserve(job.pk, best.option, needs.copies)
                else:
                    load.ignore(job.pk)
        # However many jobs a site has, counting them takes a bounded share of the time.
        self._reconcile_at[site.name] = began + 5 * (time.monotonic() - began)

    async def _ask_for_listings(self) -> None:
        now = time.monotonic()
        topics = [topic for topic in self._wanted if now >= self._asked.get(topic, 0)]
        self._wanted.clear()
        self._asked |= dict.fromkeys(topics, now + 1)
        if topics:
            await self._database.write(sql.wake, *topics)


def _no_match(others: dict[str, str]) -> str:
    if not others:
        return "the tenant has no cluster"
    return "no cluster matches `selector`: " + "; ".join(f"{name} {why}" for name, why in others.items())
