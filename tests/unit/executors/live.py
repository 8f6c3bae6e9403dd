"""The real clusters on which recordings are made. `./scripts/record` records Slurm and Grid Engine.

For PBS and Torque, name a test cluster on which every job may be deleted. It needs job history; the nodes
cn01, cn02 and gpu01 (4 GPUs), with 32 CPUs each; and beside its default queue (48 h) the queues short
(30 min), closed (disabled) and route (to short, then the default).

    RECORD_CONFIG=cluster.toml RECORD_ADMIN=PREFIX RECORD_SERVER=COMMAND pytest PATHS -k on_pbs

PREFIX runs a command as the scheduler's administrator; `COMMAND stop` and `COMMAND start` control its server.
In the committed recordings, the paths of the installation have been shortened.
"""

import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

from broker import config
from sandbox import Sandbox


@contextmanager
def sandbox_cluster(component, **options):
    """The cluster to record on, or None for a replay."""
    if not os.environ.get("RECORD"):
        yield None
        return
    with Sandbox.temporary({component: options}) as box:
        yield getattr(box, component)


def remote_cluster(scheduler):
    """The cluster to record on, or None for a replay."""
    if not (path := os.environ.get("RECORD_CONFIG")):
        return None
    (settings,) = config.load(Path(path)).clusters.values()
    assert settings.scheduler == scheduler, "select one scheduler's tests with -k"
    return _RemoteCluster(settings)


class _RemoteCluster:
    """Offers what the recorder uses of a sandbox's cluster and of its account."""

    dir = None

    def __init__(self, settings):
        self._settings, self.account = settings, self

    def run(self, command, stdin="", check=False):
        at = self._settings
        options = ["-Fnone", "-oBatchMode=yes", f"-oUserKnownHostsFile={at.known_hosts}", f"-i{at.key}"]
        line = shlex.join(["sh", "-c", f"{at.setup or ''}\n{command}"])
        return _call(["ssh", *options, f"-p{at.port or 22}", f"{at.user}@{at.host}", line], stdin, check)

    def admin(self, *argv):
        _call([*shlex.split(os.environ["RECORD_ADMIN"]), *argv])

    def stop_controller(self):
        _call([*shlex.split(os.environ["RECORD_SERVER"]), "stop"])

    def start_controller(self):
        _call([*shlex.split(os.environ["RECORD_SERVER"]), "start"])


def _call(argv, stdin="", check=True):
    done = subprocess.run(argv, input=stdin, capture_output=True, encoding="utf-8", errors="replace")
    assert not (check and done.returncode), done.stderr
    return done
