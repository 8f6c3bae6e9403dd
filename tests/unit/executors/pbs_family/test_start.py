"""Where a script's output goes. The expected names and modes are those that a plain qsub gave."""

import stat
import subprocess
from pathlib import Path

import pytest

from broker.executors import launch_plan
from broker.executors.interface import TAG_LENGTH
from broker.messages.job import Array, Job
from broker.spool import launch
from broker.ssh.shell import remote_file
from tests.unit.executors.recorder import executor

PLAIN = {"PBS_JOBID": "7.head"}
TASK = {"PBS_JOBID": "7[2].head", "PBS_ARRAY_INDEX": "2", "PBS_ARRAYID": "2"}


def run(home, scheduler, directives, variables, log_mode=0o600):
    """Run the wrapper as a node would, and return the files that appear in `logs`."""
    folder, own = home / "jobs/uid", executor(scheduler)
    for path in (folder, home / "inbox", home / "logs"):
        path.mkdir(parents=True)
    script = f'#!/bin/sh\n#PBS -N a:b {directives}\necho "$PBS_JOBNAME"'
    job = Job(script=script, array=Array(end=3) if variables is TASK else None)
    place = launch_plan.JobLocation(
        job_id="j",
        tag="t-".ljust(TAG_LENGTH, "0"),
        folder=str(folder),
        default_workdir=str(home),
        absolute=str,
    )
    (folder / "script.1").write_text(script)
    (folder / "launch.1").write_text(launch.launch_file(launch_plan.plan(own, job, place), own.job_shell, 1))
    (home / "wrapper.sh").write_text(remote_file("spool/scripts/wrapper.sh"))
    log = home / "log" if log_mode else Path("/dev/null")
    with log.open("w") as output:
        if log_mode:
            log.chmod(log_mode)
        argv, env = ["sh", "wrapper.sh", folder, "1"], {"PATH": "/usr/bin:/bin", **variables}
        subprocess.run(argv, cwd=home, env=env, stdout=output, umask=0o022, check=True, timeout=30)
    return sorted((home / "logs").iterdir())


@pytest.mark.parametrize(
    ("scheduler", "directives", "variables", "names"),
    [
        ("pbs", "-o logs/ -e logs", PLAIN, ["7.head.ER", "7.head.OU"]),
        ("pbs", "-o logs/ -e logs", TASK, ["7[2].head.ER", "7[2].head.OU"]),
        ("pbs", "-j oe -o logs", PLAIN, ["7.head.OU"]),
        ("torque", "-o logs/ -e logs", PLAIN, ["a:b.e7", "a:b.o7"]),
        ("torque", "-o logs/ -e logs", TASK, ["a:b.e7-2", "a:b.o7-2"]),
        ("torque", "-j oe -o logs/$PBS_JOBID.out", TASK, ["7[2].head.out-2"]),
    ],
)
def test_output_files_have_the_schedulers_names(tmp_path, scheduler, directives, variables, names):
    assert [file.name for file in run(tmp_path, scheduler, directives, variables)] == names


@pytest.mark.parametrize(("log_mode", "mode"), [(0o600, 0o600), (0o664, 0o664), (None, 0o600)])
def test_output_files_have_the_mode_of_the_schedulers_own(tmp_path, log_mode, mode):
    files = run(tmp_path, "pbs", "-o logs/out -e logs/err", PLAIN, log_mode)

    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [mode] * 2


def test_on_torque_a_script_sees_the_name_that_it_gave(tmp_path):
    (file,) = run(tmp_path, "torque", "-j oe -o logs/out", TASK)

    assert file.read_text() == "a:b-2\n"
