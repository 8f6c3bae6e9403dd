"""What a worker costs: under a flood of requests, with many live jobs, and at rest."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import clear, harness, listed, submit
from sandbox import ports

FLOOD = 20_000
LIVE = (5_000, 50_000)
LIVES = 1000
WINDOW = 120  # This many seconds cover four polls and one listing of the cluster.
QUERIES = "hpc_broker_scheduler_calls_total"


async def intake(box, options):
    """Requests a second, from the first to the last event of a queue that was filled beforehand."""
    down = box.slurm.cluster_config() | {"port": ports.reserve()}
    figures = {"SQLite": [], "PostgreSQL": [], "bare aio-pika loop": []}
    for _ in range(options.rounds):
        for name, rates in figures.items():
            async with harness(box, down, postgres=name == "PostgreSQL", worker=False) as bench:
                await bench.publish(submit(f"j{number}") for number in range(FLOOD))
                done = bench.when("accepted", FLOOD)
                if name.startswith("bare"):
                    argv = [
                        sys.executable,
                        Path(__file__).with_name("peers") / "bare_loop.py",
                        bench.names.namespace,
                    ]
                    with subprocess.Popen(argv, env=os.environ | {"AMQP_URL": box.rabbitmq.url}) as loop:
                        await done
                        loop.kill()
                else:
                    await bench.start_worker()
                rates.append(FLOOD / (await done - bench.first_at))
    return figures


async def _window(bench):
    """The worker's CPU seconds, and its scheduler queries, over one window."""
    queries = await bench.metric(QUERIES, kind="query")
    cpu = bench.worker.cpu_seconds()
    await asyncio.sleep(WINDOW)
    return bench.worker.cpu_seconds() - cpu, await bench.metric(QUERIES, kind="query") - queries


async def live_jobs(box, options):
    cluster, figures, sent = box.slurm, {}, 0
    async with harness(box, cluster.cluster_config()) as bench:
        for count in LIVE:
            done = bench.when("held", count)
            await bench.publish(submit(f"j{number}", hold=True) for number in range(sent, count))
            await done
            sent = listed(cluster)
            assert sent == count
            await asyncio.sleep(60)  # Wait until the extra polls that follow a submit are over.
            windows = [await _window(bench) for _ in range(options.rounds)]
            figures[f"{count:,} jobs: CPU ms per 30 s poll"] = [
                1000 * cpu * 30 / WINDOW for cpu, _ in windows
            ]
            figures[f"{count:,} jobs: queries a minute"] = [calls * 60 / WINDOW for _, calls in windows]
            figures[f"{count:,} jobs: peak MB"] = [bench.worker.megabytes("VmHWM")]
    await clear(cluster)
    return figures


async def idle(box, options):
    """Per cent of a core, with twenty sites."""
    async with harness(box, *[box.slurm.cluster_config()] * 20) as bench:
        await asyncio.sleep(10)
        return {"hpc-broker": [100 * (await _window(bench))[0] / WINDOW for _ in range(options.rounds)]}


async def whole_lives(box, options):
    """What a job costs from its request to its end, on PostgreSQL."""
    figures = {"worker's CPU ms a job": [], "database kB a job": []}
    for _ in range(options.rounds):
        async with harness(box, box.slurm.cluster_config(), postgres=True) as bench:
            database = bench.settings["database_url"].rpartition("/")[2]

            def size(database=database):
                return int(box.postgres.sql("SELECT pg_database_size(current_database())", database))

            cpu, stored, done = bench.worker.cpu_seconds(), size(), bench.when("completed", LIVES)
            await bench.publish(submit(f"j{number}") for number in range(LIVES))
            await done
            figures["worker's CPU ms a job"].append(1000 * (bench.worker.cpu_seconds() - cpu) / LIVES)
            figures["database kB a job"].append((size() - stored) / 1000 / LIVES)
    return figures
