"""A Slurm cluster with the rules of a strict computing centre."""

import functools
import os
from pathlib import Path

from sandbox import commands, users
from sandbox.account import Account
from sandbox.server import TEMPLATES, make_directory, write
from sandbox.slurm import Slurm
from sandbox.sshd import Sshd

QUEUED_JOBS = 8
MAX_ARRAY_SIZE = 20
SPOOL_FILES = 2500
_CERTIFICATE_SECONDS = 60
_FIND_MODULE = (
    "for root in /usr/share/lmod/lmod /usr/share/modules; do [ ! -d $root ] || . $root/init/bash; done"
)
_MODULE = "#%Module\nsetenv SOLVER_VERSION 2.1\n"


class StrictCentre(Slurm):
    """It has certificates that last a minute, a cap on queued jobs, small arrays, a module called `solver`,
    and a submit filter that demands a time limit.

    Where the sandbox may mount a file system, the main account's spool also has a quota of files.
    """

    def __init__(self, directory: str | os.PathLike[str], *, release: str | None = None) -> None:
        super().__init__(
            directory,
            release=release,
            nodes=1,
            extra_conf=f"MaxArraySize={MAX_ARRAY_SIZE}",
            job_submit=(TEMPLATES / "strict-job_submit.lua").read_text(),
        )
        self._options = {"release": self.release}
        self._saved_spool = self.dir / "saved-spool"

    @functools.cached_property
    def sshd(self) -> Sshd:
        sshd = Sshd(self.dir / "ssh", self.env, certificate_seconds=_CERTIFICATE_SECONDS)
        sshd.on_new_account = self._enrol
        return sshd

    @property
    def spool(self) -> Path:
        return self.dir / "ssh/home/main/.hpc-broker"

    @property
    def has_quota(self) -> bool:
        return self.spool.is_mount()

    def _start(self) -> None:
        super()._start()
        if self.has_quota:
            return
        users.give(make_directory(self.spool), self.account.user)
        options = f"nr_inodes={SPOOL_FILES},size=64m,mode=700,uid={self.spool.stat().st_uid}"
        commands.run("mount", "-t", "tmpfs", "-o", options, "quota", self.spool, check=False)
        if self.has_quota and self._saved_spool.exists():
            commands.run("cp", "-a", f"{self._saved_spool}/.", self.spool)

    def stop(self) -> None:
        super().stop()
        if self.has_quota:  # Its files are only in memory, and must be there again after the next start.
            commands.run("rm", "-rf", self._saved_spool)
            commands.run("cp", "-a", self.spool, self._saved_spool)
            commands.run("umount", "--lazy", self.spool)

    def _start_accounting(self) -> None:
        super()._start_accounting()
        cap = ("sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={QUEUED_JOBS}")
        self._once("cap", lambda: self.admin(*cap))

    def _enrol(self, account: Account) -> None:
        super()._enrol(account)
        modules = make_directory(self.dir / "modulefiles")
        write(modules / "solver", _MODULE)
        with (account.home / ".profile").open("a") as profile:
            profile.write(f"{_FIND_MODULE}\nmodule use {modules}\n")
