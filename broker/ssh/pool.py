"""The few shells that all the work on a site shares."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol, TypeVar

import asyncssh

from broker.backoff import Backoff
from broker.config import Cluster
from broker.ssh import environment, login_turns
from broker.ssh.authentication import Operator
from broker.ssh.environment import LoginInfo
from broker.ssh.environment import SetupError as SetupError
from broker.ssh.login import Pause, SshError
from broker.ssh.sessions import Connection, NoRoom, Session, Start
from broker.ssh.shell import Shell, start_command

# sshd allows ten sessions on a connection by default.
MAX_SHELLS = 8
# Shells are renewed now and then, so that changes to the login's environment take effect.
SHELL_LIFETIME = 900


class Guest(Session, Protocol):
    """A session other than a shell, such as SFTP, on the shells' connection.

    Where sshd allows only one session, the guest and the shells take turns.
    """

    closed: asyncio.Future[None]

    def give_way(self) -> None:
        """Close as soon as the work that has begun is done."""


G = TypeVar("G", bound=Guest)


class ShellPool:
    def __init__(self, cluster: Cluster, prelude: str) -> None:
        self.connection = Connection(cluster)
        # If the last attempt to read the login's profile failed, this says why.
        self.profile_problem: str | None = None
        self._cluster, self._prelude = cluster, prelude
        self._borrowers = asyncio.Semaphore(MAX_SHELLS)
        self._shells: list[Shell] = []  # These are ready for work, whether idle or borrowed.
        self._idle: list[Shell] = []
        self._guest: Guest | None = None
        self._guest_is_alone = False
        self._opening: set[asyncio.Task[None]] = set()
        self._waiting: list[asyncio.Future[None]] = []
        self._login_info: LoginInfo | None = None
        self._setup_failures = Backoff(2, 60)
        self._setup_pause = Pause()
        self._guard_profile = False
        self._profile_failures = Backoff(2, 300)
        self._profile_retry_at = 0.0

    @property
    def login_info(self) -> LoginInfo:
        """What is known about the login. It is available once a shell has been opened."""
        assert self._login_info
        return self._login_info

    @asynccontextmanager
    async def shell(self) -> AsyncIterator[Shell]:
        """Borrow a shell. Raises SshError."""
        async with self._borrowers:
            shell = await self._find_shell()
            try:
                yield shell
            finally:
                self._offer(shell)

    @property
    def needs_login(self) -> bool:
        """Whether nothing can be done here until an operator has logged in."""
        return self.connection.interactive and not self.connection.is_open

    @property
    def taking_turns(self) -> bool:
        """Whether SFTP may have the only session. A transfer that waited for a shell would then never end."""
        return self._guest is not None and self._guest_is_alone

    async def log_in(self, operator: Operator) -> None:
        """Connect with an operator's help, and prove that a shell starts. Raises SshError."""
        await self.connection.log_in(operator)
        self._setup_pause.end()
        if not self._guest:
            async with self.shell():
                pass

    async def open_guest(self, start: Start[G]) -> G:
        """Open a session that is not a shell on this connection, in place of a shell if there is no room."""
        try:
            if self._has_room():
                return self._admit(await self.connection.open(start))
        except NoRoom:
            pass
        async with self.shell() as shell:
            try:
                return self._admit(await self.connection.open(start, make_room=shell.close))
            except NoRoom:
                raise SshError("sshd opens no more sessions") from None

    async def lost(self) -> None:
        """Wait until the present connection has gone."""
        await self.connection.wait_closed()

    def close(self) -> None:
        for task in self._opening:
            task.cancel()
        self.connection.close()

    def _admit(self, guest: G) -> G:
        def left(_: object) -> None:
            if self._guest is guest:
                self._guest = None
            self._wake_waiting()

        self._guest, self._guest_is_alone = guest, not any(shell.usable for shell in self._shells)
        guest.closed.add_done_callback(left)
        return guest

    def _has_room(self) -> bool:
        self._shells = [shell for shell in self._shells if shell.usable]
        return len(self._shells) + len(self._opening) + bool(self._guest) < self.connection.limit

    async def _find_shell(self) -> Shell:
        """A profile can take seconds, so whichever comes first is taken: a new shell or a returned one."""
        if self._waiting:
            await asyncio.sleep(0)  # Those who were waiting get the first chance.
        while (shell := self._take_idle()) is None:
            self._waiting.append(waiter := asyncio.get_running_loop().create_future())
            if self._has_room():
                if len(self._opening) < len(self._waiting):
                    self._start_opening()
            elif self._guest and not self._shells and not self._opening:
                self._guest.give_way()
            try:
                await waiter
            finally:
                self._waiting.remove(waiter)
        return shell

    def _offer(self, shell: Shell) -> None:
        self._idle.append(shell)
        self._wake_waiting()

    def _wake_waiting(self, error: BaseException | None = None) -> None:
        for waiter in self._waiting:
            if waiter.done():
                continue
            if error:
                waiter.set_exception(error)
            else:
                waiter.set_result(None)

    def _take_idle(self) -> Shell | None:
        """A shell that is due for renewal goes on serving until its successor is ready, if both fit."""
        now = time.monotonic()
        fresh = [shell for shell in self._idle if shell.usable and not self._is_due(shell, now)]
        old = [shell for shell in self._idle if shell.usable and now - shell.opened < 2 * SHELL_LIFETIME]
        kept = fresh or (old if self._opening or self._has_room() else [])
        for shell in self._idle:
            if shell not in kept:
                shell.close()
        self._idle = kept
        if kept and not fresh and not self._opening:
            self._start_opening()
        return kept.pop() if kept else None

    def _is_due(self, shell: Shell, now: float) -> bool:
        if shell.profile_problem and (not self.profile_problem or now >= self._profile_retry_at):
            return True
        return now - shell.opened >= SHELL_LIFETIME

    def _start_opening(self) -> None:
        task = asyncio.create_task(self._add_shell())
        self._opening.add(task)
        task.add_done_callback(self._opened)

    def _opened(self, task: asyncio.Task[None]) -> None:
        self._opening.discard(task)
        error = SshError("the connection was closed") if task.cancelled() else task.exception()
        self._wake_waiting(error)
        if error and not isinstance(error, SshError) and not self._waiting:
            raise error  # No caller will see this error, so the event loop is made to log it.

    async def _add_shell(self) -> None:
        self._setup_pause.raise_if_active()
        with suppress(NoRoom):  # Those who wait get one of the open shells instead.
            try:
                async with login_turns.turn((self._cluster.host, self._cluster.port)):
                    shell = await self._open_shell()
            except SshError as error:
                if self.connection.is_open:
                    self._setup_pause.begin(error, self._setup_failures.next())
                    self.connection.fail_over()
                raise
            self._setup_failures.reset()
            self._shells.append(shell)
            self._offer(shell)

    async def _open_shell(self) -> Shell:
        cluster = self._cluster
        shell, home = await self._session_with_profile()
        try:
            self._login_info = await environment.prepare(
                shell, cluster.setup, self._prelude, cluster.query_timeout, home
            )
        except SshError as error:
            shell.close()
            if shell.profile_problem:
                raise SetupError(f"{error}; {shell.profile_problem}") from None
            raise
        return shell

    async def _session_with_profile(self) -> tuple[Shell, str | None]:
        """If the profile cannot be read the shell goes without, so that jobs can still be followed."""
        if self._cluster.read_profile and time.monotonic() >= self._profile_retry_at:
            causes = []
            for guarded in (self._guard_profile, not self._guard_profile):
                shell = await self._session()
                try:
                    home = await environment.read_profile(shell, self._cluster.query_timeout, guarded=guarded)
                except environment.ProfileError as error:
                    if not self.connection.is_open:
                        raise SshError(str(error)) from None
                    causes.append(str(error))
                else:
                    self._guard_profile, self.profile_problem = guarded, None
                    self._profile_failures.reset()
                    return shell, home
            self._profile_retry_at = time.monotonic() + self._profile_failures.next()
            self.profile_problem = (
                f"the login's profile does not lead to a shell ({causes[0][-300:]}); mend it, or set "
                "`read_profile = false` to submit jobs without it"
            )
        shell = await self._session()
        shell.profile_problem = self.profile_problem
        return shell, None

    async def _session(self) -> Shell:
        async def start(connection: asyncssh.SSHClientConnection) -> Shell:
            _, shell = await connection.create_session(Shell, start_command(), encoding=None)
            assert isinstance(shell, Shell)
            return shell

        return await self.connection.open(start)
