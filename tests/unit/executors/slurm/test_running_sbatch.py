"""A batch gets sbatch's own status and errors in every shell, and sbatch never gets to ask a second time."""

import subprocess

import pytest

from broker.executors.slurm.executor import Slurm
from broker.ssh.shell import remote_code

FULL = "sbatch: error: Slurm job queue full, sleeping and retrying"
HURRY = "sleep 0.05; kill -URG $BATCH; sleep 0.05"
CASES = {
    "accepted": ("echo 7", "0", "", "7\n"),
    "warned": ("printf %s ' a \\b' >&2; echo 7", "0", " a \\b", "7\n"),
    "refused": ("printf 'one\\n\\ntwo' >&2; exit 1", "1", "one\ntwo", ""),
    "killed": ("kill -9 $$", "137", "", ""),
    "hurried": ("kill -URG $BATCH; echo one >&2; kill -URG $BATCH; exit 1", "1", "one", ""),
    "hurried twice": (f"{HURRY}; {HURRY}; echo one >&2; exit 1", "1", "one", ""),
    "hurried, then stopped": (f"{HURRY}; {HURRY}; echo '{FULL}' >&2; exec sleep 99", "75", FULL, ""),
    "hurried at the end": ("exec 2>&-; sleep 0.1; kill -URG $BATCH; sleep 0.1; echo 7", "0", "", "7\n"),
    "stopped late": (f"echo 101.00 0 >uptime; echo '{FULL}' >&2; exec sleep 99", "143", FULL, ""),
    "stopped in time": (f"echo '{FULL}' >&2; exec sleep 99", "75", FULL, ""),
    "stopped in a wrapper": (f"sh -c \"echo '{FULL}' >&2; exec sleep 99\" & wait", "75", FULL, ""),
}


@pytest.mark.parametrize("shell", ["bash -p", "bash --posix -p", "dash"])
@pytest.mark.parametrize(("command", "status", "errors", "output"), CASES.values(), ids=CASES)
def test_the_result_is_the_same_in_every_shell(tmp_path, shell, command, status, errors, output):
    script = f"""{Slurm.submit_prelude}{remote_code("spool/scripts/submit.sh")}
        export BATCH=$$
        hb_workdir=. hb_claim=claim
        "${{hb_run_submit:-run_submit}}" sh -c "$1"
        printf '%s %s' "$hb_status" "$hb_errors"
    """
    # The clock moves only if the command moves it, so that a busy machine makes no stop late.
    (tmp_path / "uptime").write_text("100.00 0\n")
    argv = [*shell.split(), "-c", script.replace("/proc/uptime", "uptime"), "sh", command]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=30, check=True)
    assert done.stdout == f"{status} {errors}"
    assert (tmp_path / "claim").read_text() == output


@pytest.mark.parametrize("shell", ["bash -p", "dash"])
def test_no_status_is_lost_or_given_to_the_next_job(tmp_path, shell):
    script = f"""{Slurm.submit_prelude}{remote_code("spool/scripts/submit.sh")}
        hb_workdir=. hb_claim=claim
        for _ in $(seq 150); do
            for command in true false; do
                "$hb_run_submit" "$command"
                printf %s "$hb_status"
            done
        done
    """
    assert subprocess.check_output([*shell.split(), "-c", script], cwd=tmp_path, text=True) == "01" * 150
