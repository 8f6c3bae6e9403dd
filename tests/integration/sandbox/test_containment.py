import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sandbox import Sandbox, SandboxError, keeper, ports
from sandbox.server import Server
from sandbox.sshd import Sshd

# Leaves its session, its parent and its environment, and ignores polite signals.
ESCAPE = "(trap '' TERM HUP; env -i setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $! >escaped)"


@pytest.fixture
def box():
    with Sandbox.temporary({"slurm": {"accounting": False, "nodes": 1}}) as box:
        yield box


def alive(pid):
    return keeper.parent_of(pid) is not None


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def listening_addresses(pids):
    lines = subprocess.check_output(["ss", "-Hltunp"], text=True).splitlines()
    ours = [line for line in lines if set(map(int, re.findall(r"pid=(\d+)", line))) & set(pids)]
    return {line.split()[4].rpartition(":")[0] for line in ours}


@pytest.mark.parametrize(("component", "submit"), [("slurm", "sbatch"), ("gridengine", "qsub")])
def test_a_cluster_stays_on_loopback_and_stops_with_all_its_jobs(box, component, submit):
    cluster = getattr(box, component)
    cluster.account.run(submit, f"#!/bin/sh\n#$ -S /bin/sh\n{ESCAPE}\nsleep 600\n", check=True)
    record = cluster.account.home / "escaped"
    escaped = int(eventually(lambda: record.exists() and record.read_text()))
    started = cluster.all_pids
    assert escaped in started
    assert listening_addresses(started) == {"127.0.0.1"}

    cluster.stop()
    assert [pid for pid in started if alive(pid)] == []


def test_stopping_one_server_spares_another_and_a_restart_keeps_the_port(box):
    with Sshd(box.dir / "a") as first, Sshd(box.dir / "b") as second:
        first.stop()
        assert not ports.is_listening(first.port)
        assert ports.is_listening(second.port)
        with Sshd.attach(first.dir):
            assert ports.is_listening(first.port)


def test_a_stale_record_never_kills_the_process_that_now_has_its_pid(box):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        with Sshd(box.dir / "ssh") as sshd:
            (sshd.dir / "keepers" / f"sshd.{bystander.pid}").write_text(str(bystander.pid))
        assert bystander.poll() is None


def test_a_failed_start_says_why_and_leaves_nothing_running(box):
    class Broken(Server):
        def _start(self):
            self.daemons.launch("fine", "sleep", "600")
            self.first = self.pids["fine"]
            self.daemons.launch("broken", "sh", "-c", "echo no licence")
            self.daemons.wait(lambda: False, "broken")

    server = Broken(box.dir / "broken")
    with pytest.raises(SandboxError, match="no licence"):
        server.start()
    assert not alive(server.first)


def test_servers_end_when_their_owner_is_killed(box):
    code = (
        "import sys; from sandbox.sshd import Sshd; print(Sshd(sys.argv[1]).start().pid, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, box.dir / "ssh"],
        cwd=Path(keeper.__file__).parent.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as owner:
        pid = int(owner.stdout.readline())
        its_keeper = keeper.parent_of(pid)
        assert its_keeper is not None
        owner.kill()
    # The keeper goes last. Until then a child of sshd may still write in the folder.
    eventually(lambda: not alive(its_keeper))
    assert not alive(pid)
