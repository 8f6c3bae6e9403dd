"""The programs in examples/, run as their users would run them."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import until

EXAMPLES = Path(__file__).parents[3] / "examples"


def command(rig, program, *args):
    runner = {".py": sys.executable, ".js": "node"}[Path(program).suffix]
    (path,) = EXAMPLES.glob(f"*/{program}")
    namespace = ["--namespace", rig.names.namespace] if runner == "node" else []
    nodes = f"{rig.amqp_url},{rig.amqp_url}"  # A cluster's users list its nodes.
    env = os.environ | {"HPC_BROKER_CONFIG": str(rig.config_file), "HPC_BROKER_AMQP_URL": nodes}
    return {"args": [runner, path, *args, *namespace], "env": env, "text": True}


async def run(rig, program, *args):
    return await asyncio.to_thread(
        subprocess.run, **command(rig, program, *args), capture_output=True, timeout=120
    )


@contextmanager
def subscriber(rig, language):
    """Yields the file with its output, and kills it afterwards."""
    log = rig.dir / f"{language}.log"
    argv = command(rig, f"subscriber.{language}", rig.dir / language, "--name", language)
    with log.open("w") as file, subprocess.Popen(**argv, stdout=file, stderr=file) as process:
        try:
            yield log
        finally:
            process.kill()


async def produce_and_subscribe(rig, language):
    producer, job_id = f"producer.{language}", f"job-{language}"
    script, other = rig.dir / f"{language}.sh", rig.dir / f"{language}-other.sh"
    script.write_text("echo ran >> runs\nexit 7\n")
    other.write_text("true\n")

    with subscriber(rig, language) as log:
        await until(lambda: "listening" in log.read_text(), "the subscriber")

    # With the subscriber away. The second run finds that the job has ended already.
    for _ in range(2):
        result = await run(rig, producer, job_id, script, "--cluster", "slurm")
        assert (result.returncode, result.stdout, result.stderr) == (7, f"{job_id} failed\n", "")
    assert await rig.read(await rig.end(job_id), "runs") == "ran\n"

    result = await run(rig, producer, job_id, other, "--cluster", "slurm")
    assert (result.returncode, result.stdout) == (1, "")
    assert "different job" in result.stderr

    first = next(m for m in rig.events.messages if m.headers.get("ce-subject") == job_id)
    await rig.announce(first.routing_key, first.body, first.headers)

    with subscriber(rig, language) as log:
        result = await run(rig, producer, f"next-{language}", other, "--cluster", "slurm")
        assert (result.returncode, result.stdout) == (0, f"next-{language} completed\n")
        await until(lambda: f"next-{language} completed" in log.read_text(), "the last event")

    heard = [line.split()[-1] for line in log.read_text().splitlines() if f"job.state {job_id} " in line]
    assert heard == ["accepted", "queued", "running", "failed"]
    assert (rig.dir / language / f"{first.headers['ce-id']}.json").read_bytes() == first.body


async def test_producers_run_a_job_once_and_subscribers_miss_and_repeat_nothing(rig):
    rig = await rig()
    await asyncio.gather(*(produce_and_subscribe(rig, language) for language in ("py", "js")))
    for language in ("py", "js"):
        await rig.channel.queue_delete(f"{rig.names.tenant_prefix('default')}{language}")


async def test_the_pipeline_carries_files_from_slurm_to_grid_engine(rig, tmp_path):
    rig = await rig(["slurm", "sge"], stores={"results": {"url": tmp_path.as_uri()}})
    result = await run(rig, "pipeline.py", "demo", "slurm", "sge", "results")
    assert result.stdout.splitlines() == [
        "demo-square completed on slurm",
        "demo-add completed on sge",
        "the sum of the squares is 30",
    ], result.stderr
