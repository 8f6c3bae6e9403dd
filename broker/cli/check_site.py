"""Checking one login: SSH, the scheduler, the spool and, on request, a real job."""

import asyncio
import secrets
import time
from contextlib import suppress
from shlex import join, quote
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from broker.cli.check_findings import Report
from broker.config import Config, Site
from broker.executors import orders, records
from broker.executors.interface import Executor, SchedulerError, Target
from broker.executors.link import Link
from broker.executors.login import LinkError
from broker.executors.registry import EXECUTORS, executor_for
from broker.executors.spool import Spool, Try
from broker.messages.job import Job
from broker.messages.states import Refusal, State
from broker.rules.evidence import Accepted, Exit
from broker.rules.tracked import UID_LENGTH, Phase, Tracked

_SHARED = "a directory that login and compute nodes share and this login can write"


class Trial(NamedTuple):
    queue: str | None
    account: str | None
    patience: float


class SiteCheck:
    """Works in a spool folder of its own, with tags of its own, so that no worker meets its job."""

    def __init__(self, config: Config, site: Site) -> None:
        self.site, self.report = site, Report(f"cluster {site.name}")
        self.login: str | None = None  # as the login node tells it
        self._settings, self._key = site.settings, f"clusters.{site.cluster}"
        self._executor = executor_for(site.settings)
        self._link = Link(site.settings, self._executor.prelude)
        self._spool = Spool(
            site, self._link, self._executor, f"check{secrets.token_hex(4)}", config.namespace, 1
        )
        self._leftovers: list[str] = []

    async def run(self, trial: Trial | None) -> None:
        try:
            await self._log_in()
            usable = [await self._scheduler(), await self._directories()]
            if trial and all(usable):
                await self._job(trial)
        except (LinkError, SchedulerError) as error:
            settings = self._settings
            port = f" -p {settings.port}" if settings.port else ""
            key = f" -i {quote(settings.key)}" if settings.key else ""
            target = f"{settings.user}@{settings.host}" if settings.user else settings.host
            remedy = f"Check [{self._key}]; `ssh{port}{key} {target} true` must work here without a prompt."
            self.report.fail("login", str(error), remedy)
        finally:
            if self._leftovers:
                with suppress(LinkError):
                    await self._spool.call([join(["rm", "-rf", "--", *self._leftovers])])
            self._link.close()

    async def _log_in(self) -> None:
        async with self._link.shell():
            pass
        node = (await self._spool.run("uname -n")).stdout.strip()
        self.login = f"{self._link.account.user}@{node}:{self._link.account.home}"
        self.report.ok("login", self.login)

    async def _scheduler(self) -> bool:
        name = self._settings.scheduler
        version, problem = await self._ask(self._executor)
        if version and not problem:
            self.report.ok("scheduler", f"{version} answers")
            return True
        for kind in (kind for kind in EXECUTORS if kind != name):
            other, its_problem = await self._ask(executor_for(replace(self._settings, scheduler=kind)))
            # Slurm ships imitations of other schedulers' commands, so being installed proves little.
            if other and not (version and its_problem):
                remedy = f'Set {self._key}.scheduler = "{kind}".'
                self.report.fail("scheduler", f"the settings say {name}, but this is {other}", remedy)
                return False
        if version:
            remedy = f"Ask the site whether it is down, or set what its commands need in {self._key}.setup."
            self.report.fail("scheduler", f"{version} does not answer: {problem}", remedy)
        else:
            remedy = f"Put its commands on the PATH in {self._key}.setup, as with `module load {name}`."
            self.report.fail("scheduler", problem or f"the login has no commands of {name}", remedy)
        return False

    async def _ask(self, executor: Executor) -> tuple[str | None, str | None]:
        """The scheduler's version if its commands are there, and what keeps it from answering a poll."""
        version = None
        try:
            if version := await executor.version(self._spool.run):
                await executor.queue(self._spool.run, self._spool.prefix, [])
        except SchedulerError as error:
            return version, str(error)
        return version, None

    async def _directories(self) -> bool:
        spool, root = map(self._link.account.absolute, (self._settings.spool, self._settings.workdir_root))
        self._leftovers.append(self._spool.path)
        if problem := await self._spool.probe():
            self.report.fail("spool", problem, f"Free some room, or set {self._key}.spool to {_SHARED}.")
        else:
            self.report.ok("spool", f"{spool} can be written")
        made = await self._spool.run(f"mkdir -p -- {quote(root)} && [ -w {quote(root)} ]")
        if made.status:
            words = made.stderr.strip() or "Permission denied"
            remedy = f"Set {self._key}.workdir_root to {_SHARED}."
            self.report.fail("workdir", f"cannot write to {root}: {words}", remedy)
        else:
            self.report.ok("workdir", f"{root} can be written")
        return not (problem or made.status)

    async def _job(self, trial: Trial) -> None:
        began = time.monotonic()
        if (native_id := await self._submit(trial)) is None:
            return
        try:
            outcome = await self._follow(native_id, began + trial.patience)
        except BaseException:  # Ctrl-C too
            await self._cancel(native_id)
            raise
        if isinstance(outcome, Exit) and not outcome.code:
            seconds = time.monotonic() - began
            self.report.ok("job", f"{native_id} ran within {seconds:.0f} s, so compute nodes share the spool")
        elif isinstance(outcome, Exit):
            cause = outcome.launch_error or f"it exited with {outcome.code}"
            self.report.fail("job", f"{native_id}: {cause}", f"Set {self._key}.workdir_root to {_SHARED}.")
        else:
            await self._cancel(native_id)
            self.report.fail("job", f"{native_id} {outcome[0]}", outcome[1])

    async def _submit(self, trial: Trial) -> str | None:
        uid = secrets.token_hex(UID_LENGTH // 2)
        job = Tracked(
            uid=uid,
            tenant="",
            job_id="check",
            accepted_at=0,
            state=State.ACCEPTED,
            phase=Phase.READY,
            site="",
        )
        workdir = self._link.account.absolute(f"{self._settings.workdir_root}/.check-{uid}")
        self._leftovers.append(workdir)
        fields = {"queue": trial.queue, "account": trial.account, "resources": {"walltime": "2m"}}
        remedy = "Choose a --queue or an --account that this login may use."
        try:
            request = msgspec.convert({"script": "true\n", "workdir": workdir, **fields}, Job)
            plan = orders.plan(self._executor, request, self._spool.place(job))
        except (Refusal, msgspec.ValidationError) as error:
            self.report.fail("job", str(error), remedy)
            return None
        async with self._link.shell() as shell:
            receipt = (await self._spool.submit(shell, [Try(job, 1, plan)])).receipts.get(uid)
        if isinstance(receipt, Accepted):
            return receipt.native_id
        self.report.fail("job", receipt.message if receipt else "the spool took no files", remedy)
        return None

    async def _follow(self, native_id: str, deadline: float) -> Exit | tuple[str, str]:
        """The job's exit record, or else what became of it and how to mend that."""
        gone_at, polled = None, time.monotonic()
        while True:
            notes = list(filter(None, map(records.note, await self._spool.inbox())))
            if ended := next((note.exit for note in notes if note.exit), None):
                return ended
            now = time.monotonic()
            if gone_at and now > min(deadline, gone_at + self._settings.grace_period):
                return "ended, but left no record of it in the spool", f"Set {self._key}.spool to {_SHARED}."
            if now > deadline:
                return "did not run in time, and was cancelled", "Try a quicker --queue, or a longer --wait."
            if not gone_at and now > polled + 60 / self._settings.queries_per_minute:
                polled = now
                with suppress(SchedulerError):
                    rows = await self._executor.queue(self._spool.run, self._spool.prefix, [native_id])
                    gone_at = now if all(row.over for row in rows) else None
            await asyncio.sleep(0.5)

    async def _cancel(self, native_id: str) -> None:
        # If this fails the job still cannot run, since its folder in the spool is removed.
        with suppress(LinkError, SchedulerError):
            await self._executor.control(self._spool.run, "cancel", [Target(native_id)])
