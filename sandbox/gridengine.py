"""A Grid Engine cell whose one host is called `localhost`."""

import os
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path

from sandbox import commands, ports, users
from sandbox.account import Account
from sandbox.cluster import Cluster
from sandbox.server import make_directory, render, write

# We run the programs directly, because Debian's shell wrappers in /usr/bin are several times slower.
_PROGRAMS = Path("/usr/lib/gridengine")
_SHARE = Path("/usr/share/gridengine")

_SCHEDULER = {
    "schedule_interval": "0:0:1",
    "schedd_job_info": "true",
    "flush_submit_sec": "1",
    "flush_finish_sec": "1",
    "job_load_adjustments": "NONE",
    "max_reservation": "8",
}
_CONSUMABLES = "lic lic INT <= YES YES 0 0\ngpu gpu INT <= YES YES 0 0\n"


def _changed(text: str, changes: Mapping[str, object]) -> str:
    """A Grid Engine object, which is a `key value` pair per line, with some values replaced."""
    lines = text.replace("\\\n", "").splitlines()
    kept = [line for line in lines if line.strip() and line.split()[0] not in changes]
    return "\n".join([*kept, *(f"{key} {value}" for key, value in changes.items()), ""])


class GridEngine(Cluster):
    """`settings` replace those of the cell's global configuration."""

    scheduler = "sge"

    def __init__(
        self, directory: str | os.PathLike[str], *, slots: int = 64, settings: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(directory, slots=slots, settings=settings)
        self._settings = settings or {}
        self._slots = slots
        self._root = self.dir / "root"

    @property
    def env(self) -> dict[str, str]:
        return {
            "SGE_ROOT": str(self._root),
            "SGE_CELL": "default",
            "SGE_QMASTER_PORT": str(self._port("qmaster")),
            "SGE_EXECD_PORT": str(self._port("execd")),
            "PATH": f"{_PROGRAMS}:{commands.SYSTEM_PATH}",
        }

    def start_controller(self) -> None:
        self._launch("qmaster")
        self.daemons.wait(lambda: ports.is_listening(self._port("qmaster")), "qmaster")
        self.daemons.wait(lambda: not self.admin("qconf", "-sh", check=False).returncode, "qmaster")

    def stop_controller(self) -> None:
        self.daemons.stop_daemon("qmaster")

    def stop(self) -> None:
        commands.together(self.sshd.stop, super().stop)

    def _start(self) -> None:
        commands.together(self.sshd.start, self._build_preload, lambda: self._once("cell", self._create_cell))
        self.start_controller()
        self._once("configured", self._configure)
        self._launch("execd")
        self.account = self.sshd.account()
        self.daemons.wait(self._host_responds, "execd", "qmaster")

    def _launch(self, name: str) -> None:
        foreground = {"SGE_ND": "1"}
        self.daemons.launch(name, f"sge_{name}", env=self.env | self._preload | foreground)

    def _host_responds(self) -> bool:
        unknown = self.admin("qselect", "-qs", "u", check=False).stdout
        return "@" not in unknown and ports.is_listening(self._port("execd"))

    def _create_cell(self) -> None:
        for name in ("root", "spool"):
            shutil.rmtree(self.dir / name, ignore_errors=True)  # An interrupted start may leave it.
        for name in ("spool", "qmaster/job_scripts", "execd", "tmp"):
            make_directory(self.dir / name)
        common = make_directory(self._root / "default/common")
        for name in ("bin", "lib", "utilbin", "util"):
            (self._root / name).symlink_to(f"/var/lib/gridengine/{name}")
        write(common / "act_qmaster", "localhost\n")
        write(common / "host_aliases", f"localhost {socket.gethostname()}\n")
        admin = "none" if os.geteuid() == 0 else users.current()
        write(common / "bootstrap", render("sge-bootstrap", dir=self.dir, admin=admin))

        first_gid = 40000 + self._port("qmaster") % 25 * 1000
        settings = {
            "execd_spool_dir": self.dir / "execd",
            "mailer": "/bin/true",
            "administrator_mail": "none",
            "min_uid": 1,
            "min_gid": 1,
            "load_report_time": "00:00:02",
            "loglevel": "log_info",
            # Jobs must not inherit the preload. Cells may share a gid range, so killing by gid
            # could hit another cell's job.
            "execd_params": "INHERIT_ENV=false ENABLE_ADDGRP_KILL=false",
            "gid_range": f"{first_gid}-{first_gid + 999}",
            "reporting_params": "accounting=true reporting=false flush_time=00:00:15 "
            "accounting_flush_time=00:00:00 joblog=false sharelog=00:00:00",
            **self._settings,
        }
        defaults = (_SHARE / "default-configuration").read_text()
        configuration = write(self.dir / "global", _changed(defaults, settings))
        self.admin("spoolinit", "berkeleydb", "libspoolb", self.dir / "spool", "init")
        self.admin("spooldefaults", "configuration", configuration)
        self.admin("spooldefaults", "complexes", _SHARE / "util/resources/centry")
        self.admin("spooldefaults", "usersets", _SHARE / "util/resources/usersets")
        self.admin("spooldefaults", "managers", users.current())

    def _configure(self) -> None:
        if "localhost" not in self.admin("qconf", "-ss", check=False).stdout.split():
            self.admin("qconf", "-as", "localhost")
        self._load("-Msconf", _changed(self.admin("qconf", "-ssconf").stdout, _SCHEDULER))
        complexes = self.admin("qconf", "-sc").stdout
        if "\nlic " not in complexes:
            self._load("-Mc", complexes + _CONSUMABLES)
        self._add("e", "localhost", render("sge-host"))
        self._add("p", "smp", render("sge-pe", name="smp", rule="$pe_slots"))
        self._add("p", "mpi", render("sge-pe", name="mpi", rule="$fill_up"))
        self._add("prj", "proj1", render("sge-project"))
        self._add("ckpt", "ckpt1", render("sge-checkpoint", dir=self.dir))
        template = self.admin("qconf", "-sq").stdout
        queues = (("all.q", self._slots, "INFINITY"), ("short.q", 2, "00:10:00"))
        for order, (name, slots, time_limit) in enumerate(queues):
            settings = {
                "qname": name,
                "hostlist": "localhost",
                "seq_no": order * 10,
                "slots": slots,
                "h_rt": time_limit,
                "load_thresholds": "NONE",  # Otherwise a busy machine would close the queue.
                "pe_list": "smp mpi",
                "ckpt_list": "ckpt1",
                "tmpdir": self.dir / "tmp",  # Folders in it are named by job id, so cells cannot share it.
            }
            self._add("q", name, _changed(template, settings))

    def _add(self, kind: str, name: str, text: str) -> None:
        exists = not self.admin("qconf", f"-s{kind}", name, check=False).returncode
        self._load(f"-M{kind}" if exists else f"-A{kind}", text)

    def _load(self, option: str, text: str) -> None:
        self.admin("qconf", option, write(self.dir / "object", text))

    def _enrol(self, account: Account) -> None:
        members = self.admin("qconf", "-su", "arusers").stdout.replace(",", " ").split()
        if account.user not in members:
            self.admin("qconf", "-au", account.user, "arusers")
