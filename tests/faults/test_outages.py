"""Through an outage or a silent link, a worker waits, says why, and goes on unaided."""

import asyncio
import os
import signal
import tempfile
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import pytest

from broker import Refusal
from sandbox.gridengine import GridEngine
from sandbox.slurm import Slurm
from tests.faults.bench import Bench, script
from tests.support import until

pytestmark = pytest.mark.side_by_side("servers")

# In AMQP 0-9-1: the class and method of Channel.Open, its empty argument, and the end of the frame.
CHANNEL_OPEN = b"\x00\x14\x00\x0a\x010\xce"


@asynccontextmanager
async def jobs_at_stake(bench):
    """Yields what to call during the outage: it ends a job, cancels another and submits a third."""
    ending, cancelled = await bench.job(gated=True), await bench.job(gated=True)
    for job_id in (ending, cancelled):
        await bench.events.reaches(job_id, "running", timeout=90)
    await bench.health("up")

    async def meanwhile():
        bench.release(ending)
        job = {"cluster": bench.cluster, "script": script()}
        await bench.publish("default.submit", {"type": "submit", "job_id": "new", "job": job})
        await bench.publish("default.cancel", {"type": "cancel", "job_id": cancelled})

    yield meanwhile
    await bench.ran_once(ending, "new")
    await bench.events.reaches(cancelled, "cancelled")
    await bench.health("up")
    assert await bench.dead_letters() == 0
    assert not bench.events.matching(type="refused")
    assert [worker.process.poll() for worker in bench.workers] == [None]


def interruptions(bench):
    return len(bench.worker.entries("interrupted"))


async def _server_is_away(servers, name):
    async with Bench(servers) as bench, jobs_at_stake(bench) as meanwhile:
        wire = bench.wires[name]
        wire.refuse()
        wire.cut()
        await meanwhile()
        await until(lambda: interruptions(bench) >= 8, "the worker to try again and again")
        wire.accept()


async def _connections_die_silently(servers, name):
    async with Bench(servers) as bench, jobs_at_stake(bench) as meanwhile:
        bench.wires[name].strand()
        await meanwhile()


async def test_a_worker_goes_on_after_rabbitmq_was_away(servers):
    await _server_is_away(servers, "rabbitmq")


async def test_a_worker_goes_on_after_postgres_was_away(servers):
    await _server_is_away(servers, "postgres")


async def test_a_worker_replaces_connections_to_rabbitmq_that_died_silently(servers):
    await _connections_die_silently(servers, "rabbitmq")


@pytest.mark.parametrize("call", [b"hpc-broker replies", b"hpc-broker sites"], ids=["intake", "site-queries"])
async def test_a_worker_goes_on_after_rabbitmq_fell_silent_in_the_middle_of_a_call(servers, call):
    async with Bench(servers, database="sqlite", workers=0) as bench:
        wire = bench.wires["rabbitmq"]
        wire.strand_after(call, CHANNEL_OPEN)
        await bench.start_worker(amqp_url=wire.through(bench.settings["amqp_url"]) + "?heartbeat=2")
        await until(lambda: wire.tripped)
        await until(lambda: any("silent" in e["cause"] for e in bench.worker.entries("interrupted")))
        job_id = await bench.submit("echo hello")
        await bench.events.reaches(job_id, "completed")

        async def log():
            with suppress(Refusal):  # The site's queries are refused until their connection is back.
                return await bench.client.logs(job_id)

        assert (await until(log, "the job's log")).text == "hello\n"


async def test_a_worker_replaces_connections_to_postgres_that_died_silently(servers):
    await _connections_die_silently(servers, "postgres")


async def test_a_worker_goes_on_after_postgres_was_silent_for_longer_than_a_lease(servers):
    async with Bench(servers) as bench, jobs_at_stake(bench) as meanwhile:
        bench.wires["postgres"].freeze()
        await meanwhile()

        async def lapsed():
            return not await bench.holders()

        await until(lapsed, "the leases to run out", interval=0.5)
        await until(lambda: interruptions(bench), "the worker to notice")
        bench.wires["postgres"].thaw()


