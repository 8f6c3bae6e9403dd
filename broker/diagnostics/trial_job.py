"""The job of `check --job`, followed with the code that a worker uses: polls, outcomes and accounting."""

import asyncio
import secrets
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from broker import steps
from broker.backoff import Backoff
from broker.config import Site
from broker.diagnostics.findings import Report
from broker.executors import launch_plan, unreadable
from broker.executors.interface import CommandResult, Executor, SchedulerError, Target
from broker.executors.requirements_cache import ClusterInventory
from broker.jobs import allocations, control, polls, submissions
from broker.jobs.evidence import Accepted
from broker.jobs.identity import RowMatcher
from broker.jobs.model import UID_LENGTH, JobRecord, Outcome
from broker.jobs.pacing import PollTimes, TokenBucket
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.job import Job
from broker.messages.states import Reason, Refusal, State
from broker.services.site import listings
from broker.services.site.context import accounting_query
from broker.services.site.listings import Listing
from broker.spool.directory import Spool, Submission
from broker.ssh.login import SshError

SHARED = "a directory that login and compute nodes share and this login can write"
UNREADABLE_REMEDY = "The broker does not know this form. Report it, with the scheduler's version."
# Grid Engine writes its accounting every 15 s by default.
_ACCOUNTING_TIMEOUT = 45


class Trial(NamedTuple):
    queue: str | None
    account: str | None
    timeout: float


class _Failure(Exception):
    """Its arguments are what went wrong and how to mend it."""


def _raise_unreadable(rows: list[unreadable.Row]) -> None:
    if rows:
        raise _Failure(f"cannot read this output of {rows[0].command}: {rows[0].text}", UNREADABLE_REMEDY)


