"""The README's first command, after its installation step."""

import subprocess
import sys
from pathlib import Path

from broker.amqp import codec
from sandbox import demo_dashboard, demo_tour


def test_the_demo_runs_its_jobs_and_leaves_nothing():
    before = set(Path("/tmp").glob("hpc-broker-demo-*"))
    done = subprocess.run(
        [sys.executable, "-m", "sandbox.demo"],
        cwd=Path(__file__).parents[3],
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "TMPDIR": "/tmp"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("which Slurm knows", "which Grid Engine knows", "3 squared is 9", "largest number is 42"):
        assert words in done.stdout
    assert "50 squared is 2500" in done.stdout
    assert set(Path("/tmp").glob("hpc-broker-demo-*")) == before


def test_the_jobs_of_a_kept_demo_are_valid(tmp_path, monkeypatch):
    monkeypatch.setattr(demo_tour, "command", lambda *_, **__: None)
    demo_dashboard.submit_jobs(tmp_path)
    submits = [codec.decode_request(line) for line in (tmp_path / "more.jsonl").read_bytes().splitlines()]
    parents = {edge.job_id for submit in submits for edge in submit.job.after}
    assert {"index", "merge"} < parents < {submit.job_id for submit in submits}
