"""Reaching a host through a `ProxyCommand`.

asyncssh can do this itself, but it expands no variables and mixes the command's errors into the SSH stream.
"""

import asyncio
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress

from broker.ssh.programs import last_words


class Proxy:
    """It has the methods that asyncssh expects of a tunnel."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it.)
        self._process: asyncio.subprocess.Process | None = None
        self.last_words = ""

    async def create_connection(
        self, factory: Callable[[], asyncio.Protocol], _host: str, _port: int
    ) -> tuple[asyncio.Transport, asyncio.Protocol]:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._process = await asyncio.create_subprocess_exec(
                    *(os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {self._command}"),
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    start_new_session=True,
                )
        except BaseException:
            ours.close()
            raise
        return await asyncio.get_running_loop().create_connection(factory, sock=ours)

    def close(self) -> None:
        if self._errors.closed:
            return
        with self._errors as errors:
            self.last_words = last_words(os.pread(errors.fileno(), 2000, max(0, errors.tell() - 2000)))
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)

    async def wait_closed(self) -> None:
        """Nothing waits for the command, since one that ignores the signal would hold up the caller."""
