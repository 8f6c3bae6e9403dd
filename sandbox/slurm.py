"""A Slurm cluster of several nodes on this host, with or without accounting."""

import functools
import os
import re
import shlex
import shutil
import socket

from sandbox import commands, ports, slurm_releases, users
from sandbox.account import Account
from sandbox.cluster import Cluster
from sandbox.commands import SandboxError
from sandbox.server import make_directory, render, write

_MAX_SOCKET_PATH = 107
_NOTHING_NEW = re.compile("Nothing (new )?added|Already existing|already exists|Data has not changed")
_ACCOUNTING_SETUP = (
    "qos high Priority=100",
    "qos tiny MaxSubmitJobsPerUser=2 MaxWall=00:10:00 MaxTRESPerJob=cpu=4 Flags=DenyOnLimit",
    "account physics,chem",
)


def _extended(conf: str, extra: str) -> str:
    """The extra lines replace settings of the same name, since Slurm complains of one that is given twice."""

    def name(line: str) -> str:
        return line.partition(" " if line.startswith(("NodeName", "PartitionName")) else "=")[0]

    replaced = set(map(name, extra.splitlines())) - {""}
    kept = [line for line in conf.splitlines() if name(line) not in replaced]
    return "\n".join([*kept, extra, ""])


class Slurm(Cluster):
    """`release` is "system", "24.11" or "26.05". SANDBOX_SLURM sets its default.

    `extra_conf` and `extra_dbd_conf` are lines for slurm.conf and slurmdbd.conf.
    `job_submit` is a site's filter, in Lua.
    """

    scheduler = "slurm"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        release: str | None = None,
        accounting: bool = True,
        nodes: int = 3,
        cpus: int = 64,
        min_job_age: int = 300,
        extra_conf: str = "",
        extra_dbd_conf: str = "",
        job_submit: str = "",
    ) -> None:
        self.release = slurm_releases.choose(release)
        super().__init__(
            directory,
            release=self.release,
            accounting=accounting,
            nodes=nodes,
            cpus=cpus,
            min_job_age=min_job_age,
            extra_conf=extra_conf,
            extra_dbd_conf=extra_dbd_conf,
            job_submit=job_submit,
        )
        self.accounting = accounting
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.conf = self.dir / "slurm.conf"
        self._programs = self.dir / "programs"
        self._unpacked = self.release != slurm_releases.SYSTEM
        self._cpus = cpus
        self._min_job_age = min_job_age
        self._extra_conf = extra_conf
        self._extra_dbd_conf = extra_dbd_conf
        self._job_submit = job_submit
        self._munge_socket = self.dir / "munge.sock"
        self._db_socket = self.dir / "db.sock"
        if len(bytes(self._munge_socket)) > _MAX_SOCKET_PATH:
            raise SandboxError(f"{self.dir} is too long a path to hold a Unix socket")

    @property
    def env(self) -> dict[str, str]:
        return {"SLURM_CONF": str(self.conf), "PATH": f"{self.dir}/bin:{self._path}"}

    @property
    def _path(self) -> str:
        return f"{self._programs}/bin:{commands.SYSTEM_PATH}" if self._unpacked else commands.SYSTEM_PATH

    def start_controller(self) -> None:
        self.daemons.launch("slurmctld", "slurmctld", "-D", env=self.env | self._preload)
        # A client that finds the port closed sleeps for a second or more before it retries.
        self.daemons.wait(lambda: ports.is_listening(self._port("slurmctld")), "slurmctld")
        self.daemons.wait(lambda: not self.admin("sinfo", check=False).returncode, "slurmctld")

    def stop_controller(self) -> None:
        self.daemons.stop_daemon("slurmctld")

    def reset_nodes(self) -> None:
        """Restart every node's daemon with no memory of earlier jobs. Anything that still runs is ended."""
        self.daemons.stop(*self._slurmds)
        shutil.rmtree(self.dir / "spool")
        self._start_nodes()

    def stop(self) -> None:
        # The order matters: slurmctld saves its state through slurmdbd, which needs its database.
        self.sshd.stop()
        self.daemons.stop("slurmctld", *self._slurmds)
        self.daemons.stop("slurmdbd")
        super().stop()

    @property
    def _slurmds(self) -> list[str]:
        return [f"slurmd-{node}" for node in self.nodes]

    def _start(self) -> None:
        if self._unpacked:
            self._once("programs", lambda: slurm_releases.install(self.release, self._programs))
        self._write_config()
        first = [self.sshd.start, self._start_munge, self._build_preload]
        commands.together(*first, *([self._start_database] if self.accounting else []))
        if self.accounting:
            self._start_accounting()
        self.start_controller()
        self._start_nodes()
        self.account = self.sshd.account()

    def _start_nodes(self) -> None:
        stepd = ["-d", f"{self._programs}/bin/slurmstepd"] if self._unpacked else []
        for node, name in zip(self.nodes, self._slurmds, strict=True):
            make_directory(self.dir / "spool" / node)
            self.daemons.launch(name, "slurmd", "-D", "-N", node, *stepd, env=self.env | self._preload)
        self.daemons.wait(self._nodes_respond, "slurmctld", *self._slurmds)

    def _nodes_respond(self) -> bool:
        states = self.admin("sinfo", "-hN", "-o", "%t", check=False).stdout.split()
        listening = all(ports.is_listening(self._port(name)) for name in self._slurmds)
        return listening and bool(states) and not any("unk" in s or "*" in s for s in states)

    def _write_config(self) -> None:
        common = {
            "dir": self.dir,
            "host": socket.gethostname().partition(".")[0],
            "user": users.current(),
        }
        sockets = 1 if self._cpus % 2 else 2
        nodes = [
            f"NodeName={node} NodeHostname={common['host']} NodeAddr={ports.HOST} "
            f"Port={self._port(name)} Sockets={sockets} CoresPerSocket={self._cpus // sockets} "
            "ThreadsPerCore=1 RealMemory=256000 TmpDisk=10000"
            for node, name in zip(self.nodes, self._slurmds, strict=True)
        ]
        nodes[0] += " Gres=gpu:2,mps:200,craynetwork:4 Features=fast"
        plugins = f"PluginDir={self._programs}/lib/slurm-wlm\n" if self._unpacked else ""
        conf = plugins + render(
            "slurm.conf",
            port=self._port("slurmctld"),
            min_job_age=self._min_job_age,
            nodes="\n".join(nodes),
            **common,
        )
        if self.accounting:
            port = self._port("slurmdbd")
            conf += render("slurm-accounting.conf", port=port, **common)
            dbd_conf = plugins + render("slurmdbd.conf", port=port, **common)
            write(self.dir / "slurmdbd.conf", _extended(dbd_conf, self._extra_dbd_conf), 0o600)
        if self._job_submit:
            conf += "JobSubmitPlugins=lua\n"
            write(self.dir / "job_submit.lua", self._job_submit)
        write(self.conf, _extended(conf, self._extra_conf))
        write(self.dir / "gres.conf", render("gres.conf"))
        if slurm_releases.version(self.release) >= "24.05":
            write(self.dir / "cgroup.conf", "CgroupPlugin=disabled\n")
        make_directory(self.dir / "state")
        # srun listens too, on the host name's address, which need not be 127.0.0.1.
        real = commands.program("srun", {"PATH": self._path})
        srun = ["env", f"LD_PRELOAD={self._preload['LD_PRELOAD']}", real]
        wrapper = f'#!/bin/sh\nexec {shlex.join(srun)} "$@"\n'
        write(make_directory(self.dir / "bin") / "srun", wrapper, 0o755)

    def _start_munge(self) -> None:
        self._secret("munge")
        self.daemons.launch(
            "munged",
            *("munged", "--foreground", "--force"),
            f"--socket={self._munge_socket}",
            f"--key-file={self.dir}/munge.secret",
            f"--pid-file={self.dir}/munged.pid",
            f"--seed-file={self.dir}/munge.seed",
        )
        probe = ("munge", "--no-input", f"--socket={self._munge_socket}")
        self.daemons.wait(lambda: not commands.run(*probe, check=False).returncode, "munged")

    def _start_database(self) -> None:
        user, data = users.current(), self.dir / "db"
        options = (
            "--no-defaults",
            f"--datadir={data}",
            f"--tmpdir={make_directory(self.dir / 'db-tmp')}",
            f"--user={user}",
            "--innodb-log-file-size=16M",
            "--innodb-flush-log-at-trx-commit=0",
            "--debug-no-sync",
        )

        def install() -> None:
            shutil.rmtree(data, ignore_errors=True)  # An interrupted first start may leave it.
            owner = f"--auth-root-socket-user={user}"
            commands.run("mariadb-install-db", *options, "--skip-test-db", owner)

        self._once("database", install)
        self.daemons.launch(
            "mariadbd",
            *("mariadbd", *options, "--skip-networking", f"--socket={self._db_socket}"),
            "--innodb-lock-wait-timeout=900",
        )
        # slurmdbd would create the database itself, but newer client libraries fail on the way it reconnects.
        create = "create database if not exists slurm_acct_db"
        probe = ("mariadb", "--no-defaults", "-S", self._db_socket, "-u", user, "-e", create)
        self.daemons.wait(lambda: not commands.run(*probe, check=False).returncode, "mariadbd")

    def _start_accounting(self) -> None:
        env = self.env | self._preload | {"MYSQL_UNIX_PORT": str(self._db_socket)}
        self.daemons.launch("slurmdbd", "slurmdbd", "-D", env=env)
        self.daemons.wait(lambda: ports.is_listening(self._port("slurmdbd")), "slurmdbd")
        for number, entity in enumerate(("cluster lab", *_ACCOUNTING_SETUP)):
            self._once(f"accounting-{number}", functools.partial(self._add, entity))

    def _add(self, entity: str) -> None:
        result = self.admin("sacctmgr", "-i", "add", *entity.split(), check=False)
        # Without root, all the sandbox's logins are one Slurm user, who may have been added already.
        if result.returncode and not _NOTHING_NEW.search(result.stdout + result.stderr):
            raise SandboxError(f"sacctmgr add {entity}: {result.stdout}{result.stderr}")

    def _enrol(self, account: Account) -> None:
        if not self.accounting:
            return
        self._add(
            f"user {account.user} Account=physics,chem DefaultAccount=physics "
            "QOS=normal,high,tiny DefaultQOS=normal"
        )
        # The controller hears of the user a moment later.
        query = ("scontrol", "show", "assoc_mgr", "flags=assoc", f"users={account.user}")
        self.daemons.wait(lambda: f"UserName={account.user}(" in self.admin(*query).stdout, "slurmctld")
