"""A scheduler loses its jobs, and hands their ids to strangers: jobs that someone submits by hand."""

import re
import shutil
import time
from dataclasses import dataclass

from tests.faults.chaos.workload import TIMEOUT

# They use the broker's own login, so the scheduler would let the broker do anything to them.
_NOTES_SIGNALS = """#!/bin/sh
for name in HUP INT QUIT TERM USR1 USR2; do trap "echo $name >>$HOME/stranger-signals" "$name"; done
while :; do sleep 5; done
"""
_SUBMIT = {
    "slurm": "sbatch --parsable --job-name=stranger --output=/dev/null --time=600",
    "sge": "qsub -terse -N stranger -j y -o /dev/null -S /bin/sh -l h_rt=36000",
}
_OPTIONS = {
    "slurm": {"held": "--hold", "queued": "--begin=now+1day", "running": ""},
    "sge": {"held": "-h", "queued": "-a 206801010000", "running": ""},
}
_SHOWN = {
    "slurm": {
        "held": "PENDING JobHeldUser 10:00:00",
        "queued": "PENDING (BeginTime|None) 10:00:00",
        "running": r"RUNNING \S+ 10:00:00",
    },
    "sge": {"held": "hqw h_rt=36000", "queued": "qw h_rt=36000", "running": "r h_rt=36000"},
}


@dataclass
class Site:
    """One cluster, and the strangers that are in it now. All methods block."""

    cluster: object
    account: object

    def __post_init__(self):
        self._scheduler = self.cluster.scheduler
        self.strangers = {}  # the state that each should be in, by id

    def jobs(self):
        """The broker's id of each native job in the scheduler, as the name of its working directory."""
        if self._scheduler == "slurm":
            listing = self.cluster.admin("squeue", "--noheader", "--format=%F %Z").stdout
            rows = [line.split() for line in listing.splitlines()]
        else:
            listing = self.cluster.admin("qstat", "-j", "*", check=False).stdout
            rows = re.findall(r"(?ms)^job_number: +(\d+).*?^sge_o_workdir: +(\S+)", listing)
        return {int(id): folder.rpartition("/")[2] for id, folder in rows}

    def wipe(self, next_id):
        """Forget every job, and go on counting from `next_id`. Accounting stays, as it does at real sites."""
        cluster = self.cluster
        if self._scheduler == "slurm":
            cluster.stop_controller()
            shutil.rmtree(cluster.dir / "state")
            (cluster.dir / "state").mkdir()
            conf = re.sub(r"(?m)^FirstJobId=.*\n", "", cluster.conf.read_text())
            cluster.conf.write_text(f"{conf}FirstJobId={next_id}\n")
            cluster.start_controller()
            # The nodes kill what the controller no longer knows.
            wait(lambda: not list(cluster.dir.glob("spool/*/job[0-9]*")), "the nodes to be empty")
            # If a job ended while the controller was down, its node still counts that id as running. It would
            # refuse the next job with the id, and Slurm would hold that job for ever.
            cluster.reset_nodes()
        else:
            cluster.admin("qdel", "-u", "*", check=False)
            wait(lambda: not self.jobs(), "the host to be empty")
            cluster.stop_controller()
            (cluster.dir / "qmaster/jobseqnum").write_text(f"{next_id - 1}\n")
            cluster.start_controller()
        # Earlier strangers may have noted the signal with which they were dismissed.
        self.account.run("rm -f stranger-signals", check=True)

    def admit(self, state):
        """Submit a stranger that will stay in this state, and return its id."""
        line = f"{_SUBMIT[self._scheduler]} {_OPTIONS[self._scheduler][state]}"
        id = int(self.account.run(line, _NOTES_SIGNALS, check=True).stdout)
        self.strangers[id] = state
        return id

    def dismiss(self):
        """Remove the strangers, and return every sign that something was done to one."""
        if not self.strangers:
            return []
        # One that should run may not have had its turn yet.
        wait(lambda: not self._changed(), None, 60)
        found = self._changed()
        if signals := self.account.run("cat stranger-signals").stdout.split():
            found.append(f"strangers got the signals {signals}")
        remove = "scancel --full --signal=KILL" if self._scheduler == "slurm" else "qdel"
        self.account.run(f"rm -f stranger-signals; {remove} {' '.join(map(str, self.strangers))}")
        self.strangers = {}
        return [f"{self._scheduler}: {sign}" for sign in found]

    def _changed(self):
        if self._scheduler == "slurm":
            listing = self.cluster.admin("squeue", "--noheader", "--name=stranger", "--format=%i %T %r %l")
            shown = dict(line.split(" ", 1) for line in listing.stdout.splitlines())
        else:
            listing = self.cluster.admin("qstat", "-u", "*", "-r")
            rows = re.findall(r"(?ms)^ *(\d+) \S+ stranger +\S+ +(\S+).*?(h_rt=\d+)", listing.stdout)
            shown = {id: f"{state} {limit}" for id, state, limit in rows}
        return [
            f"stranger {id} was left {state}, and is now {now}"
            for id, state in self.strangers.items()
            if not re.fullmatch(_SHOWN[self._scheduler][state], now := shown.get(str(id), "gone"))
        ]


def wait(condition, what, seconds=TIMEOUT):
    """With no `what`, running out of time is no failure."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            assert not what, f"waited {seconds} s in vain for {what}"
            return
        time.sleep(0.2)
