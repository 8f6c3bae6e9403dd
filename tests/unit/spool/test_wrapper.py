"""The real wrapper, under both common shells."""

import asyncio
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import Signals

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.config import Cluster
from broker.executors import launch_plan
from broker.executors.interface import TAG_LENGTH
from broker.executors.registry import executor_for
from broker.messages.job import Job
from broker.spool import launch, records
from broker.ssh.shell import remote_file

pytestmark = pytest.mark.side_by_side("run_in_thread")

SLURM = executor_for(Cluster(scheduler="slurm", host="unused"))
PIECES = st.sampled_from([*"'\"`\\$!*?~#%{},;&|<> =-\t", "$(touch pwned)", "${HOME}", "{index}", "é世"])
CHARACTERS = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="/.")
text = st.lists(PIECES | CHARACTERS | st.sampled_from("\n\r\x1f\x01\x7f/"), max_size=12).map("".join)
file_name = st.lists(PIECES | CHARACTERS, max_size=8).map(lambda pieces: "f" + "".join(pieces))


SHELLS = {"dash": ["dash"], "bash": ["bash", "--posix", "-p"]}


def run(shell, home, job, executor=SLURM, index=0, nodes=1):
    """Returns the job's exit record."""
    folder = home / "jobs/uid"
    for path in (folder, home / "inbox", home / job.workdir):
        path.mkdir(parents=True, exist_ok=True)
    place = launch_plan.JobLocation(
        job_id="j",
        tag="t-".ljust(TAG_LENGTH, "0"),
        folder=str(folder),
        default_workdir="",
        absolute=lambda path: f"{home}/{path}",
    )
    (folder / "script.1").write_text(job.script)
    (folder / "launch.1").write_bytes(
        launch.launch_file(launch_plan.plan(executor, job, place), SLURM.job_shell, 1).encode()
    )
    (home / "wrapper.sh").write_text(remote_file("spool/scripts/wrapper.sh"))
    env = {"PATH": f"{home}/bin:/usr/bin:/bin", "SLURM_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(index)}
    env["SLURM_JOB_NUM_NODES"] = str(nodes)
    # As a scheduler starts it: a shell cannot trap a signal that it was started ignoring.
    argv = ["env", "--default-signal", *SHELLS[shell], "wrapper.sh", folder, "1"]
    with subprocess.Popen(argv, cwd=home, env=env, start_new_session=True) as wrapper:
        try:
            status = wrapper.wait(30)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(wrapper.pid, Signals.SIGKILL)
    (end,) = [
        note.exit for file in (home / "inbox").iterdir() if (note := records.wrapper_record(file.name)).exit
    ]
    assert end.code == status
    return end


@pytest.fixture(scope="module")
def run_in_thread(tmp_path_factory):
    """For tests in which the wrapper waits for seconds. It runs a script, and returns its exit record."""

    def start(shell, script):
        job = Job(script=script, workdir="work")
        return asyncio.to_thread(run, shell, tmp_path_factory.mktemp("home"), job)

    return start


@settings(max_examples=40)
@given(name=text, value=text, args=st.lists(text, max_size=3), workdir=file_name, stdout=file_name)
def test_text_stays_text(name, value, args, workdir, stdout):
    script = '#!/bin/sh\nprintf "%s\\0" "$HPC_JOB_NAME" "$V" "$PWD" "$@"'
    job = Job(script=script, name=name, env={"V": value}, args=args, workdir=workdir, stdout=stdout)

    def check(shell):
        (home := Path(directory, shell)).mkdir()
        assert run(shell, home, job).clean
        printed = (home / workdir / stdout).read_bytes().decode().split("\0")[:-1]
        assert printed == [name or "j", value, f"{home}/{workdir}", *args]
        assert not list(home.rglob("pwned"))

    # The wrapper mostly waits, so the shells run side by side.
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        list(pool.map(check, SHELLS))


# The wrapper leads the script's process group.
TO_THE_WRAPPER = 'read -r _ _ _ _ group _ </proc/$$/stat; kill -{} "$group"'
TO_EVERY_PROCESS = "kill -{} 0"
MOMENTS = {"alone": "", "signalled": TO_THE_WRAPPER.format("USR1"), "all": TO_EVERY_PROCESS.format("USR1")}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("shell", SHELLS)
def test_the_end_is_exact_even_if_a_signal_comes_with_it(tmp_path, shell, moment):
    endings = {f"exit {code}": (code, False) for code in (0, 3, 137, 139, 143)}
    endings |= {f"kill -{number} $$": (128 + number, True) for number in (9, 11, 15)}

    def end(ending):
        script = f"#!/bin/sh\nulimit -c 0; trap '' USR1\n{MOMENTS[moment]}\n{ending}\n"
        found = run(shell, Path(tempfile.mkdtemp(dir=tmp_path)), Job(script=script, workdir="work"))
        return found.code, found.killed

    # Side by side and several times, since it takes a wrapper that is slow to get the processor.
    with ThreadPoolExecutor(len(endings)) as pool:
        assert list(pool.map(end, [*endings] * 4)) == [*endings.values()] * 4


@pytest.mark.parametrize("sender", [TO_THE_WRAPPER, TO_EVERY_PROCESS], ids=["wrapper", "all"])
@pytest.mark.parametrize("shell", SHELLS)
def test_each_signal_reaches_the_script(tmp_path, shell, sender):
    names = ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "XCPU"]

    def end(name):
        script = f"#!/bin/sh\nulimit -c 0\n{sender.format(name)}\nexec sleep 20\n"
        found = run(shell, tmp_path / name, Job(script=script, workdir="work"))
        return found.code, found.killed

    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(end, names)) == [(128 + Signals[f"SIG{name}"], True) for name in names]