async def _told_down(bench, *words):
    assert (await bench.health("down"))["cause"]
    keys = {message.routing_key for message in bench.events.messages}
    assert f"_.cluster.{bench.cluster}" in keys

    async def names_the_lasting_cause():
        # The event may tell only of the command that was under way when the outage began.
        (cluster,) = await bench.client.clusters()
        return cluster.health == "down" and any(word in cluster.cause for word in words)

    await until(names_the_lasting_cause, f"the cause to hold one of {words}", interval=0.3)


async def test_a_worker_goes_on_after_sshd_was_away(servers):
    async with Bench(servers, database="sqlite") as bench, jobs_at_stake(bench) as meanwhile:
        wire = bench.wires["alpha"]
        wire.refuse()
        wire.cut()
        await meanwhile()
        await _told_down(bench, "cannot connect")
        wire.accept()


async def test_a_worker_goes_on_after_sshd_was_silent(servers):
    async with Bench(servers, database="sqlite") as bench, jobs_at_stake(bench) as meanwhile:
        bench.wires["alpha"].freeze()
        await meanwhile()
        await _told_down(bench, "timed out", "not responding")
        bench.wires["alpha"].thaw()


@asynccontextmanager
async def _private(kind, **options):
    with tempfile.TemporaryDirectory(prefix="sandbox-") as directory:
        Path(directory).chmod(0o755)
        cluster = kind(directory, **options)
        try:
            yield await asyncio.to_thread(cluster.start)
        finally:
            await asyncio.to_thread(cluster.stop)


@contextmanager
def _paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def _scheduler_is_away(servers, cluster, *words):
    async with Bench(servers, cluster=cluster, database="sqlite") as bench, jobs_at_stake(bench) as meanwhile:
        await asyncio.to_thread(cluster.stop_controller)
        await meanwhile()
        await _told_down(bench, *words)
        await asyncio.to_thread(cluster.start_controller)


async def _scheduler_is_silent(servers, cluster, daemon, *words):
    """It takes what it was sent when it wakes, long after the submit command has given up."""
    table = {"submit_timeout": 6, "query_timeout": 8}
    async with (
        Bench(servers, cluster=cluster, table=table, database="sqlite") as bench,
        jobs_at_stake(bench) as meanwhile,
    ):
        with _paused(cluster.pids[daemon]):
            await meanwhile()
            await _told_down(bench, *words)
            await bench.status_when("new", lambda status: "checking whether" in (status.message or ""))


async def test_a_worker_goes_on_after_slurm_was_away(servers):
    async with _private(Slurm, accounting=False, nodes=1) as slurm:
        await _scheduler_is_away(servers, slurm, "Unable to contact slurm controller")


async def test_a_worker_goes_on_after_slurm_was_silent(servers):
    async with _private(Slurm, accounting=False, nodes=1) as slurm:
        await _scheduler_is_silent(servers, slurm, "slurmctld", "timed out", "no answer")


async def test_a_worker_goes_on_after_grid_engine_was_away(servers):
    async with _private(GridEngine) as cell:
        await _scheduler_is_away(servers, cell, "qmaster", "commlib")


async def test_a_job_runs_once_after_its_submits_timed_out_again_and_again(servers):
    """As when Slurm has all the jobs it can hold: `sbatch` keeps trying, while `squeue` answers."""
    async with Bench(servers, table={"submit_timeout": 1}, database="sqlite") as bench:
        calls = bench.account.home / "calls"
        hang = 'echo >>"$HOME/calls"; [ "$(wc -l <"$HOME/calls")" -gt 6 ] || sleep 60; exec "$REAL" "$@"'
        with bench.account.shim("sbatch", hang):
            # On a busy machine, many more tries run out of time than the shim means to.
            await bench.ran_once(await bench.job(), timeout=180)
        assert len(calls.read_text()) > 6
