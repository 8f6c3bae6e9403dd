"""The lease that holds jobs which wait for their parents, or for a cluster to be chosen."""

import asyncio
import time
from collections.abc import Collection

from broker.config import Config
from broker.database import endings, wakeups
from broker.database.engine import Database
from broker.database.jobs import Key
from broker.database.leases import Lease
from broker.database.serials import Written
from broker.database.wakeups import BACKSTOP, Bell
from broker.executors import launch_plan
from broker.executors.registry import executor_for
from broker.jobs.dependencies import Graph
from broker.jobs.model import Phase, Tracked
from broker.messages.job import Job
from broker.messages.states import Refusal, State
from broker.services.arrivals import Mailbox
from broker.services.planner import restored
from broker.services.planner.placing import Placing
from broker.services.planner.requests import with_specs
from broker.services.table import Ledger, after_replay


class Dependencies:
    """Gives each job to `placing` once its parents have ended as it asks."""

    def __init__(self, config: Config, ledger: Ledger, placing: Placing) -> None:
        self._ledger, self._database, self._placing = ledger, ledger.database, placing
        self._graph = Graph(config.arrival_window)
        self._period = min(BACKSTOP, config.arrival_window / 4)
        # A parent may have lain in RabbitMQ while no worker ran, so waits count from now at the earliest.
        self._began = time.time()
        self._arrived: list[Tracked] = []
        self._ended: list[Tracked] = []
        self._waiting: dict[Key, Tracked] = {}
        self._bell = Bell()
        ledger.on(self._note, Phase.PLANNING, Phase.DONE)

    def _note(self, job: Tracked) -> None:
        (self._arrived if job.phase is Phase.PLANNING else self._ended).append(job)
        self._bell.ring()

    async def run(self) -> None:
        due = 0.0
        with self._database.wakeups.listen(wakeups.ENDINGS) as self._bell:
            while True:
                arrived, self._arrived = self._arrived, []
                async for page in with_specs(self._ledger, arrived, Phase.PLANNING):
                    await self._admit(page)
                periodic = time.monotonic() >= due
                # While no job waits, endings are only swept away, and that need not follow every one.
                if self._graph or periodic:
                    await self._read_endings()
                if periodic:
                    await self._expire()
                    self._graph.reject_cycles(surely=True)
                    due = time.monotonic() + self._period
                self._settle()
                await self._bell.wait(max(0, due - time.monotonic()))

    async def _admit(self, page: list[tuple[Tracked, Job]]) -> None:
        parents: set[Key] = set()
        for job, spec in page:
            if spec.after:
                self._waiting[_key(job)] = job
                self._graph.add(_key(job), spec.after, max(job.accepted_at, self._began))
                parents.update((job.tenant, edge.job_id) for edge in spec.after)
            else:
                self._placing.offer(job)
        # After the edges are in, so that an end comes either with this answer or with a later ending.
        await self._look_up(parents)
        self._graph.reject_cycles(surely=False)
        self._settle()
        for job, _ in page:
            if _key(job) in self._graph and self._ledger.has(job, Phase.PLANNING):
                self._ledger.move(job, job, State.WAITING, self._graph.awaited(_key(job)))

    async def _look_up(self, parents: Collection[Key]) -> None:
        if parents:
            for key, state in (await self._database.read(endings.states, parents)).items():
                self._graph.seen(key, state)

    async def _read_endings(self) -> None:
        more = await self._database.read(endings.any_waiting)
        while more:
            page = await self._database.write(endings.take, self._ledger.lease)
            for key, state in page.items():
                self._graph.seen(key, state)
            more = len(page) == endings.PAGE

    async def _expire(self) -> None:
        now = time.time()
        overdue = self._graph.overdue(now)
        await self._look_up(overdue)
        self._graph.expire(overdue, now)

    def _settle(self) -> None:
        ended, self._ended = self._ended, []
        for over in ended:
            self._waiting.pop(_key(over), None)
            self._graph.seen(_key(over), over.state)
        for key, outcome in self._graph.settled():
            job = self._waiting.pop(key, None)
            if job and self._ledger.has(job, Phase.PLANNING):
                if outcome:
                    self._ledger.end(job, job, outcome)
                else:
                    self._placing.offer(job)


def _key(job: Tracked) -> Key:
    return job.tenant, job.job_id


def _vet(placing: Placing, job: Tracked, request: Job) -> Collection[int] | None:
    """A change is good if some cluster in question can take the job with it."""
    refusals = []
    for site in placing.outlook.matching(job.tenant, request):
        try:
            return launch_plan.vet(executor_for(site.settings), request)
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return request.array.indexes() if request.array else None


async def serve(
    config: Config, database: Database, written: Written, lease: Lease, stop: asyncio.Event
) -> None:
    if not (recovery := await after_replay(database, stop)):
        return
    ledger = Ledger(database, lease, written)
    placing = Placing(config, ledger)
    dependencies = Dependencies(config, ledger, placing)
    mailbox = Mailbox(ledger, Phase.PLANNING, lambda job, request: _vet(placing, job, request))
    await ledger.load()
    async with asyncio.TaskGroup() as group:
        duties = (ledger.keep, mailbox.receive, mailbox.follow_moves, dependencies.run, placing.run)
        tasks = [group.create_task(duty()) for duty in duties]
        if recovery.number:
            tasks.append(group.create_task(restored.run(config, database, lease, recovery.number)))
        await stop.wait()
        await ledger.flush()
        for task in tasks:
            task.cancel()