@pytest.mark.parametrize("shell", SHELLS)
def test_a_cancelled_job_ends_before_slurm_starts_to_look_at_it_less_often(tmp_path, shell):
    # This `sleep` notes each short pause, and makes it last until the script's keeper has ended. So the
    # pauses do not depend on how busy the machine is.
    (tmp_path / "bin").mkdir()
    pauses, keeper = tmp_path / "pauses", tmp_path / "work/keeper"
    (sleep := tmp_path / "bin/sleep").write_text(
        f'#!/bin/sh\ncase $1 in 0.*) echo "$1" >>{pauses} ;; *) exec /bin/sleep "$@" ;; esac\n'
        f'while kill -0 "$(cat {keeper})"; do /bin/sleep 0.01; done\n'
    )
    sleep.chmod(0o755)
    pauses.touch()
    script = f"#!/bin/sh\necho $PPID >keeper\n{TO_EVERY_PROCESS.format('TERM')}\n"
    found = run(shell, tmp_path, Job(script=script, workdir="work"))
    assert (found.code, found.told_to_stop) == (143, True)
    assert sum(map(float, pauses.read_text().split())) < 0.1


# A process that is stopped gets the signal together with the CONT, as one that is slow to wake does. The
# script first waits until the wrapper sleeps in its `wait`, which is where bash would lose one of the two.
TOGETHER_WITH_CONT = """#!/bin/sh
read -r _ _ _ _ group _ </proc/$$/stat
until grep -q 'State:.S' /proc/$group/status; do sleep 0.01; done
kill -STOP $group
until grep -q 'State:.T' /proc/$group/status; do sleep 0.01; done
trap 'exit 0' {signal}
kill -{signal} $group; kill -CONT $group
for _ in $(seq 50); do sleep 0.1; done; exit 3
"""


@pytest.mark.parametrize("signal", ["TERM", "USR1"])
@pytest.mark.parametrize("shell", SHELLS)
async def test_a_signal_that_comes_together_with_cont_is_not_lost(run_in_thread, shell, signal):
    found = await run_in_thread(shell, TOGETHER_WITH_CONT.format(signal=signal))
    assert (found.code, found.told_to_stop) == (0, signal == "TERM")


