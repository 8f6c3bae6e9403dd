"""The main process of compose.yaml's demo cluster: the sandbox's Slurm, open to the other containers."""

import functools
import os
import signal
from pathlib import Path

from sandbox.server import make_directory, write
from sandbox.slurm import Slurm
from sandbox.sshd import Sshd

STATE = Path("/srv/cluster")
# A volume that the workers mount too.
LOGIN = Path("/srv/login")
READY = Path("/run/cluster-ready")
HOST_NAME = "cluster"
WORKER_UID = 10001


class OpenSlurm(Slurm):
    @functools.cached_property
    def sshd(self) -> Sshd:
        return Sshd(self.dir / "ssh", self.env, extra_conf="ListenAddress 0.0.0.0:22")


def share_login(cluster: Slurm) -> None:
    key = write(make_directory(LOGIN) / "key", cluster.account.key.read_text(), 0o600)
    os.chown(key, WORKER_UID, WORKER_UID)
    write(LOGIN / "known_hosts", f"{HOST_NAME} {(cluster.sshd.dir / 'host_key.pub').read_text()}")


def main() -> None:
    READY.unlink(missing_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with OpenSlurm(STATE, accounting=False) as cluster:
            share_login(cluster)
            READY.touch()
            print(f"Slurm is up; log in as {cluster.account.user}@{HOST_NAME}", flush=True)
            signal.pause()
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
