"""The rate of a burst of held jobs, compared with the scheduler's own limit and with other tools."""

import asyncio
import os
import shlex
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import asyncssh

from benchmarks.harness import SCRIPT, clear, harness, listed, submit
from sandbox.relay import Relay

JOBS = 1000
WARM_UP = 40
ROUND_TRIP = 0.05
HELD = {"slurm": "sbatch --parsable --hold", "sge": "qsub -terse -h"}


async def rate(cluster, work):
    """`work` returns the seconds that it took. The scheduler must then show every job."""
    await clear(cluster)
    seconds = await work
    assert listed(cluster) == JOBS, f"the scheduler shows {listed(cluster)} jobs"
    return JOBS / seconds


async def warm_up(bench, cluster):
    """Give a new worker some work, so that it has its shells open as a long-running service would."""
    warm = bench.when("held", WARM_UP)
    await bench.publish(
        submit(f"w{number}", hold=True, labels={"for": "warmth"}) for number in range(WARM_UP)
    )
    await warm
    gone = bench.when("cancelled", WARM_UP)
    await bench.publish([{"type": "cancel", "labels": {"for": "warmth"}}])
    await gone
    await clear(cluster)


async def broker(box, cluster, table):
    async with harness(box, table) as bench:
        await warm_up(bench, cluster)
        done, began = bench.when("held", WARM_UP + JOBS), time.time()
        await bench.publish(submit(f"j{number}", hold=True) for number in range(JOBS))
        return await done - began


async def loops(cluster, command, jobs=JOBS, prefix=""):
    loop = f"for n in $(seq {jobs // 4}); do {command} job.sh; done >/dev/null"
    cluster.account.run("cat >job.sh", SCRIPT, check=True)
    began = time.time()
    await asyncio.to_thread(
        cluster.account.run, f"exec {prefix} sh -c {shlex.quote(f'{loop} & ' * 4 + 'wait')}", timeout=600
    )
    return time.time() - began


async def compare_with_loops(box, cluster, rounds, prefix=""):
    figures = {"hpc-broker": [], "four local loops": []}
    for _ in range(rounds):
        work = loops(cluster, HELD[cluster.scheduler], prefix=prefix)
        figures["four local loops"].append(await rate(cluster, work))
        figures["hpc-broker"].append(await rate(cluster, broker(box, cluster, cluster.cluster_config())))
    await clear(cluster)
    return figures


async def slurm(box, options):
    return await compare_with_loops(box, box.slurm, options.rounds)


def confine(pids, cores):
    for thread in (thread for pid in pids for thread in Path(f"/proc/{pid}").glob("task/*")):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


async def apart(box, options):
    """The worker, RabbitMQ and the producer have one core, and the cluster has another."""
    cores = os.sched_getaffinity(0)
    ours, theirs = sorted(cores)[:2]
    confine([os.getpid(), *box.rabbitmq.all_pids], {ours})
    confine(box.slurm.all_pids, {theirs})
    try:
        return await compare_with_loops(box, box.slurm, options.rounds, f"taskset -c {theirs}")
    finally:
        confine([os.getpid(), *box.rabbitmq.all_pids, *box.slurm.all_pids], cores)


async def gridengine(box, options):
    return await compare_with_loops(box, box.gridengine, options.rounds)


async def aiida(peers, table, home):
    """Time AiiDA in a separate process. Its transport reads the login from an SSH config."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, ".ssh").mkdir()
        Path(directory, ".ssh/config").write_text(
            f"Host cluster\n HostName {table['host']}\n Port {table['port']}\n User {table['user']}\n"
            f" IdentityFile {table['key']}\n UserKnownHostsFile {table['known_hosts']}\n"
        )
        argv = [peers / "bin/python", Path(__file__).with_name("peers") / "aiida_burst.py", str(JOBS), home]
        process = await asyncio.create_subprocess_exec(
            *argv, env=os.environ | {"HOME": directory}, stdout=asyncio.subprocess.PIPE
        )
        return float((await process.communicate())[0].split()[-1])


async def cylc(peers, table, home):
    """Time Cylc over a connection that is already open, with job files far shorter than its own."""
    root = f"{home}/cylc-run/w{time.time_ns()}/log/job"
    login = {"username": table["user"], "client_keys": [table["key"]], "known_hosts": table["known_hosts"]}
    slots = asyncio.Semaphore(4)

    async def call(conn, first):
        names = [f"1/t{number}/01" for number in range(first, first + 100)]
        files = "".join(
            f"#!/bin/sh\n# Job log directory: {name}\n# Job runner: slurm\n"
            f"#SBATCH --hold\necho hello\n#EOF: {name}\n"
            for name in names
        )
        async with slots:
            argv = [str(peers / "bin/cylc"), "jobs-submit", "--remote-mode", "--", root, *names]
            await conn.run(shlex.join(argv), input=files, check=True)

    async with asyncssh.connect(table["host"], table["port"], **login) as conn:
        began = time.time()
        await asyncio.gather(*(call(conn, first) for first in range(0, JOBS, 100)))
        return time.time() - began


async def distant(box, options):
    cluster, figures = box.slurm, {"hpc-broker": []}
    with Relay(cluster.sshd.port, delay=ROUND_TRIP / 2) as relay, tempfile.NamedTemporaryFile("w") as hosts:
        hosts.write(cluster.sshd.known_hosts.read_text().replace(f":{cluster.sshd.port}", f":{relay.port}"))
        hosts.flush()
        table = cluster.cluster_config() | {"port": relay.port, "known_hosts": hosts.name}
        login = options.peers, table, str(cluster.account.home)
        for _ in range(options.rounds):
            figures["hpc-broker"].append(await rate(cluster, broker(box, cluster, table)))
            if options.peers:
                figures.setdefault("Cylc", []).append(await rate(cluster, cylc(*login)))
        if options.peers:
            # AiiDA takes minutes, so it gets only one round.
            figures["AiiDA"] = [await rate(cluster, aiida(*login))]
    await clear(cluster)
    return figures
