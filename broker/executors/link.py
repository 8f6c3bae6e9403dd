"""A site's SSH connection, and the few shells that all its work shares."""

import asyncio
import posixpath
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from shlex import quote

import asyncssh
from msgspec import Struct

from broker.config import Cluster
from broker.executors.login import LinkError, Login
from broker.executors.shell import Shell
from broker.rules.pacing import Backoff

# sshd allows ten sessions on a connection by default.
MAX_SHELLS = 8
# Renewed now and then, so that changes to the login's environment take effect.
SHELL_LIFETIME = 900
_CHANNEL_PATIENCE = 30


class Account(Struct, frozen=True):
    """What a shell told about the login."""

    user: str
    home: str
    clock_offset: float

    def now(self) -> float:
        """By the cluster's clock."""
        return time.time() + self.clock_offset

    def absolute(self, path: str) -> str:
        inside = path[1:].lstrip("/") if path == "~" or path.startswith("~/") else path
        return posixpath.join(self.home, inside).rstrip("/") or "/"


class Link:
    def __init__(self, cluster: Cluster, prelude: str) -> None:
        self.login = Login(cluster)
        self._cluster, self._prelude = cluster, prelude
        self._connection: asyncssh.SSHClientConnection | None = None
        self._connecting = asyncio.Lock()
        self._room = asyncio.Semaphore(MAX_SHELLS)
        self._idle: list[Shell] = []
        self._account: Account | None = None
        self._setup_failures = Backoff(2, 60)
        self._setup_failure: tuple[float, str] = (0, "")

    @property
    def account(self) -> Account:
        """Known once a shell has been opened."""
        assert self._account
        return self._account

    @asynccontextmanager
    async def shell(self) -> AsyncIterator[Shell]:
        """Borrow a shell. Raises LinkError."""
        async with self._room:
            shell = await self._find_shell()
            try:
                yield shell
            finally:
                self._idle.append(shell)

    async def lost(self) -> None:
        """Wait until the present connection has gone."""
        if self._connection:
            await self._connection.wait_closed()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def _find_shell(self) -> Shell:
        backoff, deadline = Backoff(0.02, 1), time.monotonic() + _CHANNEL_PATIENCE
        while True:
            while self._idle:
                shell = self._idle.pop()
                if shell.usable and time.monotonic() - shell.opened < SHELL_LIFETIME:
                    return shell
                shell.close()
            try:
                return await self._open_shell()
            except asyncssh.ChannelOpenError as error:
                # sshd's limit may be lower than ours, and it frees closed sessions late.
                if time.monotonic() > deadline:
                    raise LinkError(f"sshd opens no more sessions: {error.reason}") from None
                await asyncio.sleep(backoff.next())

    async def _open_shell(self) -> Shell:
        retry_at, failure = self._setup_failure
        if time.monotonic() < retry_at:
            raise LinkError(failure)
        async with self._connecting:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self.login.connect()
            connection = self._connection
        try:
            async with asyncio.timeout(self._cluster.query_timeout):
                # The login shell may be tcsh, so it is given nothing else to read.
                _, shell = await connection.create_session(Shell, "exec /bin/sh -s", encoding=None)
        except asyncssh.ChannelOpenError:
            raise
        except (OSError, asyncssh.Error) as error:
            connection.abort()
            raise LinkError(f"cannot open a session: {str(error) or 'timed out'}") from None
        assert isinstance(shell, Shell)
        try:
            self._account = await self._greet(shell)
        except LinkError as error:
            shell.close()
            self._setup_failure = time.monotonic() + self._setup_failures.next(), str(error)
            raise
        self._setup_failures.reset()
        return shell

    async def _greet(self, shell: Shell) -> Account:
        setup = quote(self._cluster.setup or ":")
        script = (
            f"say setup; hb_key=$key; command eval {setup} 2>&1; hb_status=$? key=$hb_key\n{self._prelude}\n"
            'say account "$hb_status" "$(date +%s)" "$(id -un)"; printf %s "$HOME"\n'
            "command -v timeout >/dev/null || say lacking"
        )
        answer = await shell.configure(script, self._cluster.query_timeout)
        (account,) = answer.of("account")
        if account.fields[0] != "0":
            raise LinkError(f"the cluster's `setup` line failed: {answer.of('setup')[0].text.strip()[-500:]}")
        if answer.of("lacking"):
            raise LinkError(
                "the login node has no `timeout` command; put GNU coreutils on the PATH in `setup`"
            )
        return Account(" ".join(account.fields[2:]), account.text, int(account.fields[1]) - time.time())
