"""A worker process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support import forks
from tests.support.waiting import PATIENCE, until


class Worker:
    """With `env` or `program` it starts in a new interpreter. Otherwise pytest forks it."""

    # `benchmarks.compare` changes this, so that any benchmark can run on an earlier commit's workers.
    default_program = (sys.executable, "-m", "broker.cli")

    def __init__(self, config_file, log_file, env=None, program=None):
        self.log_file = log_file
        words = ["--config", str(config_file), "worker"]
        with log_file.open("wb") as log:
            if forks.Fork.available and env is None and program is None:
                self.process = forks.Fork(words, log_file)
                return
            argv = [*(program or self.default_program), *words]
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)

    @property
    def log(self):
        return self.log_file.read_text()

    def entries(self, event=None):
        """The JSON lines of its log, or those of one event."""
        lines = self.log.splitlines(keepends=True)
        entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
        return [entry for entry in entries if event in (None, entry["event"])]

    async def started(self, timeout=PATIENCE):
        def check():
            assert self.process.poll() is None, "the worker exited"
            return self.entries("worker started")

        try:
            await until(check, "the worker to start", timeout)
        except AssertionError as error:
            error.add_note(f"its log:\n{self.log[-5000:]}")
            raise
        return self

    async def exited(self, timeout=PATIENCE):
        await until(lambda: self.process.poll() is not None, "the worker to exit", timeout, 0.01)
        return self.process.returncode

    async def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.terminate()
        self.resume()
        return await self.exited()

    async def kill(self):
        self.process.kill()
        await self.exited()

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def megabytes(self, field):
        """`VmRSS` is its memory now, and `VmHWM` the most that it has had."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def faults(self):
        """What shows a bug in the broker, as opposed to an outage."""
        errors = [json.dumps(entry) for entry in self.entries() if entry["level"] in ("error", "critical")]
        return errors + [line for line in self.log.splitlines() if line.startswith("Traceback")]
