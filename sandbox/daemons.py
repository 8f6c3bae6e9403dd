"""The daemons of one server. Their pids are kept on disk, so that any process can stop or restart them."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from sandbox import commands, keeper
from sandbox.commands import SandboxError


class _Record(NamedTuple):
    name: str
    keeper: int
    daemon: int


@functools.cache
def _lifeline() -> int:
    """Return the read end of a pipe that closes only when this process exits, so keepers can notice that."""
    return os.pipe()[0]


class Daemons:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._records = directory / "keepers"
        self._detached = directory / "detached"

    def detach(self) -> None:
        """Let daemons launched from now on outlive the process that launches them."""
        self._detached.touch()

    def log(self, name: str) -> Path:
        return self._directory / f"{name}.log"

    @property
    def pids(self) -> dict[str, int]:
        return {r.name: r.daemon for r in self._live() if keeper.parent_of(r.daemon) == r.keeper}

    @property
    def all_pids(self) -> list[int]:
        return keeper.descendants(*(record.keeper for record in self._live()))

    def launch(
        self,
        name: str,
        *argv: str | Path,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stop_signal: int = signal.SIGTERM,
        grace: float = 10,
    ) -> None:
        """Start a program that stays in the foreground, unless it is running already."""
        if name in self.pids:
            return
        self._records.mkdir(exist_ok=True)
        spec = {
            "argv": [commands.program(argv[0], env), *map(str, argv[1:])],
            "env": dict(env or {}),
            "user": user if os.geteuid() == 0 else None,
            "log": str(self.log(name)),
            "stop_signal": stop_signal,
            "grace": grace,
            "detached": self._detached.exists(),
        }
        launcher = subprocess.run(
            [sys.executable, "-IS", keeper.__file__, self._records, name, json.dumps(spec)],
            env=commands.environment(),
            cwd=self._directory,
            stdin=_lifeline(),
            capture_output=True,
            text=True,
            start_new_session=True,
            check=False,
        )
        if launcher.returncode or launcher.stderr:
            raise SandboxError(f"could not launch {name}:\n{launcher.stderr}")

    def wait(self, ready: Callable[[], object], *names: str, timeout: float = 180) -> None:
        """Wait for a condition, and fail at once if a daemon that it needs has died."""
        deadline = time.monotonic() + timeout
        while not ready():
            if dead := sorted(set(names) - set(self.pids)):
                raise SandboxError(f"{dead[0]} exited{self._last_words(dead[0])}")
            if time.monotonic() > deadline:
                raise SandboxError(f"{names[0]} is not ready{self._last_words(names[0])}")
            time.sleep(0.1)

    def stop_daemon(self, name: str, grace: float = 20) -> None:
        """Stop one daemon and leave what it started, such as jobs, running."""
        if pid := self.pids.get(name):
            keeper.end(pid, signal.SIGTERM, grace)

    def stop(self, *names: str) -> None:
        """Stop the named daemons, or all, with every process that descends from them."""
        keepers = {r.keeper for r in self._live() if not names or r.name in names}
        for pid in keepers:
            keeper.send(pid, signal.SIGTERM)
        deadline = time.monotonic() + 60
        while left := keepers & {record.keeper for record in self._live()}:
            if time.monotonic() > deadline:
                raise SandboxError(f"processes {keeper.descendants(*left)} would not end")
            time.sleep(0.02)

    def _live(self) -> Iterator[_Record]:
        for path in self._records.glob("*.*"):
            try:
                pid = int(path.suffix[1:])
                argv = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
                record = _Record(path.stem, pid, int(path.read_text()))
            except (OSError, ValueError):
                continue
            # Pids are reused, so an old record counts only if it still names our keeper.
            if argv[3:5] == [bytes(self._records), record.name.encode()]:
                yield record

    def _last_words(self, name: str) -> str:
        lines = self.log(name).read_text(errors="replace").splitlines()[-20:]
        return "\n".join([f"; {self.log(name)} ends:", *lines])
