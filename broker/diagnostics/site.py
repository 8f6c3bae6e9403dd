"""Checking one login: SSH, the scheduler, the spool and, on request, a real job."""

import asyncio
import re
import secrets
from contextlib import suppress
from shlex import join, quote

import asyncssh
from msgspec.structs import replace

from broker.config import ALL_TENANTS, Config, ContainerRuntime, Site
from broker.diagnostics.findings import Report
from broker.diagnostics.trial_job import SHARED, UNREADABLE_REMEDY, JobCheck, Trial
from broker.executors import containers, unreadable
from broker.executors.interface import Executor, SchedulerError
from broker.executors.registry import executor_for, loadable
from broker.spool.directory import Spool
from broker.spool.steps import FIND_MODULE
from broker.ssh.authentication import Operator
from broker.ssh.login import LoginNeeded, SshError
from broker.ssh.pool import SetupError, ShellPool
from broker.ssh.sftp import SharedSftp
from broker.ssh.shell import ShellRefused


class SiteCheck:
    """Checks one site. It has its own folder in the spool and its own tags, so no worker sees its job."""

    def __init__(self, config: Config, site: Site) -> None:
        self.site, self.report = site, Report(f"cluster {site.name}")
        self.login: str | None = None  # This is the name that the login node reports.
        self._settings, self._key = site.settings, f"clusters.{site.cluster}"
        self._executor = executor_for(site.settings)
        self._shells = ShellPool(site.settings, self._executor.prelude)
        self._spool = Spool(
            site, self._shells, self._executor, f"check{secrets.token_hex(4)}", config.namespace, 1
        )
        self._leftovers: list[str] = []
        self._login_error: SshError | None = None
        self._moves_files = any(
            tenant.stores and site.name in (one.name for one in config.sites(name))
            for name in config.tenant_names(ALL_TENANTS)
            if (tenant := config.tenant(name))
        )

    async def log_in_with(self, operator: Operator) -> None:
        """Call this before `run` for an `interactive` site. `run` reports how it went."""
        try:
            await self._shells.log_in(operator)
        except SshError as error:
            self._login_error = error

    async def run(self, trial: Trial | None) -> None:
        try:
            await self._log_in()
            usable = [await self._scheduler(), await self._directories()]
            if self._settings.fallback_hosts and not self._settings.interactive and usable[1]:
                await self._each_node()
            if self._moves_files:
                await self._sftp()
            if self._settings.container:
                await self._container(self._settings.container)
            if trial and all(usable) and not self._shells.profile_problem:
                job = JobCheck(self.site, self._executor, self._spool, self.report)
                self._leftovers.append(job.workdir)
                await job.run(trial)
        except LoginNeeded:
            remedy = f"Run `hpc-broker check --login {self.site.cluster}`, and answer its prompts."
            self.report.warn("login", "the cluster is interactive, so it was not tried", remedy)
        except ShellRefused as error:
            remedy = (
                "Ask the site for a login that may run a shell. The manual's page "
                '"What the broker runs on a login node" is written for its administrators.'
            )
            self.report.fail("shell", str(error), remedy)
        except SetupError as error:
            remedy = (
                f"SSH works. Mend {self._key}.setup or the login's profile, "
                f"or leave the profile out with {self._key}.read_profile = false."
            )
            self.report.fail("setup", str(error), remedy)
        except (SshError, SchedulerError) as error:
            settings = self._settings
            port = f" -p {settings.port}" if settings.port else ""
            key = f" -i {quote(settings.key)}" if settings.key else ""
            target = f"{settings.user}@{settings.host}" if settings.user else settings.host
            how = "" if settings.interactive or settings.passphrase_file else " without a prompt"
            remedy = f"Check [{self._key}]; `ssh{port}{key} {target} true` must work here{how}."
            self.report.fail("login", str(error), remedy)
        finally:
            if self._leftovers:
                with suppress(SshError):
                    await self._spool.call([join(["rm", "-rf", "--", *self._leftovers])])
            self._shells.close()

    async def _log_in(self) -> None:
        if self._login_error:
            raise self._login_error
        async with self._shells.shell():
            pass
        node = (await self._spool.run("uname -n")).stdout.strip()
        self.login = f"{self._shells.login_info.user}@{node}:{self._shells.login_info.home}"
        self.report.ok("login", self.login)
        if self._shells.profile_problem:
            remedy = f"SSH works. Mend the login's profile, or set {self._key}.read_profile = false."
            self.report.fail("profile", self._shells.profile_problem, remedy)

    async def _sftp(self) -> None:
        """Check that SFTP reaches the login's home. Some sites confine SFTP to a different root directory."""
        home, shared = self._shells.login_info.home, SharedSftp(self._shells)
        remedy = "Jobs with inputs or outputs need SFTP. Ask the site to allow it for this login."
        try:
            async with shared.use() as session, asyncio.timeout(self._settings.query_timeout):
                await session.light.stat(home)
        except SshError as error:
            self.report.fail("sftp", str(error), remedy)
        except (asyncssh.Error, OSError) as error:
            self.report.fail("sftp", f"cannot reach {home} over SFTP: {str(error) or 'timed out'}", remedy)
        else:
            self.report.ok("sftp", "files can be moved")
        finally:
            shared.close()

    async def _container(self, runtime: ContainerRuntime) -> None:
        """A failure is only a warning, because some sites install the runtime on compute nodes alone."""
        loads = [["module", "load", name] for name in self._settings.module_names(runtime.modules)]
        commands = " && ".join(map(join, [*loads, containers.version_command(runtime)]))
        script = f"{FIND_MODULE}\n{commands}" if loads else commands
        # A new bash has the login's `module` function, as the one that pulls images does.
        result = await self._spool.run(f'"${{BASH:-/bin/sh}}" ${{BASH:+--norc}} -c {quote(script)}')
        if result.status:
            remedy = (
                f"Set `command` or `modules` in [{self._key}.container]. "
                "Images cannot be pulled unless the runtime works on the login node."
            )
            self.report.warn("container", f"{runtime.runtime} does not run: {result.words}", remedy)
        else:
            self.report.ok("container", f"the login node runs {' '.join(result.stdout.split())}")

    async def _each_node(self) -> None:
        """Each login node is tried now, since a worker would find a fault only when it has to fail over."""
        for host in self._settings.hosts:
            shells = ShellPool(replace(self._settings, host=host, fallback_hosts=[]), self._executor.prelude)
            try:
                async with shells.shell() as shell:
                    seen = await shell.run(f"test -d {quote(self._spool.path)}", self._settings.query_timeout)
            except SshError as error:
                self.report.warn(
                    "node", f"{host}: {error}", "Workers pass over it for as long as that lasts."
                )
            else:
                if seen.status:
                    remedy = "List only login nodes of one cluster, which share its file systems."
                    self.report.fail("node", f"{host} does not see the spool", remedy)
                else:
                    self.report.ok("node", f"{host} lets us in and sees the spool")
            finally:
                shells.close()

    async def _scheduler(self) -> bool:
        name = self._settings.scheduler
        with unreadable.collect() as rows:
            version, problem = await self._ask(self._executor)
        if version and rows:
            detail = f"cannot read this output of {rows[0].command} on {version}: {rows[0].text}"
            self.report.fail("scheduler", detail, UNREADABLE_REMEDY)
            return False
        if version and not problem:
            self.report.ok("scheduler", f"{version} answers")
            self._version(version)
            return True
        for kind in (kind for kind, it in loadable().items() if kind != name and it.detectable):
            other, its_problem = await self._ask(executor_for(replace(self._settings, scheduler=kind)))
            # Some schedulers ship imitations of others' commands, so being installed proves little.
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

    def _version(self, version: str) -> None:
        tried = self._executor.tried_versions
        # 6.1 stands for 6.1.3, but not for 6.10.
        if not any(re.match(rf"{re.escape(it.rstrip('.'))}(?!\d)", version) for it in tried):
            remedy = "Run `check --job`, and the conformance suite before you rely on it."
            others = f", only on {', '.join(tried)}" if tried else ""
            self.report.warn("version", f"the broker has not been tried on {version}{others}", remedy)

    async def _ask(self, executor: Executor) -> tuple[str | None, str | None]:
        """The scheduler's version if its commands are there, and what keeps it from answering a poll."""
        version = None
        try:
            if version := await executor.version(self._spool.run):
                with unreadable.reading("poll"):
                    await executor.queue(self._spool.run, self._spool.prefix, [])
        except SchedulerError as error:
            return version, str(error)
        return version, None

    async def _directories(self) -> bool:
        spool, root = map(
            self._shells.login_info.absolute, (self._settings.spool, self._settings.workdir_root)
        )
        self._leftovers.append(self._spool.path)
        if problem := await self._spool.probe():
            self.report.fail("spool", problem, f"Free some room, or set {self._key}.spool to {SHARED}.")
        else:
            self.report.ok("spool", f"{spool} can be written")
        made = await self._spool.run(f"mkdir -p -- {quote(root)} && [ -w {quote(root)} ]")
        if made.status:
            words = made.stderr.strip() or "Permission denied"
            remedy = f"Set {self._key}.workdir_root to {SHARED}."
            self.report.fail("workdir", f"cannot write to {root}: {words}", remedy)
        else:
            self.report.ok("workdir", f"{root} can be written")
        return not (problem or made.status)
