"""The README's first command, after its installation step."""

import re
import subprocess
import sys
from pathlib import Path

from broker.amqp import codec
from sandbox import demo_dashboard, demo_tour


def demo(*words):
    done = subprocess.run(
        [sys.executable, "-m", "sandbox.demo", *words],
        cwd=Path(__file__).parents[3],
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "TMPDIR": "/tmp"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_demo_runs_its_jobs_and_leaves_nothing():
    before = set(Path("/tmp").glob("hpc-broker-demo-*"))
    done = demo()
    for words in ("which Slurm knows", "which Grid Engine knows", "3 squared is 9", "largest number is 42"):
        assert words in done.stdout
    assert "50 squared is 2500" in done.stdout
    assert set(Path("/tmp").glob("hpc-broker-demo-*")) == before


def test_a_kept_demo_takes_its_longer_jobs_and_answers_until_it_is_stopped():
    printed = demo("--keep").stdout
    directory = Path(printed.split()[-1])
    try:
        config = re.search(r"HPC_BROKER_CONFIG=(\S+)", printed)[1]
        listing = [*demo_tour.COMMAND, "--config", config, "list", "--ids"]
        ids = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
        assert {"thumbnails", "report", "train"} <= set(ids)
    finally:
        demo("--stop", directory)
    assert not directory.exists()


def test_the_jobs_of_a_kept_demo_are_valid(tmp_path, monkeypatch):
    monkeypatch.setattr(demo_tour, "command", lambda *_, **__: None)
    demo_dashboard.submit_jobs(tmp_path)
    submits = [codec.decode_request(line) for line in (tmp_path / "more.jsonl").read_bytes().splitlines()]
    parents = {edge.job_id for submit in submits for edge in submit.job.after}
    assert {"index", "merge"} < parents < {submit.job_id for submit in submits}
