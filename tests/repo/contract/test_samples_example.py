"""The example pipeline of 40 samples, on real schedulers of its own, one of whose nodes goes down."""

import asyncio
import subprocess

import pytest

from sandbox import Sandbox
from tests.repo.contract.test_examples import command as example
from tests.support import QUICK, Rig, until
from tests.support.commands import command

pytestmark = pytest.mark.slow

# Odd samples run on Slurm, and even ones on Grid Engine. Without cgroups, only Grid Engine says that it ended
# a job for its memory, and only if no single process was over the limit.
ALIGN = """\
case $SAMPLE.$HPC_ATTEMPT in
1.1) echo "$SLURMD_NODENAME" >{notes}/node; sleep 600 ;;
2.1) sleep 600 ;;
8.1) for n in 1 2 3; do perl -e '$x = "x"; $x x= 90e6; sleep 600' & done; wait ;;
4.1) exit 75 ;;
6.*) [ -e {notes}/mended ] || exit 1 ;;
esac
seq "$SAMPLE" >reads.txt
"""
REASONS = ["node_failure", "time_limit", "out_of_memory", "exit_code"]


@pytest.mark.timeout(600)
async def test_it_survives_four_kinds_of_failure_by_itself_and_a_bug_with_one_rerun(servers, tmp_path):
    with Sandbox.temporary({"slurm": {"nodes": 3, "cpus": 4}, "gridengine": {"slots": 8}}) as box:
        await asyncio.to_thread(box.start, "slurm", "gridengine")
        clusters = {
            "slurm": box.slurm.cluster_config() | QUICK,
            "sge": box.gridengine.cluster_config() | QUICK,
        }
        async with Rig(servers, clusters, stores={"results": {"url": tmp_path.as_uri()}}) as rig:
            rig.dir.chmod(0o777)
            (script := rig.dir / "align.sh").write_text(ALIGN.format(notes=rig.dir))
            argv = example(
                rig, "samples.py", "r1", "slurm", "sge", "results", "--align", script, "--walltime", "20s"
            )

            def pipeline():
                return asyncio.to_thread(subprocess.run, **argv, capture_output=True, timeout=400)

            running, note = asyncio.create_task(pipeline()), rig.dir / "node"
            node = await until(lambda: note.exists() and note.read_text().strip(), "the first sample", 120)
            box.slurm.admin("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
            first = await running

            failed = {line.split()[0] for line in first.stderr.splitlines()}
            assert failed == {"r1-align-6", "r1-count-6", "r1-sum"}, first.stderr
            samples = [await rig.client.get(f"r1-align-{number}") for number in (1, 2, 8, 4)]
            # Any sample on Slurm may have been on the node that went down, besides its own failure.
            for job, reason in zip(samples, REASONS, strict=True):
                assert reason in [attempt.reason for attempt in job.attempts]
            asked = [
                (job.attempts[-1].resources.memory, job.attempts[-1].resources.walltime) for job in samples
            ]
            assert asked == [
                ("200M", "00:00:20"),
                ("200M", "00:00:40"),
                ("400M", "00:00:20"),
                ("200M", "00:00:20"),
            ]

            (rig.dir / "mended").touch()
            rerun = await command(rig.config_file, "rerun", "--label", "run=r1", "--walltime", "20m")
            assert rerun.out.split() == ["r1-align-6-rerun1", "r1-count-6-rerun1", "r1-sum-rerun1"]
            assert (await command(rig.config_file, "wait", "--label", "run=r1")).status == 0
            assert (await pipeline()).stdout.splitlines()[-1] == "820 reads in 40 samples"
            shown = await command(rig.config_file, "status", "r1-align-8", "--request")
            assert "(out_of_memory)" in shown.out
            assert '"SAMPLE": null' in shown.out
