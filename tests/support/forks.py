"""Starts `hpc-broker` as a fork of a process that has already imported it.

Imports take most of the CPU time of a short-lived worker, and the tests start hundreds of workers.
"""

import multiprocessing
import os
import sys
from multiprocessing import forkserver

from broker.cli import app

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    __name__,
    "pytest",  # Each fork imports the parent's main module again.
    "broker.cli.operator.operate",
    "broker.executors.sge",
    "broker.executors.slurm",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
]


def start_server():
    _CONTEXT.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()
    Fork.available = True


class Fork:
    """A running command, with the part of `subprocess.Popen` that tests use. Its output goes to a file."""

    available = False

    def __init__(self, words, output):
        self._process = _CONTEXT.Process(target=_run, args=(words, output, dict(os.environ)), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(words, output, environment):
    os.environ.clear()
    os.environ.update(environment)
    with output.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv = ["hpc-broker", *words]
    app.main()
