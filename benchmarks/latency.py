"""The latency of a single submit, job end or cancel."""

import asyncio
import time
from statistics import median

import asyncssh

from benchmarks.harness import SCRIPT, clear, harness, listed, submit

SAMPLES = 15
BURST = 10_000
LATER = "2100-01-01T00:00:00Z"  # A job with this start time stays queued.


async def one_job(box, options):
    """Milliseconds from publish to the `queued` event. Each round is a median of interleaved samples."""
    cluster, table = box.slurm, box.slurm.cluster_config()
    login = {"username": table["user"], "client_keys": [table["key"]], "known_hosts": table["known_hosts"]}
    async with (
        asyncssh.connect(table["host"], table["port"], **login) as conn,
        harness(box, table) as sqlite,
        harness(box, table, postgres=True) as postgres,
    ):

        async def sbatch():
            await conn.run("sbatch --parsable --begin=2100-01-01", input=SCRIPT, check=True)
            return time.time()

        async def through(bench):
            job_id = f"j{time.time_ns()}"
            queued = bench.when("queued", job_id=job_id)
            await bench.publish([submit(job_id, start_at=LATER)])
            return await queued

        ways = {
            "SQLite": lambda: through(sqlite),
            "PostgreSQL": lambda: through(postgres),
            "sbatch over SSH": sbatch,
        }
        samples = {name: [] for name in ways}
        for _ in range(options.rounds * SAMPLES):
            for name, way in ways.items():
                await asyncio.sleep(0.3)
                began = time.time()
                samples[name].append(1000 * (await way() - began))
    assert listed(cluster) == len(ways) * options.rounds * SAMPLES
    await clear(cluster)
    starts = range(0, options.rounds * SAMPLES, SAMPLES)
    return {name: [median(times[at : at + SAMPLES]) for at in starts] for name, times in samples.items()}


async def job_end(box, options):
    """Seconds from a script's last line to its final event."""
    cluster, seconds = box.slurm, []
    async with harness(box, cluster.cluster_config()) as bench:
        for number in range(options.rounds):
            await asyncio.sleep(20)  # Let the faster polling that follows the previous job die down.
            ended, script = (
                bench.when("completed", number + 1),
                f"sleep {3 + number / options.rounds}; date +%s.%N >~/end",
            )
            await bench.publish([submit(f"j{number}", script=script)])
            seconds.append(await ended - float((cluster.account.home / "end").read_text()))
    return {"hpc-broker": seconds}


async def cancel(box, options):
    """Seconds to the final event of a running job, whose cancel is published behind a burst's last submit."""
    cluster, figures = box.slurm, {"the cancel": [], "the burst": []}
    for _ in range(options.rounds):
        async with harness(box, cluster.cluster_config()) as bench:
            running = bench.when("running", 1)
            await bench.publish([submit("victim", script="sleep 3600")])
            await running
            cancelled, done, began = bench.when("cancelled", 1), bench.when("held", BURST), time.time()
            await bench.publish(submit(f"j{number}", hold=True) for number in range(BURST))
            sent = time.time()
            await bench.publish([{"type": "cancel", "job_id": "victim"}])
            figures["the cancel"].append(await cancelled - sent)
            figures["the burst"].append(await done - began)
        assert listed(cluster) == BURST
        await clear(cluster)
    return figures
