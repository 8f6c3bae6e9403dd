"""What is left to do for a finished job: seal it, learn its usage, and in the end sweep it from the spool."""

import asyncio
import time

from more_itertools import chunked

from broker.backoff import Backoff
from broker.database import jobs as job_rows
from broker.database import retention
from broker.database.wakeups import Wakeup
from broker.executors.interface import SchedulerError, Target
from broker.jobs import results, usage, views
from broker.jobs.model import JobRecord, Phase, Progress, Task
from broker.messages.events import JobUsage
from broker.messages.records import Usage
from broker.services.site.context import Context
from broker.spool import folders
from broker.spool.directory import EXPIRY
from broker.ssh.login import SshError

_AT_ONCE = 2000
# Accounting that has not told by then never will.
USAGE_PATIENCE = 600


class Finalizer:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        self._jobs = self._table.in_phase[Phase.CLOSING]
        self._unsealed: dict[int, JobRecord] = {}
        self._unmeasured = Wakeup()
        self._usage_pauses = Backoff(1, 2 * context.settings.poll_interval)
        self._table.on(self._note, Phase.CLOSING)

    def _note(self, job: JobRecord) -> None:
        self._unsealed[job.pk] = job
        self._usage_pauses.reset()
        self._context.polled.notify()
        self._unmeasured.notify()

    async def seal(self) -> None:
        """Keep finished jobs from starting again, and let go of those that nothing more is owed."""
        context, table = self._context, self._table
        while True:
            if not self._unsealed:
                await context.polled.wait(None)
            if jobs := list(self._unsealed.values())[:_AT_ONCE]:
                await table.flush()
                try:
                    unwritten = await self._keep_results(jobs)
                    await context.spool.tidy([], [(job.uid, None) for job in jobs])
                except SshError as error:
                    context.report_error("seal finished jobs", error)
                    await asyncio.sleep(min(5, context.settings.poll_interval))
                    continue
                for job in jobs:
                    del self._unsealed[job.pk]
                if unwritten:
                    self._unsealed |= {job.pk: job for job in jobs if job.uid in unwritten}
                    context.health.suspect()
                    await asyncio.sleep(min(5, context.settings.poll_interval))
            for job in list(self._jobs.values()):
                gone = job.gone_polls or not (job.native_id or job.doubted)
                settled = job.pk not in self._unsealed and table.clock() >= (job.doubt_until or 0)
                if gone and settled and (job.measured or not self._ran(job)):
                    table.set_phase(job, Phase.DONE)

    async def _keep_results(self, jobs: list[JobRecord]) -> set[str]:
        """Returns the uids of those that the spool would not take."""
        digests = await self._context.database.read(job_rows.digests, [job.pk for job in jobs])
        tasks = self._table.tasks
        ended = {job.uid: results.of(job, tasks.get(job.pk, {}).values(), digests[job.pk]) for job in jobs}
        return await folders.keep_results(self._context.spool, ended)

    async def measure(self) -> None:
        """Ask accounting, in bulk and with the tokens that polls leave."""
        context = self._context
        while True:
            for job in self._awaiting_usage():
                if all(run.usage for run in self._ran(job)):
                    self._announce(job)
            if not self._awaiting_usage():
                await self._unmeasured.wait(None)
                continue
            await asyncio.sleep(self._usage_pauses.next())
            await context.spare_budget(context.settings.poll_interval)
            # Answers are by native id, which two jobs share after a scheduler has lost its state. Such jobs
            # take turns.
            jobs = list({job.native_id: job for job in self._awaiting_usage()}.values())
            try:
                with context.reading("usage"):
                    answer = await context.executor.usage(
                        context.query, [context.sought(job) for job in jobs]
                    )
            except (SshError, SchedulerError) as error:
                context.report_error("read usage", error)
                continue
            found = dict(answer or {})
            for job in jobs:
                self._take_usage(job, found)
                if answer is None or self._table.clock() > job.time + USAGE_PATIENCE:
                    self._announce(job)

    def _awaiting_usage(self) -> list[JobRecord]:
        return [job for job in self._jobs.values() if not job.measured and self._ran(job)]

    def _ran(self, job: JobRecord) -> list[Progress]:
        tasks = self._table.tasks.get(job.pk)
        return [run for run in (tasks.values() if tasks else (job,)) if run.start]

    def _take_usage(self, job: JobRecord, found: dict[Target, Usage]) -> None:
        for run in self._ran(job):
            index = job.numbering.native(run.index) if job.numbering and isinstance(run, Task) else None
            if told := found.get(Target(job.native_id or "", index)):
                run.usage = told
                self._table.touch(job, run)

    def _announce(self, job: JobRecord) -> None:
        table = self._table
        if job.numbering and (known := [run.usage for run in self._ran(job) if run.usage]):
            job.usage = usage.of_array(known)
        job.measured = True
        table.touch(job)
        if job.usage:
            table.journal.measured.append(job)
            table.announce(JobUsage(usage=job.usage, **views.about(job, table.clock())), job)
        self._context.polled.notify()

    async def sweep(self) -> None:
        context, database = self._context, self._context.database
        keep, strays_due = context.config.retention_days * 86400, 0.0
        while True:
            await asyncio.sleep(min(600, keep / 2))
            # A claim must outlast any script that is still on its way with that try.
            before = time.time() - max(keep, 2 * EXPIRY)
            try:
                while jobs := await database.read(retention.to_sweep, context.site.name, before):
                    if not await context.spool.sweep([job.uid for job in jobs]):
                        break
                    await database.write(retention.mark_swept, self._table.lease, [job.pk for job in jobs])
                if time.time() > strays_due:
                    strays_due = time.time() + min(86400, keep)  # it looks at every folder, so it is rare
                    await self._sweep_strays(time.time() - before)
            except SshError as error:
                context.report_error("sweep the spool", error)

    async def _sweep_strays(self, age: float) -> None:
        """Remove the folders that the store does not lead to, such as those of jobs that went elsewhere."""
        old = await self._context.spool.untouched(age)
        for some in chunked(old, retention.BATCH):
            strays = [uid for uid in some if uid not in self._table.by_uid]
            await self._context.spool.sweep(strays)