def test_no_code_that_runs_under_traps_has_a_substitution_during_which_bash_loses_signals():
    """The moment is too short for a test to hit, so this reads the code from the first trap of a signal."""
    wrapper = remote_file("spool/scripts/wrapper.sh")
    functions = dict(re.findall(r"^(hb_\w+)\(\) {$(.*?)^}", wrapper, re.MULTILINE | re.DOTALL))
    reached = [wrapper[wrapper.index("for hb_signal in") :]]
    for code in reached:
        reached += [functions.pop(name) for name in set(re.findall(r"hb_\w+", code)) & functions.keys()]
    assert "hb_read_clock" not in functions
    assert not re.findall(r"^(?!\s*#).*\$\([^(].*", "\n".join(reached), re.MULTILINE)


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("shell", SHELLS)
async def test_a_stop_that_reaches_the_wrapper_after_the_script_has_ended_counts(run_in_thread, shell, code):
    # Slurm's order: CONT to all, then TERM from the deepest process up. This one is slow about it.
    last = f"while kill -0 $PPID; do sleep 0.05; done; sleep 0.5; {TO_EVERY_PROCESS.format('TERM')}"
    script = f"#!/bin/sh\ntrap 'exit {code}' TERM; kill -CONT 0\n({last}) &\nkill -TERM $$\n"
    found = await run_in_thread(shell, script)
    assert (found.code, found.killed, found.told_to_stop) == (code, False, True)


@pytest.mark.parametrize("shell", SHELLS)
def test_where_no_warning_is_certain_an_end_leaves_a_stop_time_to_reach_the_wrapper(tmp_path, shell):
    assert run(shell, tmp_path, Job(script="echo >ended", workdir="work"), nodes=2).clean
    recorded = max(file.stat().st_ctime for file in (tmp_path / "inbox").iterdir())
    assert recorded - (tmp_path / "work/ended").stat().st_mtime > 0.15


@pytest.mark.parametrize("shell", SHELLS)
def test_a_script_that_was_only_partly_written_never_runs(tmp_path, shell, monkeypatch):
    scripts = ["echo >ran\n# and more", "echo >ran # 世界\n", "echo >ran\n" + "#" * 5000]
    for number, script in enumerate(scripts):
        assert run(shell, tmp_path / f"whole{number}", Job(script=script, workdir="work")).clean
    real = Path.write_text
    monkeypatch.setattr(Path, "write_text", lambda file, text: real(file, text[:-1]))
    for number, script in enumerate(scripts):
        end = run(shell, tmp_path / f"cut{number}", Job(script=script, workdir="work"))
        assert "incomplete" in end.launch_error
        assert not (tmp_path / f"cut{number}/work/ran").exists()


@pytest.mark.parametrize("padding", ["", " # 世界", "#" * 5000], ids=["short", "not ASCII", "long"])
@pytest.mark.parametrize("shell", SHELLS)
def test_the_script_is_executable_and_has_replaced_the_batch_script(tmp_path, shell, padding):
    (folder := tmp_path / "jobs/uid").mkdir(parents=True)
    (folder / "try.1").write_text("uid end\n")
    (folder / "script.1.sh").write_text("the batch script\n" * 50)
    script = f'test -x "$0" && cmp "$0" "$0.sh" \\\n\n {padding}\n\n'
    assert run(shell, tmp_path, Job(script=script, workdir="work")).clean


@pytest.mark.parametrize("shell", SHELLS)
async def test_a_job_that_was_resumed_ends_cleanly(run_in_thread, shell):
    assert (await run_in_thread(shell, "kill -CONT 0")).clean


@pytest.mark.parametrize("shell", SHELLS)
def test_the_exit_code_survives_a_report_that_cannot_be_written(tmp_path, shell):
    (tmp_path / "jobs/uid").mkdir(parents=True)
    (tmp_path / "jobs/uid/report.1").symlink_to("absent/report")
    assert run(shell, tmp_path, Job(script="exit 3", workdir="work")).code == 3
