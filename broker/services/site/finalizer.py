"""Finishing with allocations and jobs that have ended: sealing their folders, and learning their usage."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from itertools import islice

from broker.backoff import Backoff
from broker.database import jobs as job_rows
from broker.database.wakeups import Wakeup
from broker.executors.interface import SchedulerError, Target
from broker.jobs import closing, results
from broker.jobs.model import Allocation, JobRecord, Owned
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.linger import Linger
from broker.messages.records import Usage
from broker.services.site.context import Context
from broker.spool import folders, packing
from broker.ssh.login import SshError

_USAGES_AT_ONCE = 5000
# A batch that is interrupted is done again, and packing a folder for the second time is much dearer. So
# batches start small, and grow only while they are quick.
_FIRST_BATCH, _LARGEST_BATCH = 25, 400
# No event waits for a seal, so a busy site can gather jobs for this many seconds.
_SEAL_PERIOD = 2
# A job that is COLLECTING still needs its folders, and comes back here once it has its final state.
_PHASES = (*OPEN_PHASES, Phase.STAGING, Phase.CLOSING)


def _closing(job: JobRecord) -> list[Allocation]:
    return [allocation for allocation in job.allocations if allocation.phase is Phase.CLOSING]


class Finalizer:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        self._due: dict[int, JobRecord] = {}
        self._unmeasured: dict[str, Owned] = {}
        # What this lease holder has written to the spool. The next one writes it again, which does no harm.
        self._sealed: set[str] = set()
        self._with_result: set[int] = set()
        self._seal_wakeup, self._measure_wakeup = Wakeup(), Wakeup()
        self._usage_pauses = Backoff(1, 2 * context.settings.poll_interval)

    def add(self, job: JobRecord) -> None:
        """Look again at a job that is CLOSING, or that has an allocation which is."""
        if not self._table.has(job, *_PHASES):
            return
        self._due[job.pk] = job
        self._seal_wakeup.notify()
        for one in _closing(job):
            if one.uid not in self._unmeasured and closing.awaits_usage(self._table, job, one):
                self._unmeasured[one.uid] = job, one
                self._usage_pauses.reset()
                self._measure_wakeup.notify()

    async def seal(self) -> None:
        """Keep what has ended from starting again, and let go of what needs nothing more."""
        context, table, linger = self._context, self._table, Linger(_SEAL_PERIOD)
        size = _FIRST_BATCH
        while True:
            if not self._due:
                await self._seal_wakeup.wait(None)
            jobs = [self._due.pop(pk) for pk in list(islice(self._due, size))]
            jobs = [job for job in jobs if table.has(job, *_PHASES)]
            for job in jobs:
                closing.announce_usage(table, job)
            began = time.monotonic()
            try:
                failed = await self._write(jobs)
                await self._pack_and_let_go(jobs)
            except SshError as error:
                context.report_error("seal finished jobs", error)
                # On a slow file system, a batch of the same size would run out of time again and again.
                failed, size = jobs, max(1, len(jobs) // 4)
            else:
                if self._due and time.monotonic() - began < context.settings.query_timeout / 8:
                    size = min(_LARGEST_BATCH, 2 * size)
            if failed:
                self._due |= {job.pk: job for job in failed}
                context.health.suspect()
                await asyncio.sleep(min(5, context.settings.poll_interval))
            elif len(self._due) < size:
                await linger.after(len(jobs))

    async def _write(self, jobs: list[JobRecord]) -> list[JobRecord]:
        """Write results and close folders. Returns the jobs whose results the spool would not take."""
        context, table = self._context, self._table
        final = [job for job in jobs if job.phase is Phase.CLOSING and job.pk not in self._with_result]
        unsealed = [one.uid for job in jobs for one in _closing(job) if one.uid not in self._sealed]
        unwritten: set[str] = set()
        if final or unsealed:
            await table.flush()  # The spool must never show an end that the database lacks.
        if final:
            digests = await context.database.read(job_rows.digests, [job.pk for job in final])
            ended = {
                job.uid: results.of(job, table.tasks.get(job.pk, {}).values(), digests[job.pk])
                for job in final
            }
            unwritten = await folders.keep_results(context.spool, ended)
            self._with_result.update(job.pk for job in final if job.uid not in unwritten)
        if unsealed:
            await context.spool.tidy([], [(uid, None) for uid in unsealed])
            self._sealed.update(unsealed)
        return [job for job in final if job.uid in unwritten]

    async def _pack_and_let_go(self, jobs: list[JobRecord]) -> None:
        table = self._table
        over: dict[int, list[Allocation]] = {}
        finished: dict[str, packing.Finished] = {}
        for job in jobs:
            if not table.has(job, *_PHASES):
                continue
            sealed = (one for one in _closing(job) if one.uid in self._sealed)
            some = over[job.pk] = [one for one in sealed if closing.can_let_go(table, job, one)]
            last = job.pk in self._with_result and len(some) == len(_closing(job))
            with_logs = last and job.has_outputs
            if last:  # The job's result is in its first folder, which may have been packed before.
                finished[job.uid] = packing.Finished(job.uid, None, with_logs)
            # After a restore, only its lock tells which runner's log has the end of a pooled attempt. Packing
            # removes the lock, so it waits for the job's result.
            packed = [one for one in some if not one.share]
            packed += [one for one in job.allocations if one.share and last and not one.left]
            for one in job.allocations if with_logs else packed:
                in_use = one.uid == job.uid and not last
                finished[one.uid] = packing.Finished(one.uid, one.lock_holder, with_logs, in_use)
        await packing.pack(self._context.spool, finished.values())
        for job in jobs:
            self._let_go(job, over.get(job.pk, []))

    def _let_go(self, job: JobRecord, packed: list[Allocation]) -> None:
        table = self._table
        if not table.has(job, *_PHASES):
            return
        closing.announce_usage(table, job)
        for allocation in packed:
            if closing.can_let_go(table, job, allocation):
                self._sealed.remove(allocation.uid)
                table.set_allocation_phase(job, allocation, Phase.DONE)
        if job.pk in self._with_result and not _closing(job):
            self._with_result.remove(job.pk)
            closing.let_go(table, job)

    async def measure(self) -> None:
        """Ask accounting for usage, in bulk and with the queries that polls leave in the budget."""
        context = self._context
        while True:
            if not self._still_unmeasured():
                await self._measure_wakeup.wait(None)
                continue
            await asyncio.sleep(self._usage_pauses.next())
            await context.spare_budget(context.settings.poll_interval)
            # Answers are by native id, which two allocations can share after a scheduler has lost its state.
            # Such allocations take turns.
            asked = list({owned[1].native_id: owned for owned in self._still_unmeasured()}.values())
            asked = asked[:_USAGES_AT_ONCE]
            for _, allocation in asked:  # The others go first next time.
                self._unmeasured[allocation.uid] = self._unmeasured.pop(allocation.uid)
            try:
                with context.reading("usage"):
                    queries = [context.accounting_query(*owned) for owned in asked]
                    answer = await context.executor.usage(context.query, queries)
            except (SshError, SchedulerError) as error:
                context.report_error("read usage", error)
                if isinstance(error, SchedulerError):
                    await self._table.in_steps(
                        closing.usage_timeout_steps(self._table, self._still_unmeasured())
                    )
                continue
            for job, allocation in asked:
                told = None if answer is None else partial(_look_up, answer, allocation)
                closing.apply_usage(self._table, job, allocation, told)

    def _still_unmeasured(self) -> list[Owned]:
        self._unmeasured = {
            uid: owned for uid, owned in self._unmeasured.items() if closing.awaits_usage(self._table, *owned)
        }
        return list(self._unmeasured.values())


def _look_up(answer: Mapping[Target, Usage], allocation: Allocation, index: int | None) -> Usage | None:
    return answer.get(Target(allocation.native_id or "", index))
