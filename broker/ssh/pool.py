"""A site's SSH connection, and the few shells that all its work shares."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncssh

from broker.backoff import Backoff
from broker.config import Cluster
from broker.ssh import environment
from broker.ssh.environment import LoginInfo as LoginInfo
from broker.ssh.environment import SetupError as SetupError
from broker.ssh.login import Login, SshError
from broker.ssh.shell import Shell, start_command

# sshd allows ten sessions on a connection by default.
MAX_SHELLS = 8
# Shells are renewed now and then, so that changes to the login's environment take effect.
SHELL_LIFETIME = 900
_SESSION_TIMEOUT = 30


class ShellPool:
    def __init__(self, cluster: Cluster, prelude: str) -> None:
        self.login = Login(cluster)
        # If the last attempt to read the login's profile failed, this says why.
        self.profile_problem: str | None = None
        self._cluster, self._prelude = cluster, prelude
        self._connection: asyncssh.SSHClientConnection | None = None
        self._connecting = asyncio.Lock()
        self._borrowers = asyncio.Semaphore(MAX_SHELLS)
        self._idle: list[Shell] = []
        self._opening: set[asyncio.Task[None]] = set()
        self._waiting: list[asyncio.Future[None]] = []
        self._login_info: LoginInfo | None = None
        self._setup_failures = Backoff(2, 60)
        self._setup_failure: tuple[float, SshError] | None = None
        self._guard_profile = False
        self._profile_failures = Backoff(2, 300)
        self._profile_retry_at = 0.0

    @property
    def account(self) -> LoginInfo:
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

    async def lost(self) -> None:
        """Wait until the present connection has gone."""
        if self._connection:
            await self._connection.wait_closed()

    def close(self) -> None:
        for task in self._opening:
            task.cancel()
        if self._connection:
            self._connection.close()

    async def _find_shell(self) -> Shell:
        """A profile can take seconds, so whichever comes first is taken: a new shell or a returned one."""
        while (shell := self._take_idle()) is None:
            self._waiting.append(waiter := asyncio.get_running_loop().create_future())
            if len(self._opening) < len(self._waiting):
                self._start_opening()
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
        """A shell that is due for renewal goes on serving until its successor is ready."""
        now = time.monotonic()
        fresh = [shell for shell in self._idle if shell.usable and not self._is_due(shell, now)]
        old = [shell for shell in self._idle if shell.usable and now - shell.opened < 2 * SHELL_LIFETIME]
        kept = fresh or old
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
        backoff, deadline = Backoff(0.02, 1), time.monotonic() + _SESSION_TIMEOUT
        while True:
            try:
                return self._offer(await self._open_shell())
            except asyncssh.ChannelOpenError as error:
                # sshd's limit may be lower than ours, and it frees closed sessions late.
                if time.monotonic() > deadline:
                    raise SshError(f"sshd opens no more sessions: {error.reason}") from None
            await asyncio.sleep(backoff.next())
            if not self._waiting:
                return None

    async def _open_shell(self) -> Shell:
        if self._setup_failure and time.monotonic() < self._setup_failure[0]:
            raise type(self._setup_failure[1])(str(self._setup_failure[1]))
        cluster = self._cluster
        shell, home = await self._session_with_profile()
        try:
            login_info = await environment.prepare(
                shell, cluster.setup, self._prelude, cluster.query_timeout, home
            )
        except SshError as error:
            shell.close()
            failure = SetupError(f"{error}; {shell.profile_problem}") if shell.profile_problem else error
            self._setup_failure = time.monotonic() + self._setup_failures.next(), failure
            raise failure from None
        self._login_info = login_info
        self._setup_failures.reset()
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
                    if self._connection is None or self._connection.is_closed():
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
        async with self._connecting:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self.login.connect()
            connection = self._connection
        try:
            async with asyncio.timeout(self._cluster.query_timeout):
                _, shell = await connection.create_session(Shell, start_command(), encoding=None)
        except asyncssh.ChannelOpenError:
            raise
        except (OSError, asyncssh.Error) as error:
            connection.abort()
            raise SshError(f"cannot open a session: {str(error) or 'timed out'}") from None
        assert isinstance(shell, Shell)
        return shell
