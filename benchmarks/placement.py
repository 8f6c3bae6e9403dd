"""A mixed burst on two unequal real clusters: placed by the broker, and by round robin."""

import asyncio
import time
from itertools import cycle
from random import Random

from benchmarks.harness import harness, submit
from sandbox import Sandbox

JOBS = 40
SIZES = {"slurm": {"accounting": False, "nodes": 3, "cpus": 8}, "gridengine": {"slots": 8}}


def burst():
    """Every job fits either cluster, so that round robin is slower and not wrong."""
    random = Random(1)
    for _ in range(JOBS):
        cpus, seconds = random.choice((1, 1, 2, 4)), random.choice((4, 8, 12))
        resources = {"cpus_per_task": cpus, "walltime": f"{seconds // 4}m"}
        yield {"script": f"sleep {seconds}", "resources": resources}


async def measure(box, options):
    """Seconds from the first publish to the last `completed`."""
    ways = {"placed by the broker": [None], "round robin": ["c0", "c1"]}
    figures = {name: [] for name in ways}
    with Sandbox.temporary(SIZES) as own:
        await asyncio.to_thread(own.start, "slurm", "gridengine")
        for _ in range(options.rounds):
            for name, clusters in ways.items():
                async with harness(box, own.slurm.cluster_config(), own.gridengine.cluster_config()) as bench:
                    await asyncio.sleep(2)  # Give the worker time to read both inventories.
                    done, began = bench.when("completed", JOBS), time.time()
                    jobs = enumerate(zip(burst(), cycle(clusters)))
                    await bench.publish(submit(f"j{n}", cluster=cluster, **job) for n, (job, cluster) in jobs)
                    figures[name].append(await asyncio.wait_for(done, 300) - began)
    return figures
