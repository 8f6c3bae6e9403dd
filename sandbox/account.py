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
    """On the PATH of this account's SSH logins alone, so faults spare everyone else."""
    env: Mapping[str, str]

    def run(
        self, command: str, stdin: str | None = None, *, check: bool = False, timeout: float = 120
    ) -> subprocess.CompletedProcess[str]:
        """Run a bash command as this user, at home: no SSH, shims or noise, so it sees truth."""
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
        """Stand a `sh` script in for a command, whose real path it finds in $REAL."""
        real = shlex.quote(commands.program(command, self.env))
        path = write(self.shims / command, f"#!/bin/sh\nREAL={real}\n{script}\n", 0o755)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)
