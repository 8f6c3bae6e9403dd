"""Carrying out moves: for an update, for a drain, and of jobs that have waited too long."""

import asyncio
import time
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from broker.database import inventories, sql
from broker.database.wakeups import Wakeup
from broker.executors.requirements_cache import RequirementsCache
from broker.jobs import faults, moves
from broker.jobs.model import BROKER, JobRecord, Move
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.messages.job import Changes, Job
from broker.placement.cluster_view import ClusterView
from broker.placement.ranking import Candidate, Chosen, Placer
from broker.services.planner.requests import as_it_stands, with_specs
from broker.services.site.context import Context
from broker.ssh.login import SshError

_AT_ONCE = 500
# Only a listing younger than so many seconds can show that a cluster has room now.
_FRESH_SECONDS = 60


class Mover:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        self._moving: dict[int, JobRecord] = {}
        self._timed: dict[int, JobRecord] = {}  # The jobs that have a `max_queue_time`.
        self._filled_at: dict[str, float] = {}  # When jobs last moved to each other site.
        self._requirements = RequirementsCache()
        self._wakeup, self._new_timed = Wakeup(), Wakeup()

    def update(self, job: JobRecord) -> None:
        if job.moving:
            self._moving[job.pk] = job
            self._wakeup.notify()
        elif job.max_queue_time and job.placement:
            self._timed[job.pk] = job
            self._new_timed.notify()

    async def run(self) -> None:
        context, waiting = self._context, self._moving
        backoff = context.backoff()
        while True:
            if not waiting:
                await self._wakeup.wait(None)
                continue
            jobs = [waiting.pop(pk) for pk in list(islice(waiting, _AT_ONCE))]
            try:
                await self._move([job for job in jobs if self._is_here(job)])
                backoff.reset()
            except SshError as error:
                context.report_error("move jobs", error)
                for job in jobs:
                    self.update(job)
                await asyncio.sleep(backoff.next())

    def _is_here(self, job: JobRecord) -> bool:
        return self._table.holds(job) and job.phase is not Phase.NEW

    async def _move(self, jobs: list[JobRecord]) -> None:
        context, table = self._context, self._table
        wanted = {
            uid: holder
            for job in jobs
            if job.moving and not moves.is_fed(table, job)
            for uid, holder in moves.locks_wanted(job).items()
        }
        with context.in_flight():
            await table.flush()
            locks = await context.spool.locks(wanted)
            if taken := [(uid, None) for uid, lock in locks.items() if lock.holder == BROKER]:
                await context.spool.tidy([], taken)
                context.poll_now()  # The poll removes them from the scheduler.
            for job in filter(self._is_here, jobs):
                moves.apply_locks(table, job, locks)
                moves.settle(table, job)
        if wanted.keys() - locks.keys():
            raise SshError("the run lock could not be taken in the spool")

    async def watch_queue_times(self) -> None:
        table = self._table
        while True:
            if not self._timed:
                await self._new_timed.wait(None)
            await asyncio.sleep(max(1, self._context.settings.poll_interval / 6, len(self._timed) / 5000))
            self._timed = {
                pk: job for pk, job in self._timed.items() if table.has(job, *OPEN_PHASES, Phase.STAGING)
            }
            if overdue := [job for job in self._timed.values() if self._is_overdue(job)]:
                await self._find_room(sorted(overdue, key=lambda job: job.time)[:_AT_ONCE])

    async def leave_drained_cluster(self) -> None:
        """While a drain asks for it, move each job that the broker placed here to the best other cluster."""
        context, gate = self._context, self._context.gate
        while True:
            if not (gate.drain and gate.drain.move):
                await gate.changed.wait(None)
                continue
            began = time.monotonic()
            if jobs := list(filter(moves.may_move_by_itself, self._table.jobs.values())):
                await self._move_away(jobs)
            # Jobs that no other cluster can take are looked at again, but in a bounded share of the time.
            await gate.changed.wait(
                max(2, context.settings.poll_interval / 6, 10 * (time.monotonic() - began))
            )

    async def _move_away(self, jobs: list[JobRecord]) -> None:
        context, placer = self._context, Placer()
        view, _ = await self._view(jobs)
        for phase in (Phase.LIVE, Phase.READY):
            async for page in with_specs(self._table, [job for job in jobs if job.phase is phase], phase):
                for job, spec in page:
                    if not (context.gate.drain and context.gate.drain.move and moves.may_move_by_itself(job)):
                        continue
                    candidates = self._candidates(job, spec, view)
                    others = [one for one in candidates if one.load and one.cluster != job.cluster]
                    if others and isinstance(chosen := placer.place(job.pk, others), Chosen):
                        why = f"{job.cluster} is drained, so it goes to {chosen.cluster}"
                        changes = Changes(cluster=chosen.cluster, queue=chosen.queue)
                        moves.begin(self._table, job, Move(changes, why))

    async def _view(self, jobs: list[JobRecord]) -> tuple[ClusterView, set[str]]:
        """What is known of the sites that these jobs' tenants may use, and the names of those sites."""
        view = ClusterView(self._context.config, self._requirements, _FRESH_SECONDS)
        names = {site.name for tenant in {job.tenant for job in jobs} for site in view.sites(tenant)}
        view.learn(await self._context.database.read(inventories.snapshots, names, {}))
        return view, names

    def _candidates(self, job: JobRecord, spec: Job, view: ClusterView) -> Sequence[Candidate]:
        with faults.passed_over(self._table, job):
            request = as_it_stands(replace(job, placed_queue=None), spec)
            return view.candidates(job.tenant, request, time.time())
        return []

    def _is_overdue(self, job: JobRecord) -> bool:
        return self._table.clock() >= job.time + (job.max_queue_time or 0) and moves.may_move_by_itself(job)

    async def _find_room(self, jobs: list[JobRecord]) -> None:
        context = self._context
        view, names = await self._view(jobs)
        # A listing from before the last move there would offer the same room again.
        fresh = {
            name
            for name in names - {context.site.name}
            if (view.snapshots[name].summary.time or 0)
            > max(time.time() - _FRESH_SECONDS, self._filled_at.get(name, 0))
        }
        if stale := names - fresh - {context.site.name}:
            await context.database.write(sql.wake, *(inventories.wanted(name, False) for name in stale))
        placer = Placer()
        for phase in (Phase.LIVE, Phase.READY) if fresh else ():
            async for page in with_specs(self._table, [job for job in jobs if job.phase is phase], phase):
                for job, spec in page:
                    if self._is_overdue(job):
                        self._offer(job, spec, view, fresh, placer)

    def _offer(self, job: JobRecord, spec: Job, view: ClusterView, fresh: set[str], placer: Placer) -> None:
        candidates = self._candidates(job, spec, view)
        free = [one for one in candidates if one.site in fresh and one.fit().when == "now"]
        if free and isinstance(chosen := placer.place(job.pk, free), Chosen):
            # The job takes a moment to reach that scheduler, and so to show in a listing.
            self._filled_at[chosen.site] = time.time() + 2
            why = f"it waited too long on {job.cluster}, and {chosen.cluster} can start it now"
            moves.begin(self._table, job, Move(Changes(cluster=chosen.cluster, queue=chosen.queue), why))
