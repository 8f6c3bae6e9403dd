"""Short jobs in a pool, compared with the path without one and with other tools.

Every job is bash appending one line, with output files of its own. The lines are counted after each round.
"""

import asyncio
import os
import secrets
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

from benchmarks.burst import ROUND_TRIP
from benchmarks.harness import harness, submit
from sandbox import Sandbox
from sandbox.relay import Relay
from tests.support import until

JOBS, SLOTS, WARM_UP = 3000, 32, 200
UNPOOLED_JOBS, SLEEPERS, LARGE = 300, 2000, 100_000
POOL = {"cpus": SLOTS, "walltime": "2h", "idle_timeout": 600, "job_walltime": "1m"}
PEERS = {"HyperQueue": "hyperqueue", "Parsl": "parsl"}


class Rounds:
    """Runs jobs on one worker, whose earlier rounds have left its pool running."""

    def __init__(self, bench, cluster):
        self.bench, self._home = bench, cluster.account.home

    async def seconds(self, count, *, array=False, before="", **job):
        """From the first publish to the last final event."""
        name, bench = secrets.token_hex(4), self.bench
        job |= {"script": f"#!/bin/bash\n{before}echo ran >>{self._home}/{name}\n"}
        if array:
            requests = [submit(name, array={"end": count - 1}, **job)]
        else:
            requests = (submit(f"{name}-{number}", **job) for number in range(count))
        done = bench.when("completed", bench.counts["completed"] + (1 if array else count))
        began = time.time()
        await bench.publish(requests)
        ended = await done
        assert (self._home / name).read_text() == "ran\n" * count
        return ended - began

    async def settle(self):
        """Wait until the worker has cleaned up after the jobs, so that the next round has the machine."""
        used = -1

        def idle():
            nonlocal used
            before, used = used, self.bench.worker.cpu_seconds()
            return used - before < 0.15

        await until(idle, "an idle worker", 600, 1)


@asynccontextmanager
async def running_pool(box, settings=None, **pool):
    table = box.slurm.cluster_config() | {"pools": {"p": POOL | pool}} | (settings or {})
    try:
        async with harness(box, table) as bench:
            rounds = Rounds(bench, box.slurm)
            await rounds.seconds(WARM_UP, pool="p")
            await rounds.settle()
            yield rounds
    finally:
        await asyncio.to_thread(box.slurm.account.run, "scancel --me")


@asynccontextmanager
async def distant_pool(box):
    sshd = box.slurm.sshd
    with Relay(sshd.port, delay=ROUND_TRIP / 2) as relay, tempfile.NamedTemporaryFile("w") as hosts:
        hosts.write(sshd.known_hosts.read_text().replace(f":{sshd.port}", f":{relay.port}"))
        hosts.flush()
        async with running_pool(box, {"port": relay.port, "known_hosts": hosts.name}) as rounds:
            yield rounds


def peer_rate(peers, name):
    """The peer gets a network of its own, which has nothing but loopback."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "job.sh").write_text(f"echo ran >>{directory}/ran\n")
        alone = ["unshare", "--net", "--uts", *["--map-root-user"] * bool(os.getuid())]
        alone += ["sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "sh"]
        program = [peers / "bin/python", Path(__file__).with_name("peers") / "short_jobs.py"]
        done = subprocess.run(
            [*alone, *program, name, str(JOBS), str(SLOTS), directory],
            env={"PATH": f"{peers}/bin:/usr/bin:/usr/sbin", "HOME": directory},
            cwd=directory,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-2000:]
        assert len(Path(directory, "ran").read_text().split()) == JOBS + WARM_UP
        return JOBS / float(done.stdout.split()[-1])


async def rates(box, options):
    figures = defaultdict(list)
    for _ in range(options.rounds):
        for label, name in PEERS.items() if options.peers else ():
            figures[label].append(await asyncio.to_thread(peer_rate, options.peers, name))
        async with running_pool(box) as rounds:
            figures["separate jobs"].append(JOBS / await rounds.seconds(JOBS, pool="p"))
            await rounds.settle()
            figures["one array"].append(JOBS / await rounds.seconds(JOBS, array=True, pool="p"))
            await rounds.settle()
            figures["separate jobs, no pool"].append(UNPOOLED_JOBS / await rounds.seconds(UNPOOLED_JOBS))
        async with distant_pool(box) as rounds:
            figures["separate jobs, 50 ms round trip"].append(JOBS / await rounds.seconds(JOBS, pool="p"))
    return figures


async def slots(box, options):
    figures = defaultdict(list)
    async with running_pool(box) as rounds:
        for _ in range(options.rounds):
            times = []
            for _ in range(5):
                await asyncio.sleep(3)
                times.append(await rounds.seconds(1, pool="p"))
            figures["one job on an idle pool, s"].append(median(times))
            seconds = await rounds.seconds(SLEEPERS, before="sleep 1\n", pool="p")
            figures["slots busy with `sleep 1`, %"].append(100 * SLEEPERS / SLOTS / seconds)
            await rounds.settle()
    return figures


async def large(_, options):
    """Slurm lets the login have 8 jobs, and the pool may ask for more. This needs a Slurm with accounting."""
    figures = defaultdict(list)
    with Sandbox.temporary() as box:
        await asyncio.to_thread(box.start, "rabbitmq", "slurm")
        box.slurm.admin("sacctmgr", "-i", "modify", "user", box.slurm.account.user, "set", "MaxSubmitJobs=8")
        most = round(LARGE * options.fraction)
        for count in (most // 10, most) * options.rounds:
            async with running_pool(box, cpus=SLOTS // 8, max_allocations=16) as rounds:
                figures[f"{count} jobs, jobs a second"].append(count / await rounds.seconds(count, pool="p"))
                calls = await rounds.bench.metric("hpc_broker_scheduler_calls_total", kind="submit")
                figures[f"{count} jobs, submissions"].append(calls)
    return figures