class JobCheck:
    def __init__(self, site: Site, executor: Executor, spool: Spool, report: Report) -> None:
        self._settings, self._key = site.settings, f"clusters.{site.cluster}"
        self._executor, self._spool, self._report = executor, spool, report
        self._budget = TokenBucket(self._settings.queries_per_minute, time.monotonic())
        self._table = JobTable(time.time)
        self._matcher = RowMatcher(self._table, spool.prefix)
        self._job = job = JobRecord(
            uid=secrets.token_hex(UID_LENGTH // 2),
            tenant="",
            job_id="check",
            accepted_at=time.time(),
            state=State.ACCEPTED,
            phase=Phase.READY,
            site="",
        )
        self._table.add(job)
        self._allocation = allocations.add(self._table, job)
        self.workdir = spool.shells.login_info.absolute(f"{self._settings.workdir_root}/.check-{job.uid}")

    async def run(self, trial: Trial) -> None:
        checks = {
            "job": lambda: self._run_job(trial),
            "accounting": self._account,
            "inventory": self._list_nodes,
        }
        for name, check in checks.items():
            if name == "accounting" and self._job.state is not State.COMPLETED:
                continue
            try:
                with unreadable.reading(name) as rows:
                    await check()
            except _Failure as failure:
                self._report.fail(name, *failure.args)
            except SchedulerError as error:
                detail = f"{error}: {rows[0].text}" if rows else str(error)
                self._report.fail(
                    name, detail, UNREADABLE_REMEDY if rows else "Ask the site whether it is down."
                )

    async def _query(self, line: str) -> CommandResult:
        await asyncio.sleep(self._budget.take(time.monotonic()))
        return await self._spool.run(line)

    async def _run_job(self, trial: Trial) -> None:
        began, job = time.monotonic(), self._job
        await self._submit(trial)
        try:
            await self._release()
            outcome = await self._follow(began + trial.timeout)
        finally:  # The job is cancelled after Ctrl-C too.
            if job.state is not State.COMPLETED:
                await self._cancel()
        if outcome is None:
            detail = f"{job.native_id} did not run in time, and was cancelled"
            raise _Failure(detail, "Try a quicker --queue, or a longer --wait.")
        if outcome.state is not State.COMPLETED:
            raise self._failure(outcome)
        seconds = time.monotonic() - began
        self._report.ok(
            "job", f"{job.native_id} ran within {seconds:.0f} s, so compute nodes share the spool"
        )

    def _failure(self, outcome: Outcome) -> _Failure:
        job = self._job
        exit = job.latest and job.latest.exit
        if exit is None and outcome.reason in (None, Reason.LAUNCH_FAILURE):
            detail = f"{job.native_id} ended, but left no record of it in the spool ({outcome.message})"
            return _Failure(detail, f"Set {self._key}.spool to {SHARED}.")
        remedy = "Try another --queue, or ask the site."
        if exit and exit.launch_error:
            remedy = f"Set {self._key}.workdir_root to {SHARED}."
        return _Failure(f"{job.native_id} {outcome.state}: {outcome.message}", remedy)

    async def _submit(self, trial: Trial) -> None:
        """The job is held at first, so that a poll is sure to meet it."""
        job, spool = self._job, self._spool
        fields = {"queue": trial.queue, "account": trial.account, "resources": {"walltime": "2m"}}
        remedy = "Choose a --queue or an --account that this login may use."
        try:
            request = msgspec.convert(
                {"script": "true\n", "workdir": self.workdir, "hold": True, **fields}, Job
            )
            plan = launch_plan.plan(self._executor, request, spool.location(job))
        except (Refusal, msgspec.ValidationError) as error:
            raise _Failure(str(error), remedy) from None
        allocation = self._allocation
        submissions.begin(self._table, job, allocation, request, plan.layout, spool.shells.login_info.now())
        async with spool.shells.shell() as shell:
            submitted = await spool.submit(shell, [Submission(job, allocation, allocation.submissions, plan)])
        if fault := submitted.faults.get(allocation.uid):
            raise fault
        result = submitted.results.get(allocation.uid)
        if not isinstance(result, Accepted):
            raise _Failure(result.message if result else "the spool took no files", remedy)
        allocations.adopt(self._table, job, allocation, result.native_id)

    async def _release(self) -> None:
        job = self._job
        listing = await self._poll()
        if job.started or job.outcome:
            return  # The site's filter has dropped the hold.
        if not listing.shown(self._allocation):
            raise _Failure(
                f"the scheduler took {job.native_id}, but lists no job that can be shown to be it",
                "If the site rewrites jobs' names or output paths, the clocks of its hosts must agree.",
            )
        target = Target(job.native_id or "")
        if words := (await self._executor.control(self._spool.run, "release", [target])).get(target):
            raise _Failure(f"cannot release {job.native_id}: {words}", "Ask the site why it holds the job.")
        control.held(self._table, job, [self._allocation], False)

    async def _follow(self, deadline: float) -> Outcome | None:
        job = self._job
        times = PollTimes(min(self._settings.poll_interval, 10), self._budget, time.monotonic())
        while job.outcome is None and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
            if await self._read_records():
                times.hurry(time.monotonic())
            if times.wait(time.monotonic()) <= 0:
                times.began(time.monotonic())
                await self._poll()
                if job.latest and (job.latest.exit or job.latest.gone_since):
                    times.again(time.monotonic())
        return job.outcome

    async def _read_records(self) -> bool:
        return polls.apply_records(self._table, await self._spool.wrapper_records())

    async def _listing(self) -> Listing:
        known, grace = [self._job.native_id or ""], self._settings.grace_period
        return await listings.make(self._executor, self._spool, self._query, self._matcher, known, grace)

    async def _poll(self) -> Listing:
        table = self._table
        poll, began = table.begin_poll(), table.clock()
        with unreadable.reading("poll") as rows:
            listing = await self._listing()
            absent = await steps.run(polls.absent(table, poll, listing.queue))
            history = await self._history() if absent else {}
        _raise_unreadable(rows)
        findings = polls.apply_poll(table, poll, began, listing.queue, history, self._settings.grace_period)
        locks = await self._spool.locks(polls.locks_wanted(table, findings))
        for ending in findings.endings:
            polls.conclude(table, ending, locks.get(ending.allocation.uid))
        return listing

    async def _history(self) -> polls.Rows:
        wanted = [accounting_query(self._spool, self._matcher, self._job, self._allocation)]
        return polls.group(await self._executor.history(self._query, wanted), self._spool.prefix)

    async def _cancel(self) -> None:
        # If this fails the job still cannot run, since its folder in the spool is removed.
        with suppress(SshError, SchedulerError):
            if any(not row.over for row in (await self._listing()).shown(self._allocation)):
                await self._executor.control(self._spool.run, "cancel", [Target(self._job.native_id or "")])

    async def _account(self) -> None:
        job, wanted = self._job, [accounting_query(self._spool, self._matcher, self._job, self._allocation)]
        deadline, pauses = time.monotonic() + _ACCOUNTING_TIMEOUT, Backoff(0.5, 10)
        with unreadable.reading("accounting") as rows:
            while (usage := await self._executor.usage(self._query, wanted)) == {}:
                if rows or time.monotonic() > deadline:
                    break
                await asyncio.sleep(pauses.next())
            history = (await self._history()).get(job.uid, ())
        _raise_unreadable(rows)
        if any(row.over and not row.unless_started and row.exit_code != 0 for row in history):
            raise _Failure(
                f"it does not say that {job.native_id} exited with 0, as it did", UNREADABLE_REMEDY
            )
        if usage is None:
            self._report.ok("accounting", "the site keeps none, so jobs will have no usage")
        elif usage:
            self._report.ok("accounting", f"it has the usage of {job.native_id}")
        else:
            detail = f"it has nothing on {job.native_id} after {_ACCOUNTING_TIMEOUT} s"
            self._report.warn("accounting", detail, "Jobs may have no usage. Ask the site who may read it.")

    async def _list_nodes(self) -> None:
        with unreadable.reading("inventory") as rows:
            inventory = await ClusterInventory(self._settings).listing(self._query)
        _raise_unreadable(rows)
        self._report.ok("inventory", f"nodes: {len(inventory.nodes)}, queues: {len(inventory.queues)}")
