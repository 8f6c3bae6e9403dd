"""Any text reaches the script unchanged, through the real wrapper under both common shells."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.config import Cluster
from broker.executors import orders, records
from broker.executors.interface import TAG_LENGTH
from broker.executors.registry import executor_for
from broker.executors.shell import remote_file
from broker.messages.job import Job

SLURM = executor_for(Cluster(scheduler="slurm", host="unused"))
PIECES = st.sampled_from([*"'\"`\\$!*?~#%{},;&|<> =-\t", "$(touch pwned)", "${HOME}", "{index}", "é世"])
CHARACTERS = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="/.")
text = st.lists(PIECES | CHARACTERS | st.sampled_from("\n\r\x1f\x01\x7f/"), max_size=12).map("".join)
file_name = st.lists(PIECES | CHARACTERS, max_size=8).map(lambda pieces: "f" + "".join(pieces))


@pytest.mark.parametrize("shell", [["dash"], ["bash", "--posix"]], ids=lambda argv: argv[0])
@settings(max_examples=40)
@given(name=text, value=text, args=st.lists(text, max_size=3), workdir=file_name, stdout=file_name)
def test_text_stays_text(shell, name, value, args, workdir, stdout):
    script = '#!/bin/sh\nprintf "%s\\0" "$HPC_JOB_NAME" "$V" "$PWD" "$@"'
    job = Job(script=script, name=name, env={"V": value}, args=args, workdir=workdir, stdout=stdout)
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        folder = home / "jobs/uid"
        for path in (folder, home / "inbox", home / workdir):
            path.mkdir(parents=True)
        place = orders.Place(
            job_id="j",
            tag="t-".ljust(TAG_LENGTH, "0"),
            folder=str(folder),
            default_workdir="",
            absolute=lambda path: f"{home}/{path}",
        )
        (folder / "script.1").write_text(script)
        (folder / "launch.1").write_bytes(
            orders.launch_file(orders.plan(SLURM, job, place), SLURM.job_shell).encode()
        )
        argv = [*shell, "-c", remote_file("wrapper.sh"), "wrapper", folder, "1"]
        subprocess.run(argv, cwd=home, env={"PATH": "/usr/bin:/bin", "SLURM_JOB_ID": "7"}, check=True)

        printed = (home / workdir / stdout).read_bytes().decode().split("\0")[:-1]
        assert printed == [name or "j", value, f"{home}/{workdir}", *args]
        assert not list(home.rglob("pwned"))
        ends = [note.exit for file in (home / "inbox").iterdir() if (note := records.note(file.name)).exit]
        assert [end.clean for end in ends] == [True]


def test_no_pattern_repeats_a_group_possessively():
    """Debian 12's Python 3.11.2 matches `(?:…)*+` wrongly. `(?>(?:…)*)` means the same, and is safe."""
    sources = (Path(__file__).parents[2] / "broker").rglob("*.py")
    assert [file.name for file in sources if re.search(r"\)[*+?]\+", file.read_text())] == []
