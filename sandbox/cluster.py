"""What the schedulers share: an sshd in front, accounts, and an administrator's commands."""

import functools
import subprocess
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from sandbox import commands
from sandbox.account import Account
from sandbox.server import TEMPLATES, Server
from sandbox.sshd import Sshd


class Cluster(Server):
    scheduler: ClassVar[str]

    @property
    @abstractmethod
    def env(self) -> Mapping[str, str]:
        """What the scheduler's commands need to find this cluster."""

    @functools.cached_property
    def sshd(self) -> Sshd:
        sshd = Sshd(self.dir / "ssh", self.env)
        sshd.on_new_account = self._enrol
        return sshd

    @functools.cached_property
    def account(self) -> Account:
        """The main login. `sshd.account(name)` makes more, with the same rights."""
        return self.sshd.account()

    @property
    def pids(self) -> dict[str, int]:
        return super().pids | self.sshd.pids

    @property
    def all_pids(self) -> list[int]:
        return super().all_pids + self.sshd.all_pids

    def admin(
        self, *argv: str | Path, stdin: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return commands.run(*argv, env=self.env, stdin=stdin, check=check)

    def cluster_config(self, account: Account | None = None) -> dict[str, Any]:
        """This cluster's `[clusters.NAME]` table."""
        return {"scheduler": self.scheduler} | self.sshd.login_settings(account or self.account)

    def detach(self) -> None:
        super().detach()
        self.sshd.detach()

    @abstractmethod
    def start_controller(self) -> None: ...

    @abstractmethod
    def stop_controller(self) -> None:
        """Stop only the scheduler's controller. Running jobs and logins are not affected."""

    @abstractmethod
    def _enrol(self, account: Account) -> None:
        """Give a new account its rights in the running scheduler."""

    @property
    def _preload(self) -> dict[str, str]:
        return {
            "LD_PRELOAD": str(self.dir / "preload.so"),
            "SANDBOX_HOMES": str(self.sshd.homes_by_user),
        }

    def _build_preload(self) -> None:
        argv = ("cc", "-shared", "-fPIC", "-o", self.dir / "preload.so", TEMPLATES / "preload.c")
        self._once("preload", lambda: commands.run(*argv, "-ldl"))
