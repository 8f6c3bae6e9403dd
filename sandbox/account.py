"""One login on a sandbox's sshd."""

import contextlib
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sandbox import commands
from sandbox.server import write


@dataclass(frozen=True)
class Account:
    name: str
    user: str
    key: Path
    home: Path
    shims: Path
    """The folder of shims. It is on the PATH of this account's SSH logins only, so faults affect no other."""
    env: Mapping[str, str]

    def run(
        self, command: str, stdin: str | None = None, *, check: bool = False, timeout: float = 120
    ) -> subprocess.CompletedProcess[str]:
        """Run a bash command in this user's home, without SSH or shims, so that no fault affects it."""
        return commands.run(
            *("bash", "--norc", "-c", command),
            env=self.env,
            user=self.user,
            cwd=self.home,
            stdin=stdin,
            check=check,
            timeout=timeout,
        )

    @contextlib.contextmanager
    def shim(self, command: str, script: str) -> Iterator[Path]:
        """Replace a command with a `sh` script, which finds the real command's path in $REAL."""
        real = shlex.quote(commands.program(command, self.env))
        path = write(self.shims / command, f"#!/bin/sh\nREAL={real}\n{script}\n", 0o755)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)
