"""Short jobs from request to result, compared with the scheduler's own limit and with Pulsar."""

import asyncio
import json
import tempfile
import time
from pathlib import Path

from benchmarks.burst import loops, warm_up
from benchmarks.harness import clear, harness, listed, submit
from tests.support import until

JOBS = 300


async def broker(box, cluster):
    async with harness(box, cluster.cluster_config()) as bench:
        await warm_up(bench, cluster)
        done, began = bench.when("completed", JOBS), time.time()
        await bench.publish(submit(f"j{number}") for number in range(JOBS))
        return await done - began


async def plain(cluster):
    """Until the queue is empty. Nobody learns how the jobs ended."""
    began = time.time()
    await loops(cluster, "sbatch --parsable", JOBS)
    await until(lambda: not listed(cluster), "an empty queue", 600, 0.2)
    return time.time() - began


async def pulsar(box, cluster, peers):
    with tempfile.TemporaryDirectory(dir=cluster.account.home) as directory:
        Path(directory).chmod(0o777)
        settings = cluster.cluster_config() | {"amqp_url": box.rabbitmq.url, "directory": directory}
        argv = [peers / "bin/python", Path(__file__).with_name("peers") / "pulsar_lives.py", str(JOBS)]
        process = await asyncio.create_subprocess_exec(
            *argv, json.dumps(settings), stdout=asyncio.subprocess.PIPE
        )
        return float((await process.communicate())[0].split()[-1])


async def measure(box, options):
    cluster = box.slurm
    ways = {"hpc-broker": lambda: broker(box, cluster), "four local loops": lambda: plain(cluster)}
    if options.peers:
        ways["Pulsar"] = lambda: pulsar(box, cluster, options.peers)
    figures = {name: [] for name in ways}
    for _ in range(options.rounds):
        for name, way in ways.items():
            await clear(cluster)
            figures[name].append(JOBS / await way())
    return figures
